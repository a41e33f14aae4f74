// GRPO's metrics, under TRL's names. RLOO shares those of the rollouts.
#pragma once

#include <span>

#include "train/losses/objectives.h"
#include "train/methods/rollouts.h"

namespace onefit {

void add_length_metrics(const std::vector<Episode>& episodes, Averages& metrics);

void add_reward_metrics(const OnlineOptions& options, const Rewards& rewards, std::span<const double> sums,
                        Averages& metrics);

/// How far the trainer's log-probabilities are from the sampler's, under the same weights.
class SamplerGap {
 public:
  void add(std::span<const float> sampled, std::span<const float> trained);

  /// Adds nothing if nothing was compared.
  void report(Averages& metrics) const;

 private:
  double count_ = 0;
  double sum_ = 0;
  double largest_ = 0;
};

/// Of the completions of one batch.
class PolicyMetrics {
 public:
  explicit PolicyMetrics(const GrpoOptions& options) : options_(options) {}

  void add(const std::vector<TokenScore>& scores, const PolicyLoss& loss);

  /// `completions` counts the masked ones too.
  void report(double completions, Averages& metrics) const;

 private:
  const GrpoOptions& options_;
  ScoreTotals totals_;
  double kl_ = 0;
  double vespo_weights_ = 0;
  double low_tokens_ = 0, high_tokens_ = 0;
  std::vector<double> low_shares_, high_shares_;  // one a completion
};

}  // namespace onefit
