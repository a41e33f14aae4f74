#pragma once

#include <functional>

#include "backends/dry/dry.h"
#include "planner/job.h"
#include "planner/replica_state.h"

namespace onefit {

class Generator;

/// What a phase takes, `ReplicaState` included.
struct Footprint {
  int64_t bytes = 0;
  Sizes parts;
  double seconds = 0;
};

/// Measures phases by running their real code on the dry back end.
class DryRun {
 public:
  /// The job must outlive it.
  explicit DryRun(const Job& job) : DryRun(job, std::make_unique<DryBackend>(job.placement.target())) {}

  /// With no memory behind them.
  const Model& model() const { return state_.model; }
  const FrozenModel* teacher() const { return state_.auxiliary.value().teacher(); }
  const std::deque<RewardModel>& reward_models() const { return state_.auxiliary.value().reward_models(); }

  /// The host memory that `ReplicaState` holds.
  int64_t offloaded() const { return state_.device.offloaded(); }

  /// Loading, saving and merging.
  Footprint streaming();

  /// A micro-batch of that many tokens. Only the time depends on the count.
  Footprint micro_batch(const StepSettings& settings, int64_t tokens, bool learning);
  Footprint update();

  /// Scoring with each reward model.
  Footprint rewards();

  /// Without the KV pages, so that `bytes` is where they can start.
  Footprint generation(GenerationSettings settings);

  /// The same for other steps than those that reach the peak.
  Footprint generation(GenerationSettings settings, const std::function<void(Generator&)>& steps);

  double seconds_of(const std::function<void()>& ops) const;
  double reading_seconds(int64_t bytes);

  /// Null if the job has none.
  const Model* draft_model() const { return state_.auxiliary.value().draft_model(); }

 private:
  DryRun(const Job& job, std::unique_ptr<DryBackend> backend);
  Footprint measure(const std::function<void()>& phase);

  const Job& job_;
  const DryBackend& backend_;
  ReplicaState state_;
};

}  // namespace onefit
