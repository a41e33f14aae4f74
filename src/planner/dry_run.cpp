#include "planner/dry_run.h"

#include "checkpoint/load.h"
#include "checkpoint/stream.h"
#include "generate/generator.h"
#include "model/adapter.h"
#include "ops/ops.h"

namespace onefit {

DryRun::DryRun(const Job& job, std::unique_ptr<DryBackend> backend)
    : job_(job),
      backend_(*backend),
      state_(std::move(backend), job.placement.target(), DryBackend::kUnbounded, job.model_config) {
  state_.auxiliary.emplace(state_.device, state_.model, job);
  state_.offload = state_.device.host_memory(0);
}

Footprint DryRun::measure(const std::function<void()>& phase) {
  Arena& arena = state_.device.arena();
  arena.reset_peak();
  const double before = backend_.seconds();
  phase();
  return {arena.peak(), arena.peak_parts(), backend_.seconds() - before};
}

Footprint DryRun::streaming() {
  const std::optional<Optimizer>& optimizer = state_.optimizer;
  return measure([&] {
    run_dummy_load(state_.model);
    if (draft_model() != nullptr) run_dummy_load(*draft_model());
    refresh_adapter(state_.model);
    if (teacher() != nullptr) teacher()->run_dummy_load();
    run_dummy_save(state_.model, optimizer ? optimizer->state_tensors() : std::vector<NamedTensor>());
  });
}

Footprint DryRun::micro_batch(const StepSettings& settings, int64_t tokens, bool learning) {
  const double target_share = job_.workload.training.value().target_share;
  return measure([&] { run_dummy_micro_batch(state_.replica(), settings, tokens, target_share, learning); });
}

Footprint DryRun::update() {
  return measure([this] { state_.optimizer.value().update({}, 0, 1); });
}

Footprint DryRun::rewards() {
  return measure([this] {
    for (const RewardModel& model : reward_models()) {
      model.run_dummy_load();
      model.run_dummy();
    }
  });
}

Footprint DryRun::generation(GenerationSettings settings) {
  return generation(std::move(settings), &Generator::run_dummy);
}

Footprint DryRun::generation(GenerationSettings settings, const std::function<void(Generator&)>& steps) {
  settings.pages = 0;
  settings.cache_offset = DryBackend::kUnbounded;
  return measure([&] {
    Generator generator(state_.device, state_.model, settings, job_.vocabulary, draft_model());
    steps(generator);
  });
}

double DryRun::seconds_of(const std::function<void()>& ops) const {
  const double before = backend_.seconds();
  ops();
  return backend_.seconds() - before;
}

double DryRun::reading_seconds(int64_t bytes) {
  constexpr int64_t kCopies = 1 << 16;  // so many that the launch does not count
  const Arena::Scope scope(state_.device.arena());
  const Tensor floats = state_.device.arena().take(Purpose::staging, DType::f32, kCopies, bytes / size_of(DType::f32));
  return seconds_of([&] { state_.device.run(Copy{floats, floats}); }) / (2 * kCopies);
}

}  // namespace onefit
