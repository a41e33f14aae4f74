// Spreads sequences over the replicas of a model. Each replica's step is queued before the one before it is awaited, so
// one thread keeps them all busy.
#pragma once

#include <deque>
#include <unordered_map>

#include "generate/continuation.h"
#include "generate/generator.h"

namespace onefit {

class Dispatcher {
 public:
  /// One at a time, and it must end before the generators. See `Batcher` for the rest.
  Dispatcher(std::deque<Generator>& generators, Distribution reported);

  /// A request's completions go to the replica with the fewest sequences, where they share their prompt.
  void add(std::deque<Sequence>& completions);
  void remove(std::deque<Sequence>& completions);

  bool is_idle() const;
  void step(const Batcher::Listener& listener);
  void drain(const Batcher::Listener& listener);

  /// Of all replicas together.
  int64_t running() const;
  int64_t preemptions() const;
  int64_t held_pages() const;

 private:
  template <class Count>
  int64_t total(const Count& count) const;

  std::vector<std::unique_ptr<Batcher>> batchers_;
  std::unordered_map<int64_t, Batcher*> homes_;  // by request
};

/// Runs checked requests to their end. `key` seeds those that bring no seed.
std::vector<Result> generate(std::deque<Generator>& generators, Distribution reported,
                             const std::vector<Request>& requests, const Vocabulary& vocabulary, int64_t max_length,
                             uint64_t key, const TokenListener& listener, Continuation continuation = {});

}  // namespace onefit
