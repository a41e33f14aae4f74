// Decides how many drafts each step checks: those that give the most tokens a second, by the drafter's chances and the
// planner's costs. So it drafts more as the batch thins, and not at all where drafts fail.
#pragma once

#include "generate/scheduler.h"
#include "generate/speculative/drafter.h"

namespace onefit {

class Speculator {
 public:
  /// All three must outlive it. The drafter starts afresh.
  Speculator(Drafter& drafter, Scheduler& scheduler, const SpeculationSettings& settings);

  Drafter& drafter() const { return drafter_; }

  /// Whether the next step is likely to get drafts, for which the one under way must be awaited.
  bool would_draft();

  /// Gives the sequences of a step their drafts, if it only decodes. All their tokens must be known. False if there
  /// are none.
  bool add_drafts(const Step& step);

  /// After each token that such a step gives a sequence. True if it was the first of its drafts, so that the next row
  /// holds a token too. Otherwise the drafts are discarded.
  bool check(Sequence& sequence);

 private:
  std::vector<DraftRequest> choose(const std::vector<Sequence*>& batch);

  Drafter& drafter_;
  Scheduler& scheduler_;
  const SpeculationSettings& settings_;
};

}  // namespace onefit
