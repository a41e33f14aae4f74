// How long a planned job will take, by the dry back end's cost model.
#pragma once

#include "planner/planner.h"

namespace onefit {

/// One call for so many different prompts, with no speculation.
double generation_seconds(const Job& job, const GenerationSettings& settings, const CallShape& call);

/// One round of a trainer's rollouts, on the job that generates them, if every completion runs to its limit.
double rollout_seconds(const Job& trainer, const Job& sampler, const GenerationSettings& settings);

/// `Plan::estimates` of a trainer. `rollout` is zero if it has none.
Estimates estimate_training(const Job& job, const StepSettings& settings, double rollout);

/// And of an engine that only generates.
Estimates estimate_generation(const Job& job, const GenerationSettings& settings);

}  // namespace onefit
