// Continuous batching: which tokens of which sequences the next step computes.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "generate/sequence.h"

namespace onefit {

/// The positions of one sequence, from `begin` to `end`, that a step computes.
struct ScheduledChunk {
  Sequence* sequence = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t first_new = 0;  ///< Positions before this one are being computed again, after a preemption.

  int64_t size() const { return end - begin; }

  /// With a row for each of the sequence's drafts, which only a chunk that decodes has.
  int64_t rows() const { return size() + std::ssize(sequence->drafts); }

  /// A chunk of one token attends straight through its pages, whether or not that token is a prompt's.
  bool decodes() const { return size() == 1; }
};

using Step = std::vector<ScheduledChunk>;

/// First come, first served. When pages run out the youngest sequence gives its own back, and is computed again later.
/// Longer chunks for sliding layers, and snapshots, only take the pages that the running sequences leave.
/// A sequence that waits for an adapter slot or for a snapshot lets others go first, until a batch of them has.
class Scheduler {
 public:
  Scheduler(PrefixCache& cache, SlotTable& slots, const GenerationSettings& settings)
      : cache_(cache), slots_(slots), settings_(settings) {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  void add(Sequence& sequence) { waiting_.push_back(&sequence); }

  /// Forgets it, wherever it is.
  void remove(Sequence& sequence);

  /// The step must be launched before the next is asked for. It may be empty.
  Step next();

  /// For a sequence that decodes in the step just made: takes the pages for up to `count` drafts, and returns how many
  /// have them. Nothing is preempted for that.
  int64_t reserve_drafts(Sequence& sequence, int64_t count);

  /// The first of its drafts has turned out to be its next token.
  void accept_draft(Sequence& sequence);
  void discard_drafts(Sequence& sequence);

  /// Oldest first. Some may have ended since the last step.
  const std::vector<Sequence*>& batch() const { return running_; }

  /// Those that could not be started since the last call, and have their error.
  std::vector<Sequence*> take_failed() { return std::exchange(failed_, {}); }

  int64_t running() const { return std::ssize(running_); }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t preemptions() const { return preemptions_; }

 private:
  void release(Sequence& sequence);
  bool extend(Sequence& sequence);
  bool make_room(Sequence& sequence);
  bool must_wait(const Sequence& sequence) const;
  bool admit(Sequence& sequence);
  bool start(Step& step, Sequence& sequence);
  void append(Step& step, Sequence& sequence, int64_t most_tokens);

  PrefixCache& cache_;
  SlotTable& slots_;
  const GenerationSettings& settings_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;  // oldest first
  int64_t tokens_left_ = 0;         // of the step being made
  bool lacks_pages_ = false;        // whether a chunk of it was cut short for that
  std::vector<Sequence*> failed_;
  int64_t overtakers_ = 0;  // of the first that waits
  int64_t preemptions_ = 0;
};

}  // namespace onefit
