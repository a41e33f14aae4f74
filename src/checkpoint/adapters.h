// Adapter folders as PEFT reads and writes them.
#pragma once

#include "checkpoint/safetensors.h"
#include "model/model.h"

namespace onefit {

constexpr const char* kAdapterConfig = "adapter_config.json";

/// Reads adapter_config.json. Refuses by name what would change the arithmetic and is not built.
LoraOptions read_adapter_config(const fs::path& folder);

/// The adapter's tensors, checked against those that are wanted. One that would go unused is an error. `entries`, if
/// given, stand for the safetensors.
TensorIndex index_adapter(const std::vector<NamedTensor>& wanted, const fs::path& folder,
                          const std::vector<TensorEntry>& entries = {});

void save_adapter(Device& device, const Model& model, const std::string& base_name, const fs::path& folder);

}  // namespace onefit
