// Objectives, as pure functions. The step differentiates -sum(weight * logprob) over a batch's targets, so an objective
// says what weight each target has and what loss to report.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "onefit/training.h"

namespace onefit {

/// Of the values that are not NaN. The deviation is the sample's, so it is NaN for fewer than two.
struct Moments {
  double mean;
  double deviation;
};

Moments moments_of(std::span<const double> values);

// Supervised ----------------------------------------------------------------------------------------------------------

/// Negative log-likelihood: the mean over all the targets of an optimiser step, however they are split into batches.
inline double likelihood_weight(int64_t step_targets) { return 1 / static_cast<double>(step_targets); }

// GRPO ----------------------------------------------------------------------------------------------------------------

struct Advantages {
  std::vector<double> values;
  double flat_share = 0;  ///< Of the completions, those whose rewards have no spread to learn from.
};

/// Each reward less the mean of its `group` consecutive ones, over their deviation (`scale` "group"), over that of all
/// ("batch"), or as it is ("none"). A NaN reward takes no part, and gets zero.
Advantages group_advantages(std::span<const double> rewards, int64_t group, const std::string& scale);

/// A completion's log-probabilities, one a token.
struct PolicyLogProbs {
  std::span<const float> now;
  std::span<const float> old;        ///< Under the policy that made it.
  std::span<const float> reference;  ///< Empty if `beta` is zero.
  std::span<const uint8_t> kept{};   ///< Zero for a token that has only the KL term. Empty keeps all.
  /// Of a stale completion: under the policies that sampled each token. `old` is then the policy that first trains on
  /// it.
  std::span<const float> sampled{};
};

/// Sums over a completion's tokens.
struct PolicyLoss {
  double loss = 0;
  double kl = 0;
  double clipped_low = 0;
  double clipped_high = 0;
  double vespo_weight = 0;      ///< Of the whole completion.
  std::vector<double> weights;  ///< For each token, minus the slope of `loss` in its log-probability.
};

/// Truncates the importance weight of a stale token. It is TRL's cap for vLLM's.
constexpr double kMostImportance = 3;

/// PPO's clipped surrogate or that of the `loss_type`, plus the KL to the reference.
PolicyLoss policy_loss(const GrpoOptions& options, double advantage, const PolicyLogProbs& logprobs);

/// The counts by which the loss types normalise.
struct PolicyCounts {
  double completion_tokens = 0;
  double batch_completions = 0;
  double batch_tokens = 0;
  double mean_batch_tokens = 0;  ///< Over the batches that were sampled together.
};

/// What a completion's `PolicyLoss` is divided by in the loss of its batch.
double policy_normaliser(const GrpoOptions& options, const PolicyCounts& counts);

// RLOO ----------------------------------------------------------------------------------------------------------------

/// Each reward less the mean of the others in its `group`, and then standardised over all if `normalize`. A NaN reward
/// takes no part, and gets zero, as does one with no other beside it.
Advantages leave_one_out_advantages(std::span<const double> rewards, int64_t group, bool normalize);

/// PPO's clipped surrogate with the whole completion as one action. It is clipped once, and not for each token.
PolicyLoss sequence_loss(const GroupOptions& options, double advantage, const PolicyLogProbs& logprobs);

// Preferences ---------------------------------------------------------------------------------------------------------

/// A loss of the margin: how much more the policy prefers the chosen completion than the reference does, in nats.
struct MarginLoss {
  double loss;
  double slope;
};

MarginLoss dpo_sigmoid(double margin, double beta);
MarginLoss dpo_hinge(double margin, double beta);
MarginLoss dpo_ipo(double margin, double beta);

/// Unbiased when a share `noise` of the labels is flipped.
MarginLoss dpo_robust(double margin, double beta, double noise);

/// The cross-entropy with a label that is wrong with that probability.
MarginLoss dpo_smoothed(double margin, double beta, double smoothing);

/// EXO's: the reverse KL to the same label.
MarginLoss dpo_exo(double margin, double beta, double smoothing);

/// DiscoPOP's: the logistic loss for a negative margin and the exponential one for a positive, blended over `tau`.
MarginLoss dpo_discopop(double margin, double beta, double tau);

/// APO's loss is bounded, so it gives up on what is far off.
MarginLoss dpo_anchored(double margin, double beta);

/// KTO's loss of one completion, and its slope in the `log_ratio` of policy to reference. The batch's `kl` is the
/// reference point from which gains and losses count.
MarginLoss kto_loss(const KtoOptions& options, bool desirable, double log_ratio, double kl);

/// ORPO's loss of a pair, and its slopes in the two completions' mean log-probabilities.
struct OddsRatioLoss {
  double log_odds;  ///< The chosen completion's, less the rejected one's.
  double loss;
  double d_chosen;
  double d_rejected;
};

OddsRatioLoss odds_ratio_loss(double chosen, double rejected);

}  // namespace onefit
