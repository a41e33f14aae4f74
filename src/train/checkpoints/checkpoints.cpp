#include "train/checkpoints/checkpoints.h"

#include <algorithm>
#include <ranges>

#include "base/json.h"
#include "checkpoint/folders.h"
#include "checkpoint/load.h"
#include "checkpoint/stream.h"
#include "model/state_dict.h"
#include "onefit/trainer.h"
#include "train/checkpoints/run_folder.h"

namespace onefit {
namespace {

constexpr const char* kStateFile = "trainer_state.json";
constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr const char* kReferenceFile = "reference.safetensors";

/// That of the weights whose low bits are in this state of an optimiser.
std::optional<DType> dtype_of_low_bits(const TensorIndex& index) {
  for (const std::string& name : std::views::keys(index.tensors)) {
    if (name.ends_with(kLowBits)) return name.ends_with(kFp16LowBits) ? DType::f16 : DType::bf16;
  }
  return {};
}

}  // namespace

void write_checkpoint(TrainContext& context, const ModelOptions& source, const Method& method, const Progress& progress,
                      const TrainOptions& options, const fs::path& folder) {
  create_directories(folder);
  context.with_learner([&](const Learner& learner) {
    const Replica& first = learner.replicas.front();
    const bool in_weights = stores_masters(source);
    write_trained(first.device, first.model, source, in_weights ? learner.masters() : MasterWeights(), folder);
    if (options.save_only_model) return;
    std::vector<SavedTensor> state;
    for (const Replica& replica : learner.replicas) {
      for (const NamedTensor& named : replica.optimizer.state_tensors(!in_weights))
        state.push_back({named, named.tensor.dtype, nullptr, &replica.device});
    }
    save_tensors(first.device, folder / kOptimizerFile, state);
    if (options.sync_ref_model)
      save_tensors(first.device, folder / kReferenceFile, as_they_are(base_tensors(*first.reference)));
  });
  if (!options.save_only_model) method.save(folder);
  Progress listed = progress;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) listed.files.insert(entry.path().filename());
  write_progress(folder / kStateFile, listed);
}

std::optional<std::string> find_damage(const fs::path& folder) {
  try {
    const JsonFile state(folder / kStateFile);
    const bool is_adapter = exists(folder / kAdapterConfig);
    // Version 1 has no list of its files.
    const std::vector<std::string> usual{is_adapter ? kAdapterConfig : "config.json",
                                         is_adapter ? kAdapterWeights : "model.safetensors"};
    if (!state.has(kVersionField)) return {};  // Another tool's, which `open_checkpoint` says.
    for (const std::string& name : state.get("files", usual)) {
      name.ends_with(".json") ? void(JsonFile(folder / name)) : void(index_file(folder / name));
    }
    if (!state.has("files")) index_file(folder / kOptimizerFile);
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<fs::path> last_checkpoint(const fs::path& output_dir) {
  const std::map<int64_t, fs::path> all = list_checkpoints(output_dir);
  for (const auto& [step, folder] : std::views::reverse(all)) {
    if (!find_damage(folder)) return folder;
  }
  return all.empty() ? std::nullopt : std::optional(all.rbegin()->second);
}

Progress open_checkpoint(const Method& method, const fs::path& folder) {
  require(exists(folder / kStateFile), folder.string(), " is not a checkpoint: it has no ", kStateFile,
          ". Name one of the checkpoint-N folders.");
  Progress progress = read_progress(folder / kStateFile);
  require(progress.method == method.name(), folder.string(), " is a checkpoint of ", progress.method, ", which ",
          method.name(),
          " cannot resume. Open that folder as the model or adapter, and start a new run in another output_dir.");
  require(exists(folder / kOptimizerFile), folder.string(), " has no ", kOptimizerFile,
          ", as with save_only_model=True. Open that folder as the model or adapter, and start a new run in another ",
          "output_dir.");
  return progress;
}

std::optional<Progress> find_progress(const fs::path& folder) {
  try {
    return read_progress(folder / kStateFile);
  } catch (const Error&) {
    return {};
  }
}

void load_checkpoint(TrainContext& context, const TrainOptions& options, const fs::path& folder) {
  const TensorIndex index = index_file(folder / kOptimizerFile);
  const std::optional<DType> stored = dtype_of_low_bits(index);
  const bool has_low_bits = stored.has_value();
  // A run that did not sync its reference has no such file: that is then still the model at the start.
  const std::optional<TensorIndex> reference = options.sync_ref_model && exists(folder / kReferenceFile)
                                                   ? std::optional(index_file(folder / kReferenceFile))
                                                   : std::nullopt;
  context.with_learner([&](const Learner& learner) {
    std::vector<NamedTensor> state;
    for (const Replica& replica : learner.replicas)
      std::ranges::move(replica.optimizer.state_tensors(has_low_bits), std::back_inserter(state));
    if (stored && stored != learner.replicas.front().model.config().weight_dtype) {
      fail(folder.string(), " holds weights that were trained in ", name_of(*stored), ". Resume with dtype=\"",
           name_of(*stored), "\".");
    }
    require(index.tensors.size() == state.size(), index.origin, " holds ", index.tensors.size(),
            " tensors, but this run has ", state.size(), ". Resume with the same model, adapter, dtype and optim.");
    check_tensors(index, state);
    if (reference) check_tensors(*reference, base_tensors(*learner.replicas.front().reference));
    learner.on_each([&](const Replica& replica) {
      load_trained(replica.device, replica.model, replica.optimizer.masters(), folder);
      replica.optimizer.restart();
      load_tensors(replica.device, index, replica.optimizer.state_tensors(has_low_bits));
      if (reference) load_tensors(replica.device, *reference, base_tensors(*replica.reference));
    });
  });
}

}  // namespace onefit
