#pragma once

#include "base/json_fwd.h"
#include "model/spec.h"

namespace onefit {

/// Sets `spec.vision` from the whole config, and puts the tower's modules in the table just before the head, so that
/// the text model's keep their places. Refuses a model whose tower is not built.
void add_vision_tower(ModelSpec& spec, const JsonFile& config, const VisionOptions& options);

}  // namespace onefit
