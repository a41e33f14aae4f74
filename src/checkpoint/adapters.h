// Adapter folders as PEFT reads and writes them.
#pragma once

#include "io/safetensors.h"
#include "model/model.h"

namespace onefit {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

/// Reads adapter_config.json. Refuses by name what would change the arithmetic and is not built.
LoraOptions read_adapter_config(const fs::path& folder);

/// What a saved adapter changes in this model. `entries`, if given, stand for the safetensors.
AdapterSpec read_adapter(const ModelSpec& model, const fs::path& folder, const std::vector<TensorEntry>& entries);

/// The adapter's tensors, checked against those that are wanted. One that would go unused is an error. `entries`, if
/// given, stand for the safetensors.
TensorIndex index_adapter(const ModelSpec& model, const std::vector<NamedTensor>& wanted, const fs::path& folder,
                          const std::vector<TensorEntry>& entries = {});

/// Writes adapter_config.json, which also records the base's name, revision, quantisation and new size.
void write_adapter_config(const Model& model, const ModelOptions& source, const fs::path& folder);

}  // namespace onefit
