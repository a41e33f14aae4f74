// Quantising a saved model without loading it.
#pragma once

#include "onefit/engine.h"

namespace onefit {

/// Throws if other programs would not read what `save_quantized` makes of such a model. It reads only config.json.
void check_save_quantized(const ModelOptions& model);

/// Saves the dense model of `model.folder` to `folder` with `model.quantization`. It runs on the CPU, and holds one
/// matrix at a time.
void save_quantized(const ModelOptions& model, const std::filesystem::path& folder, const SaveHook& hook = {});

}  // namespace onefit
