// The source of speculative decoding's guesses. A wrong guess costs time, and never changes a token.
#pragma once

#include <span>
#include <vector>

#include "generate/sequence.h"

namespace onefit {

/// The share of recent trials that were hits, drawn towards a prior while there are few.
class HitRate {
 public:
  explicit HitRate(double prior) : prior_(prior) {}

  double value() const { return (hits_ + kPriorTrials * prior_) / (trials_ + kPriorTrials); }

  void add(bool is_hit) {
    if (trials_ >= kRecentTrials) fade(1 - 1 / kRecentTrials);
    hits_ += is_hit ? 1 : 0;
    ++trials_;
  }

  void fade(double kept) {
    hits_ *= kept;
    trials_ *= kept;
  }

 private:
  static constexpr double kPriorTrials = 4, kRecentTrials = 100;

  double prior_;
  double hits_ = 0, trials_ = 0;
};

struct DraftRequest {
  Sequence* sequence = nullptr;
  int64_t count = 0;
};

class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Forgets all sequences, and what it has learnt of its own chances.
  virtual void reset() = 0;

  /// A request's sequences are added together, and removed together.
  virtual void add(const Sequence& /*sequence*/) {}
  virtual void remove(const Sequence& /*sequence*/) {}

  /// For each sequence, and each of up to `most` drafts that it could give: the chance that this one is accepted.
  virtual std::vector<std::vector<double>> estimate(std::span<Sequence* const> batch, int64_t most) = 0;

  /// How many of the sequence's tokens it would have to read before it could draft.
  virtual int64_t backlog(const Sequence& /*sequence*/) const { return 0; }

  /// Gives each sequence up to so many drafts. Each decodes in the step being made, which has pages for them.
  virtual void propose(std::vector<DraftRequest> requests) = 0;

  /// Told of each draft up to the first that is rejected.
  virtual void observe(bool /*is_accepted*/) {}
};

/// One that learns its chances only by drafting. While it does not, it forgets, and so tries again now and then.
class ModelDrafter : public Drafter {
 public:
  void reset() override { rate_ = HitRate(kPrior); }
  void observe(bool is_accepted) override { rate_.add(is_accepted); }

  std::vector<std::vector<double>> estimate(std::span<Sequence* const> batch, int64_t most) override {
    rate_.fade(kKeptEachStep);
    std::vector<double> chances{rate_.value()};
    while (std::ssize(chances) < most) chances.push_back(chances.back() * rate_.value());
    return {batch.size(), chances};
  }

 private:
  static constexpr double kPrior = 0.7, kKeptEachStep = 0.997;

  HitRate rate_{kPrior};
};

}  // namespace onefit
