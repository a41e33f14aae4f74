#pragma once

#include <functional>

#include "backends/dry/dry.h"
#include "engine/job.h"
#include "engine/residents.h"

namespace onefit {

/// What a phase takes, the residents included.
struct Footprint {
  int64_t bytes = 0;
  Sizes parts;
  double seconds = 0;
};

/// Measures phases by running their real code on the dry back end.
class Rehearsal {
 public:
  /// The job must outlive it.
  explicit Rehearsal(const Job& job) : Rehearsal(job, std::make_unique<DryBackend>(job.placement.target())) {}

  /// With no memory behind them.
  const Model& model() const { return residents_.model; }
  const std::deque<RewardModel>& reward_models() const { return residents_.companions.value().reward_models(); }

  /// The host memory that the residents hold.
  int64_t parked() const { return residents_.device.parked(); }

  /// Loading, saving and merging.
  Footprint streaming();

  /// A micro-batch of that many tokens. Only the time depends on the count.
  Footprint micro_batch(const StepSettings& settings, int64_t tokens, bool learning);
  Footprint update();

  /// Scoring with each reward model.
  Footprint rewards();

  /// Without the KV pages, so that `bytes` is where they can start.
  Footprint generation(GenerationSettings settings);

 private:
  Rehearsal(const Job& job, std::unique_ptr<DryBackend> backend);
  Footprint measure(const std::function<void()>& phase);

  const Job& job_;
  const DryBackend& backend_;
  Residents residents_;
};

}  // namespace onefit
