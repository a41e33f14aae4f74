// Chooses the settings that cost memory. None of them changes a result.
#pragma once

#include <optional>

#include "planner/dry_run.h"

namespace onefit {

/// How much slower than the fastest plan a smaller one may be.
constexpr double kTolerance = 1.03;

template <class Settings>
struct Choice {
  Settings settings;
  Footprint footprint;
};

/// The training settings with the smallest footprint. Of the data, it depends only on the longest row or pair.
Choice<StepSettings> least_training(const Job& job, DryRun& dry_run);

/// The smallest settings that are about as fast as any. If they pass `room`, the same among those that do not.
Choice<StepSettings> choose_training(const Job& job, DryRun& dry_run, int64_t room);

/// With the reference's pass, and with attention as in rows of that `length`.
double typical_step_seconds(const Job& job, DryRun& dry_run, const StepSettings& settings, int64_t length);

/// One sequence at a time, of the least length.
Choice<GenerationSettings> least_generation(const Job& job, DryRun& dry_run);

/// As long, as many and with as many pages as the workload has a use for and `room` allows.
Choice<GenerationSettings> choose_generation(const Job& job, DryRun& dry_run, int64_t room);

/// For a trainer's `llm`, which takes no memory of its own: as long as `room` and the model allow.
Choice<GenerationSettings> choose_incidental_generation(const Job& job, DryRun& dry_run, int64_t room);

/// How many turns a trainer's rollouts of one step take under these settings.
int64_t rollout_waves(const Job& job, const GenerationSettings& settings);

/// A plan, and the settings behind it.
struct PlannedJob {
  Plan plan;
  std::optional<StepSettings> training;
  std::optional<GenerationSettings> generation;
  std::optional<GenerationSettings> long_generation;  ///< For requests that are longer than a trainer's rollouts.
  int64_t arena = 0;
  int64_t first_commit = 0;  ///< What the run takes at its start. Only KV pages can come later.
  int64_t offload = 0;       ///< Host memory for the inputs of offloaded layers.

  const GenerationSettings& longest_generation() const {
    return long_generation ? *long_generation : generation.value();
  }
};

/// The job with as much offloaded on the host as it can have.
Job most_offloaded(Job job);

/// The job if its sequences had `length` tokens, and its training rows `row`, with no prompt in common.
Job with_length(Job job, int64_t length, int64_t row);

/// The smallest budget with which the job can run, overhead included.
int64_t minimum_budget(const Job& job);

/// The layout for the job's budget or, if that is under the minimum, the smallest one. It sets what the job offloads.
PlannedJob lay_out(Job& job);

/// The host memory that the plan has yet to take beyond what is free. Zero if it fits.
int64_t host_shortfall(const Job& job, const Plan& plan);

/// The longest row, and the most sequences at once, that the job's budget allows, as settings of a plan.
Sizes find_limits(const Job& job, const PlannedJob& layout);

/// The last of the values from `low` to `high` that `holds` for. It must hold for `low`, and stop holding only once.
template <class Predicate>
int64_t last_that_holds(int64_t low, int64_t high, const Predicate& holds) {
  if (low >= high || holds(high)) return high;
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

}  // namespace onefit
