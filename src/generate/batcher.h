// Takes sequences through steps. A step's forward pass is queued before the tokens of the one before are read, so that
// the device never waits for the host. A step that checks drafts is the exception: it needs those tokens.
#pragma once

#include <optional>
#include <vector>

#include "generate/runner.h"
#include "generate/speculative/speculator.h"

namespace onefit {

class Batcher {
 public:
  /// A sequence that has a new token, or has failed.
  using Listener = std::function<void(const Sequence&)>;

  /// The log-probability of a sampled token is given under `reported`. The drafter may be null.
  Batcher(Runner& runner, PrefixCache& cache, SlotTable& slots, const GenerationSettings& settings,
          Distribution reported, Drafter* drafter);

  /// It must live until it is removed, or the batcher has ended.
  void add(Sequence& sequence);
  void remove(Sequence& sequence);

  bool is_idle() const { return !running_ && scheduler_.running() + scheduler_.waiting() == 0; }
  void step(const Listener& listener);

  /// Waits for the step that is under way.
  void drain(const Listener& listener);

  const Scheduler& scheduler() const { return scheduler_; }
  int64_t held_pages() const { return cache_.held_pages(); }

 private:
  void check_drafts(StepInFlight& step, std::vector<Sequence*>& open, const Listener& listener);
  void run_apart(Step step, const Listener& listener);

  Runner& runner_;
  const PrefixCache& cache_;
  const SlotTable& slots_;
  Distribution reported_;
  Scheduler scheduler_;
  std::optional<Speculator> speculator_;
  std::optional<StepInFlight> running_;
};

}  // namespace onefit
