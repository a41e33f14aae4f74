// Objectives, as pure functions. The step differentiates -sum(weight * logprob) over a batch's targets, so an objective
// says what weight each target has and what loss to report.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace onefit {

/// Of the values that are not NaN. The deviation is the sample's, so it is NaN for fewer than two.
struct Moments {
  double mean;
  double deviation;
};

Moments moments_of(std::span<const double> values);

/// Negative log-likelihood: the mean over all the targets of an optimiser step, however they are split into batches.
inline double likelihood_weight(int64_t step_targets) { return 1 / static_cast<double>(step_targets); }

/// A completion's share of a loss, and the weight of each of its tokens.
struct CompletionLoss {
  double loss;
  double weight;
};

/// DAPO's token-level loss, -sum(ratio * advantage) / tokens, for a completion that the policy itself has just made.
/// The ratio is then one, so nothing is clipped, and its gradient is that of the log-probability.
CompletionLoss dapo_on_policy(double advantage, int64_t completion_tokens, int64_t step_tokens);

struct Advantages {
  std::vector<double> values;
  double flat_share = 0;  ///< Of the completions, those whose rewards have no spread to learn from.
};

/// Each reward less the mean of its `group` consecutive ones, over their deviation (`scale` "group"), over that of all
/// ("batch"), or as it is ("none"). A NaN reward takes no part, and gets zero.
Advantages group_advantages(std::span<const double> rewards, int64_t group, const std::string& scale);

}  // namespace onefit
