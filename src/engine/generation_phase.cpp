#include "engine/generation_phase.h"

namespace onefit {

void GenerationPhase::run(ReplicaSet& replicas, const GenerationSettings& settings, const Vocabulary& vocabulary,
                          const std::shared_ptr<RequestQueue>& user,
                          const std::function<void(std::deque<Generator>&)>& body) {
  if (generators_.empty() || settings_ != &settings) {
    end();
    replicas.poison();
    std::deque<Generator> made;
    for (ReplicaState& state : replicas.all())
      made.emplace_back(state.device, state.model, settings, vocabulary, state.auxiliary.value().draft_model());
    generators_ = std::move(made);
    settings_ = &settings;
  }
  pass_to(user);
  try {
    body(generators_);
  } catch (...) {
    end();
    throw;
  }
}

void GenerationPhase::end() {
  pass_to(nullptr);
  generators_.clear();
}

void GenerationPhase::pass_to(std::shared_ptr<RequestQueue> user) {
  if (queue_ && queue_ != user) queue_->suspend();
  queue_ = std::move(user);
}

}  // namespace onefit
