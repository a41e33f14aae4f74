#include "engine/rehearsal.h"

#include "checkpoint/stream.h"
#include "generate/generator.h"

namespace onefit {

Rehearsal::Rehearsal(const Job& job, std::unique_ptr<DryBackend> backend)
    : job_(job),
      backend_(*backend),
      residents_(std::move(backend), job.placement.target(), DryBackend::kUnbounded, job.blueprint) {
  residents_.companions.emplace(residents_.device, residents_.model, job);
  residents_.parking = residents_.device.host_memory(0);
}

Footprint Rehearsal::measure(const std::function<void()>& phase) {
  Arena& arena = residents_.device.arena();
  arena.reset_peak();
  const double before = backend_.seconds();
  phase();
  return {arena.peak(), arena.peak_parts(), backend_.seconds() - before};
}

Footprint Rehearsal::streaming() {
  const std::optional<Optimizer>& optimizer = residents_.optimizer;
  return measure([&] {
    rehearse_streaming(residents_.device, residents_.model,
                       optimizer ? optimizer->state_tensors() : std::vector<NamedTensor>());
  });
}

Footprint Rehearsal::micro_batch(const StepSettings& settings, int64_t tokens, bool learning) {
  const double target_share = job_.demand.training.value().target_share;
  return measure([&] { rehearse_micro_batch(residents_.replica(), settings, tokens, target_share, learning); });
}

Footprint Rehearsal::update() {
  return measure([this] { residents_.optimizer.value().update({}, 0, 1); });
}

Footprint Rehearsal::rewards() {
  return measure([this] {
    for (const RewardModel& model : reward_models()) model.rehearse();
  });
}

Footprint Rehearsal::generation(GenerationSettings settings) {
  settings.pages = 0;
  settings.cache_offset = DryBackend::kUnbounded;
  return measure([&] { Generator(residents_.device, residents_.model, settings, job_.vocabulary).rehearse(); });
}

}  // namespace onefit
