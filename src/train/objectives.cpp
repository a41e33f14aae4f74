#include "train/objectives.h"

#include <cmath>

namespace onefit {

Moments moments_of(std::span<const double> values) {
  double count = 0;
  double sum = 0;
  for (const double value : values) {
    if (std::isnan(value)) continue;
    count += 1;
    sum += value;
  }
  const double mean = sum / count;
  double squares = 0;
  for (const double value : values) squares += std::isnan(value) ? 0 : (value - mean) * (value - mean);
  return {mean, count > 1 ? std::sqrt(squares / (count - 1)) : std::nan("")};
}

CompletionLoss dapo_on_policy(double advantage, int64_t completion_tokens, int64_t step_tokens) {
  const double weight = advantage / static_cast<double>(step_tokens);
  return {.loss = -weight * static_cast<double>(completion_tokens), .weight = weight};
}

Advantages group_advantages(std::span<const double> rewards, int64_t group, const std::string& scale) {
  constexpr double kEpsilon = 1e-4;  // TRL's, as is the next
  constexpr double kFlat = 1e-8;
  const Moments all = moments_of(rewards);
  Advantages advantages;
  double flat = 0;
  for (int64_t first = 0; first < std::ssize(rewards); first += group) {
    const Moments own = moments_of(rewards.subspan(first, group));
    const double deviation = scale == "batch" ? all.deviation : own.deviation;
    for (const double reward : rewards.subspan(first, group)) {
      const double advantage = (reward - own.mean) / (scale == "none" ? 1 : deviation + kEpsilon);
      advantages.values.push_back(std::isnan(advantage) ? 0 : advantage);
      flat += deviation <= kFlat ? 1 : 0;
    }
  }
  advantages.flat_share = flat / static_cast<double>(rewards.size());
  return advantages;
}

}  // namespace onefit
