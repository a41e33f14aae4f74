// Quantising a saved model without loading it.
#pragma once

#include "onefit/engine.h"

namespace onefit {

/// Saves the dense model of `model.folder` to `folder` with `model.quantization`. It runs on the CPU, and holds one
/// matrix at a time. In four bits experts stay as they are, since other programs read them in no such form.
void save_quantized(const ModelOptions& model, const std::filesystem::path& folder, const SaveHook& hook = {});

}  // namespace onefit
