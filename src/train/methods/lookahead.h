// `max_staleness`: keeps the generation batch full with the rollouts of later steps, which are carried over updates.
//
// Each step still trains on its own prompts, whole, so none is dropped or favoured for being short. How far the later
// ones get depends on tokens and never on time, so a run repeats and resumes exactly.
#pragma once

#include <filesystem>
#include <vector>

#include "train/method.h"

namespace onefit {

/// The batch holds up to so many steps' rollouts. More would make them staler, and hardly faster.
constexpr int64_t kLookahead = 2;

/// A request that was started before its step.
struct PendingRollout {
  Request request;
  Result result{};
  std::optional<int64_t> first_step{};  ///< That in which it got its first token.
};

using PendingRollouts = std::vector<PendingRollout>;

/// Writes pending_rollouts.json into a checkpoint, if any have tokens.
void save_pending(const std::filesystem::path& checkpoint, const PendingRollouts& pending, int64_t max_staleness);

/// None if the checkpoint has no such file, or its run had a higher `max_staleness`. Of each request, only the prompt
/// and the seed are read.
PendingRollouts load_pending(const std::filesystem::path& checkpoint, int64_t vocabulary, int64_t max_staleness);

/// The engine and the hooks, for gathering one step's rollouts while those of later steps go on.
class Lookahead final : public TrainContext {
 public:
  /// `requests` are those of this step and of the later ones, in order. Each takes over the tokens of its like among
  /// `earlier`, if they are fewer than `max_length` with its prompt.
  Lookahead(TrainContext& context, const Hooks& hooks, Distribution reported, int64_t step,
            std::vector<Request> requests, const PendingRollouts& earlier, int64_t max_length);
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;
  ~Lookahead() override = default;

  /// While the reward and tools hooks of these run, the later rollouts go on, on another thread.
  const Hooks& hooks() const { return hooks_; }

  /// Runs the requests to their end, from where they stand if they are pending, and the later ones beside them.
  std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) override;

  /// For each pending request that `roll_out` has ended: the updates since its first token.
  const std::vector<int64_t>& staleness() const { return staleness_; }

  PendingRollouts take_pending() { return std::move(pending_); }

  void with_learner(const std::function<void(const Learner&)>& body) override { context_.with_learner(body); }
  StepSettings scoring_settings(int64_t length) override { return context_.scoring_settings(length); }
  void note(std::string text) override { context_.note(std::move(text)); }
  std::vector<Result> roll_on(const std::vector<Request>& requests, Distribution reported, Continuation continuation,
                              const std::function<void()>& on_step) override {
    return context_.roll_on(requests, reported, std::move(continuation), on_step);
  }

 private:
  void advance(size_t awaited, int64_t least_steps, const std::function<void()>& on_step);
  void overlap(const std::function<void()>& call);

  TrainContext& context_;
  Hooks hooks_;
  Distribution reported_;
  int64_t step_;
  PendingRollouts pending_;
  int64_t overlap_steps_ = 0;
  std::vector<int64_t> staleness_;
};

}  // namespace onefit
