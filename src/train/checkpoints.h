// `checkpoint-N` folders: what is trained, optimizer.safetensors and trainer_state.json. Each is whole or not there.
#pragma once

#include <string>

#include "base/file.h"
#include "train/method.h"

namespace onefit {

fs::path checkpoint_folder(const TrainOptions& options, int64_t step);

/// Writes the checkpoint of the current step. `base_name` is how an adapter names its model.
void save_checkpoint(Host& host, const Hooks& hooks, const TrainOptions& options, const std::string& base_name,
                     const Method& method, const Progress& progress);

/// Those past `save_total_limit`, but for the current one and the best.
void remove_oldest_checkpoints(const TrainOptions& options, const TrainerState& state);

/// Restores the weights and the optimiser. It checks every file first, so a damaged one changes nothing.
Progress load_checkpoint(Host& host, const Method& method, const fs::path& folder);

}  // namespace onefit
