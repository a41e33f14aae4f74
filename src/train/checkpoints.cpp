#include "train/checkpoints.h"

#include <algorithm>
#include <charconv>

#include "checkpoint/files.h"
#include "checkpoint/folders.h"
#include "checkpoint/load.h"
#include "checkpoint/stream.h"
#include "onefit/trainer.h"

namespace onefit {
namespace {

constexpr std::string_view kPrefix = "checkpoint-";
constexpr const char* kStateFile = "trainer_state.json";
constexpr const char* kOptimizerFile = "optimizer.safetensors";

/// By step.
std::map<int64_t, fs::path> list_checkpoints(const fs::path& output_dir) {
  std::map<int64_t, fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(output_dir, absent)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix) || !entry.is_directory()) continue;
    int64_t step = 0;
    const char* end = name.data() + name.size();
    const auto [last, error] = std::from_chars(name.data() + kPrefix.size(), end, step);
    if (error == std::errc() && last == end) found[step] = entry.path();
  }
  return found;
}

}  // namespace

void remove_oldest_checkpoints(const TrainOptions& options, const TrainerState& state) {
  const int64_t limit = options.save_total_limit.value_or(0);
  if (limit == 0) return;
  const std::map<int64_t, fs::path> all = list_checkpoints(options.output_dir);
  const fs::path best = fs::path(state.best_model_checkpoint.value_or("")).filename();
  std::vector<fs::path> others;
  for (const auto& [step, folder] : all) {
    if (step != state.global_step && folder.filename() != best) others.push_back(folder);
  }
  // By age, since an earlier run may have left higher numbers.
  std::ranges::stable_sort(others, {}, [](const fs::path& folder) { return last_write_time(folder); });
  for (int64_t i = 0; i < std::min(std::ssize(others), std::ssize(all) - limit); ++i) {
    // It loses its name first, or a kill would leave half a checkpoint.
    fs::rename(others[i], Draft(options.output_dir / "removed").path());
  }
}

fs::path checkpoint_folder(const TrainOptions& options, int64_t step) {
  return options.output_dir / concat(kPrefix, step);
}

std::optional<fs::path> last_checkpoint(const fs::path& output_dir) {
  const std::map<int64_t, fs::path> all = list_checkpoints(output_dir);
  return all.empty() ? std::nullopt : std::optional(all.rbegin()->second);
}

void save_checkpoint(Host& host, const Hooks& hooks, const TrainOptions& options, const std::string& base_name,
                     const Method& method, const Progress& progress) {
  Draft draft(checkpoint_folder(options, progress.state.global_step));
  host.with_learner([&](const Learner& learner) {
    const Replica& first = learner.replicas.front();
    save_trained(first.device, first.model, base_name, draft.path());
    if (options.save_only_model) return;
    std::vector<SavedTensor> state;
    for (const Replica& replica : learner.replicas) {
      for (const NamedTensor& named : replica.optimizer.state_tensors())
        state.push_back({named, named.tensor.dtype, nullptr, &replica.device});
    }
    save_tensors(first.device, draft.path() / kOptimizerFile, state);
  });
  if (!options.save_only_model) method.save(draft.path());
  write_progress(draft.path() / kStateFile, progress);
  if (hooks.on_checkpoint) hooks.on_checkpoint(draft.path());
  draft.publish();
}

Progress load_checkpoint(Host& host, const Method& method, const fs::path& folder) {
  require(exists(folder / kStateFile), folder.string(), " is not a checkpoint: it has no ", kStateFile,
          ". Name one of the checkpoint-N folders.");
  Progress progress = read_progress(folder / kStateFile);
  require(progress.method == method.name(), folder.string(), " is a checkpoint of ", progress.method, ", which ",
          method.name(),
          " cannot resume. Open that folder as the model or adapter, and start a new run in another output_dir.");
  require(exists(folder / kOptimizerFile), folder.string(), " has no ", kOptimizerFile,
          ", as with save_only_model=True. Open that folder as the model or adapter, and start a new run.");
  const TensorIndex index = index_file(folder / kOptimizerFile);
  host.with_learner([&](const Learner& learner) {
    std::vector<NamedTensor> state;
    for (const Replica& replica : learner.replicas)
      std::ranges::move(replica.optimizer.state_tensors(), std::back_inserter(state));
    require(index.tensors.size() == state.size(), index.origin, " holds ", index.tensors.size(),
            " tensors, but this run has ", state.size(), ". Resume with the same model, adapter, dtype and optim.");
    check_tensors(index, state);
    learner.on_each([&](const Replica& replica) {
      load_trained(replica.device, replica.model, folder);
      replica.optimizer.reset();
      load_tensors(replica.device, index, replica.optimizer.state_tensors());
    });
  });
  return progress;
}

}  // namespace onefit
