#pragma once

#include "base/json_fwd.h"
#include "model/spec.h"

namespace onefit {

/// The layers, the table and what else the config's `model_type` decides.
ModelSpec describe_family(const JsonFile& config, Task task, int64_t max_model_len);

/// The config of a sequence classifier with one label on this language model. None if it is a classifier already.
std::optional<JsonFile> as_classifier(const JsonFile& config);

}  // namespace onefit
