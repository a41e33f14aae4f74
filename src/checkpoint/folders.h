// Model folders as transformers reads them.
#pragma once

#include <string>

#include "checkpoint/adapters.h"
#include "checkpoint/masters.h"
#include "onefit/engine.h"

namespace onefit {

/// None if the weights are dummy ones, or not there.
std::optional<TensorIndex> find_weights(const ModelOptions& source);

/// The dtype that the files keep the model's matrices in, but for quantised ones; fp32 if they differ.
DType stored_dtype(const ModelSpec& spec, const TensorIndex& weights);

/// The modules that the files hold quantised. Real files leave some dense.
Formats stored_formats(const ModelSpec& spec, const TensorIndex& weights);

/// Checks the headers of the folder's weights, if it has any, and those of the saved adapter.
void check_files(const Model& model, const ModelOptions& source);

/// Fills the zeroed model's base from the folder or, for a dummy, from the seed.
void load_base(Device& device, Model& model, const ModelOptions& source, uint64_t seed,
               const LoadListener& listener = {});

/// The same, and then its saved adapter if it has one, for a model that is not trained.
void load_frozen(Model& model, const ModelOptions& source, uint64_t seed);

/// Creates the folder, and checks that a save would harm nothing in it. That is the save of a `whole` model, or else of
/// an adapter.
void prepare_save(const ModelConfig& model_config, const ModelOptions& source, const fs::path& folder, bool whole);

// These two write into a folder that nothing reads yet. Weights that are among the `masters` are written in fp32.

/// config.json and model.safetensors, with the adapter, if any, folded in. Quantised weights get 16 bits, unless it is
/// to `keep_quantized`, which takes a model with no adapter.
void write_model(Device& device, const Model& model, const MasterWeights& masters, const fs::path& folder,
                 bool keep_quantized = false);

/// What training changes: the adapter if there is one, else the whole model.
void write_trained(Device& device, const Model& model, const ModelOptions& source, const MasterWeights& masters,
                   const fs::path& folder);

void load_trained(Device& device, Model& model, const MasterWeights& masters, const fs::path& folder);

/// Completes the loading of what the run trains, if its files hold more than its 16 bits.
void load_first_masters(const Model& model, const ModelOptions& source, const MasterWeights& masters);

}  // namespace onefit
