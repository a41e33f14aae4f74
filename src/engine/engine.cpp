#include "onefit/engine.h"

#include <ranges>

#include "checkpoint/folders.h"
#include "checkpoint/replace.h"
#include "engine/runtime.h"

namespace onefit {
namespace {

void save_weights(Runtime& runtime, const fs::path& folder, bool merged, const SaveHook& hook) {
  const Job& job = runtime.job();
  prepare_save(job.model_config, job.source, folder, merged || !job.model_config.adapter);
  replace_save(folder, [&](const fs::path& staged) {
    runtime.with_replicas([&](Replicas& replicas) {
      MasterWeights masters;
      for (const ReplicaState& each : replicas) {
        if (each.optimizer && stores_masters(job.source))
          std::ranges::move(each.optimizer->masters(), std::back_inserter(masters));
      }
      ReplicaState& first = replicas.front();
      merged ? write_model(first.device, first.model, masters, staged)
             : write_trained(first.device, first.model, job.source, masters, staged);
    });
    if (hook) hook(staged);
  });
}

}  // namespace

Engine::Engine(const ModelOptions& model, const EngineOptions& options)
    : runtime_(Runtime::make(open_job(model, options, false))) {}

Engine::Engine(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)), hand_overs_(runtime_->hand_overs()) {}

const Plan& Engine::plan() const { return runtime_->plan(); }

double Engine::estimate_seconds(const CallShape& call) const { return runtime_->estimate_seconds(call); }

const std::vector<std::string>& Engine::notes() const { return runtime_->job().notes; }

std::vector<std::string> Engine::adapted_modules() const {
  const std::optional<AdapterSpec>& adapter = runtime_->job().model_config.adapter;
  if (!adapter) return {};
  const auto names = std::views::keys(adapter->modules);
  return {names.begin(), names.end()};
}

void Engine::load(const LoadListener& listener) { runtime_->load(listener); }

MemoryReport Engine::memory() const { return runtime_->memory(); }

void Engine::set_token_bytes(std::vector<std::string> table) { runtime_->set_token_bytes(std::move(table)); }

std::shared_ptr<const Adapter> Engine::open_adapter(const std::filesystem::path& folder,
                                                    const std::vector<TensorEntry>& tensors) const {
  return runtime_->open_adapter(folder, tensors);
}

std::vector<Result> Engine::generate(const std::vector<Request>& requests, const TokenListener& listener) {
  return runtime_->generate(requests, {runtime_->job().vocabulary.size}, listener);
}

std::vector<double> Engine::score(int model, const std::vector<Tokens>& sequences) {
  return runtime_->score(model, sequences);
}

void Engine::save(const fs::path& folder, const SaveHook& hook) { save_weights(*runtime_, folder, false, hook); }

void Engine::save_merged(const fs::path& folder, const SaveHook& hook) { save_weights(*runtime_, folder, true, hook); }

void Engine::close() {
  if (hand_overs_ == runtime_->hand_overs()) runtime_->close();
}

}  // namespace onefit
