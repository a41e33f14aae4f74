// Writing quantised model folders.
#pragma once

#include "base/json_fwd.h"
#include "io/tensor_index.h"
#include "model/model.h"

namespace onefit {

/// Throws unless other programs read the model's experts in their format: as a stack in MXFP4, or as a matrix for each
/// of Qwen's in FP8.
void check_saved_experts(const ModelConfig& model_config);

/// The same files, with a matrix for each expert in the place of each stack that is to be quantised.
TensorIndex with_experts_apart(const ModelConfig& model_config, TensorIndex weights);

/// The `quantization_config` by which transformers and vLLM read a save of the model. Throws if none describes it.
Json saved_quantization_config(const ModelConfig& model_config);

/// The files of the dense model in `source`, quantised as `model_config` says. Only one
/// matrix is in the arena at a time. `weights` must be `with_experts_apart`.
void write_quantized(Device& device, const ModelConfig& model_config, const fs::path& source,
                     const TensorIndex& weights, const fs::path& folder);

/// Takes as much memory as that does. For dry runs.
void run_dummy_quantize(Device& device, const ModelConfig& model_config, const TensorIndex& weights);

}  // namespace onefit
