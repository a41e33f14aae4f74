// Model folders as transformers reads them, and adapter folders as PEFT does.
#pragma once

#include <string>

#include "checkpoint/safetensors.h"
#include "model/model.h"

namespace onefit {

/// The dtype that the files keep the model's matrices in; fp32 if they differ.
DType stored_dtype(const ModelSpec& spec, const TensorIndex& weights);

/// Checks the headers of the folder's weights, if it has any.
void check_base(const Model& model, const ModelOptions& source);

/// Fills the zeroed model's base from the folder or, for a dummy, from the seed.
void load_base(Device& device, Model& model, const ModelOptions& source, uint64_t seed);

/// Creates the folder, and checks that a whole model can be saved in it.
void prepare_model_folder(const fs::path& folder);

/// Writes config.json and model.safetensors, with the adapter, if any, folded in.
void save_model(Device& device, const Model& model, const fs::path& folder);

/// Reads adapter_config.json. Refuses by name what would change the arithmetic and is not built.
LoraOptions read_adapter_config(const fs::path& folder);

/// The adapter's tensors, checked against the model's. One that would go unused is an error.
TensorIndex index_adapter(const Model& model, const fs::path& folder);

void save_adapter(Device& device, const Model& model, const std::string& base_name, const fs::path& folder);

/// What training changes: the adapter if there is one, else the whole model.
void save_trained(Device& device, const Model& model, const std::string& base_name, const fs::path& folder);
void load_trained(Device& device, Model& model, const fs::path& folder);

}  // namespace onefit
