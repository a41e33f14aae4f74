#pragma once

#include "base/json_fwd.h"
#include "model/spec.h"

namespace onefit {

/// Fills in the layers, the table and what else the config's `model_type` decides.
void describe_family(const JsonFile& config, Task task, ModelSpec& spec);

}  // namespace onefit
