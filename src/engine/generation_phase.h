#pragma once

#include "engine/replica_set.h"
#include "generate/request_queue.h"

namespace onefit {

/// The replicas' generators, while it is generation's turn in the arena, and the queue whose sequences hold their
/// pages.
class GenerationPhase {
 public:
  GenerationPhase() = default;
  GenerationPhase(const GenerationPhase&) = delete;
  GenerationPhase& operator=(const GenerationPhase&) = delete;
  ~GenerationPhase() { end(); }

  /// Keeps the generators, and so the prefix cache, if they have these very settings. Any other queue than `user`,
  /// which may be null, gives its pages back. If `body` throws the phase ends: pages enter the prefix cache as they are
  /// scheduled, and their step may never have run.
  void run(ReplicaSet& replicas, const GenerationSettings& settings, const Vocabulary& vocabulary,
           const std::shared_ptr<RequestQueue>& user, const std::function<void(std::deque<Generator>&)>& body);
  void end();

 private:
  void pass_to(std::shared_ptr<RequestQueue> user);

  std::deque<Generator> generators_;
  const GenerationSettings* settings_ = nullptr;
  std::shared_ptr<RequestQueue> queue_;
};

}  // namespace onefit
