#include "train/losses/objectives.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace onefit {
namespace {

/// log(1 + e^x)
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// One token's loss, and its slopes.
struct TokenLoss {
  double loss = 0;
  double d_logprob = 0;    // with the ratio held
  double d_log_ratio = 0;  // which at the sequence level all tokens share
  bool clipped_low = false;
  bool clipped_high = false;
};

TokenLoss clipped_surrogate(const GroupOptions& options, double advantage, double ratio,
                            std::optional<double> cap = {}) {
  const double low = 1 - options.epsilon;
  const double high = 1 + options.epsilon_high.value_or(options.epsilon);
  const double capped = std::min(ratio, cap.value_or(std::numeric_limits<double>::infinity()));
  const double clipped = std::clamp(ratio, low, high);
  const double taken = capped * advantage <= clipped * advantage ? capped : clipped;
  return {.loss = -taken * advantage,
          .d_log_ratio = taken == ratio ? -ratio * advantage : 0,
          .clipped_low = capped < low && advantage<0, .clipped_high = capped> high && advantage > 0};
}

/// CISPO clips the weight of a token, and not its gradient away.
TokenLoss cispo(const GrpoOptions& options, double advantage, double ratio, double logprob) {
  const double most = options.epsilon_high.value_or(options.epsilon);
  const double weight = std::min(ratio, most) * advantage;
  return {.loss = -weight * logprob, .d_logprob = -weight, .clipped_high = ratio > most && advantage > 0};
}

/// SAPO has a smooth gate in place of the clip.
TokenLoss sapo(const GrpoOptions& options, double advantage, double ratio) {
  const double temperature = advantage > 0 ? options.sapo_temperature_pos : options.sapo_temperature_neg;
  const double gate = sigmoid(temperature * (ratio - 1));
  return {.loss = -4 * gate / temperature * advantage, .d_log_ratio = -4 * gate * (1 - gate) * ratio * advantage};
}

/// VESPO reshapes a whole completion's ratio w into w^k e^(lambda (1 - w)), which has no gradient. The bounds are
/// TRL's.
double vespo_weight(const GrpoOptions& options, double advantage, const PolicyLogProbs& logprobs) {
  constexpr double kMostLogRatio = 20;
  double log_ratio = 0;
  for (size_t at = 0; at < logprobs.now.size(); ++at)
    log_ratio += std::clamp<double>(logprobs.now[at] - logprobs.old[at], -kMostLogRatio, kMostLogRatio);
  log_ratio = std::clamp(log_ratio, std::log(1e-8), kMostLogRatio);
  const double k = advantage >= 0 ? options.vespo_k_pos : options.vespo_k_neg;
  const double lambda = std::max(advantage >= 0 ? options.vespo_lambda_pos : options.vespo_lambda_neg, 1e-4);
  return std::exp(k * log_ratio - lambda * std::expm1(log_ratio));
}

/// Schulman's k3 estimate of the KL to the reference. Times the ratio, its gradient is unbiased too.
TokenLoss kl_estimate(const GrpoOptions& options, double ratio, double logprob, double reference) {
  const double gap = reference - logprob;
  const double factor = options.use_bias_correction_kl ? ratio : 1;
  const double kl = factor * (std::expm1(gap) - gap);
  return {.loss = kl, .d_logprob = -factor * std::expm1(gap), .d_log_ratio = options.use_bias_correction_kl ? kl : 0};
}

}  // namespace

Moments moments_of(std::span<const double> values) {
  // Welford's update, which gives equal values exactly their own mean and no deviation.
  double count = 0;
  double mean = 0;
  double squares = 0;
  for (const double value : values) {
    if (std::isnan(value)) continue;
    const double step = value - mean;
    count += 1;
    mean += step / count;
    squares += step * (value - mean);
  }
  return {count > 0 ? mean : std::nan(""), count > 1 ? std::sqrt(squares / (count - 1)) : std::nan("")};
}

Advantages group_advantages(std::span<const double> rewards, int64_t group, const std::string& scale) {
  constexpr double kEpsilon = 1e-4;  // TRL's, as is the next
  constexpr double kFlat = 1e-8;
  constexpr double kRounding = 8 * std::numeric_limits<double>::epsilon();
  const Moments all = moments_of(rewards);
  Advantages advantages;
  double flat = 0;
  for (int64_t first = 0; first < std::ssize(rewards); first += group) {
    const Moments own = moments_of(rewards.subspan(first, group));
    const double deviation = scale == "batch" ? all.deviation : own.deviation;
    // Sums such as 0.1 + 0.2 and 0.3 differ by rounding alone, and Adam would scale that up to a whole step.
    const bool is_tied = own.deviation <= kRounding * std::max(1.0, std::abs(own.mean));
    for (const double reward : rewards.subspan(first, group)) {
      const double advantage = (reward - own.mean) / (scale == "none" ? 1 : deviation + kEpsilon);
      advantages.values.push_back(is_tied || std::isnan(advantage) ? 0 : advantage);
      flat += deviation <= kFlat ? 1 : 0;
    }
  }
  advantages.flat_share = flat / static_cast<double>(rewards.size());
  return advantages;
}

PolicyLoss policy_loss(const GrpoOptions& options, double advantage, const PolicyLogProbs& logprobs) {
  const auto& [now, old, reference, kept, sampled] = logprobs;
  const bool by_sequence = options.importance_sampling_level == "sequence";
  const bool is_cispo = options.loss_type == "cispo";
  const auto tokens = static_cast<double>(now.size());
  double mean_log_ratio = 0;
  for (size_t at = 0; at < now.size(); ++at) mean_log_ratio += (now[at] - old[at]) / tokens;
  const bool is_sapo = options.loss_type == "sapo";
  const bool is_vespo = options.loss_type == "vespo";
  const std::optional<double> threshold = options.off_policy_mask_threshold;
  double drift = -mean_log_ratio;
  for (size_t at = 0; at < sampled.size(); ++at) drift += (sampled[at] - old[at]) / tokens;
  const bool is_off_policy = threshold && advantage < 0 && drift > *threshold;

  PolicyLoss sum;
  if (is_vespo) sum.vespo_weight = vespo_weight(options, advantage, logprobs);
  const auto gain_of = [&](double ratio, double logprob) {
    if (is_cispo) return cispo(options, advantage, ratio, logprob);
    if (is_sapo) return sapo(options, advantage, ratio);
    if (is_vespo) return TokenLoss{-sum.vespo_weight * advantage * logprob, -sum.vespo_weight * advantage};
    return clipped_surrogate(options, advantage, ratio, options.delta);
  };
  double shared_slope = 0;
  for (size_t at = 0; at < now.size(); ++at) {
    const double ratio = std::exp(by_sequence ? mean_log_ratio : now[at] - old[at]);
    TokenLoss gain = gain_of(ratio, now[at]);
    // The clip stays around the latest policy (decoupled PPO), so that staleness alone takes no token's gradient away.
    const double importance = sampled.empty() ? 1 : std::min<double>(std::exp(old[at] - sampled[at]), kMostImportance);
    const bool is_masked = is_off_policy || (!kept.empty() && kept[at] == 0);
    for (double* term : {&gain.loss, &gain.d_logprob, &gain.d_log_ratio}) *term = is_masked ? 0 : importance * *term;
    const TokenLoss kl = reference.empty() ? TokenLoss() : kl_estimate(options, ratio, now[at], reference[at]);
    const double d_log_ratio = gain.d_log_ratio + options.beta * kl.d_log_ratio;
    sum.loss += gain.loss + options.beta * kl.loss;
    sum.kl += kl.loss;
    sum.clipped_low += gain.clipped_low ? 1 : 0;
    sum.clipped_high += gain.clipped_high ? 1 : 0;
    sum.weights.push_back(-(gain.d_logprob + options.beta * kl.d_logprob + (by_sequence ? 0 : d_log_ratio)));
    if (by_sequence) shared_slope += d_log_ratio / tokens;
  }
  for (double& weight : sum.weights) weight -= shared_slope;
  return sum;
}

double policy_normaliser(const GrpoOptions& options, const PolicyCounts& counts) {
  const std::string& type = options.loss_type;
  if (type == "luspo") return counts.batch_completions;
  if (type == "grpo" || type == "sapo") return counts.batch_completions * counts.completion_tokens;
  if (type == "dr_grpo") return counts.batch_completions * static_cast<double>(options.max_completion_length);
  return type == "bnpo" ? counts.batch_tokens : counts.mean_batch_tokens;
}

Advantages leave_one_out_advantages(std::span<const double> rewards, int64_t group, bool normalize) {
  Advantages advantages = group_advantages(rewards, group, "none");
  if (group == 1) advantages.flat_share = 1;
  std::vector<double>& values = advantages.values;
  for (int64_t first = 0; first < std::ssize(rewards); first += group) {
    const auto count = static_cast<double>(
        std::ranges::count_if(rewards.subspan(first, group), [](double reward) { return !std::isnan(reward); }));
    // r - (sum - r) / (n - 1) = (r - mean) * n / (n - 1)
    for (int64_t i = first; i < first + group; ++i)
      values[i] = std::isnan(rewards[i]) || count < 2 ? std::nan("") : values[i] * count / (count - 1);
  }
  if (normalize) values = group_advantages(values, std::ssize(values), "group").values;
  std::ranges::replace_if(
      values, [](double value) { return std::isnan(value); }, 0.0);
  return advantages;
}

PolicyLoss sequence_loss(const GroupOptions& options, double advantage, const PolicyLogProbs& logprobs) {
  double log_ratio = 0;
  for (size_t at = 0; at < logprobs.now.size(); ++at) log_ratio += logprobs.now[at] - logprobs.old[at];
  const TokenLoss gain = clipped_surrogate(options, advantage, std::exp(log_ratio));
  return {.loss = gain.loss,
          .clipped_low = gain.clipped_low ? 1.0 : 0.0,
          .clipped_high = gain.clipped_high ? 1.0 : 0.0,
          .weights = std::vector(logprobs.now.size(), -gain.d_log_ratio)};
}

MarginLoss dpo_sigmoid(double margin, double beta) {
  return {softplus(-beta * margin), -beta * sigmoid(-beta * margin)};
}

MarginLoss dpo_hinge(double margin, double beta) {
  return beta * margin < 1 ? MarginLoss{1 - beta * margin, -beta} : MarginLoss{0, 0};
}

MarginLoss dpo_ipo(double margin, double beta) {
  const double miss = margin - 1 / (2 * beta);
  return {miss * miss, 2 * miss};
}

MarginLoss dpo_anchored(double margin, double beta) {
  const double loss = sigmoid(-beta * margin);
  return {loss, -beta * loss * (1 - loss)};
}

MarginLoss dpo_robust(double margin, double beta, double noise) {
  const MarginLoss kept = dpo_sigmoid(margin, beta);
  const MarginLoss flipped = dpo_sigmoid(-margin, beta);
  return {((1 - noise) * kept.loss - noise * flipped.loss) / (1 - 2 * noise),
          ((1 - noise) * kept.slope + noise * flipped.slope) / (1 - 2 * noise)};
}

MarginLoss dpo_smoothed(double margin, double beta, double smoothing) {
  const MarginLoss kept = dpo_sigmoid(margin, beta);
  const MarginLoss flipped = dpo_sigmoid(-margin, beta);
  return {std::lerp(kept.loss, flipped.loss, smoothing), std::lerp(kept.slope, -flipped.slope, smoothing)};
}

MarginLoss dpo_exo(double margin, double beta, double smoothing) {
  const double x = beta * margin;
  const double chosen = -softplus(-x) - std::log1p(-smoothing);
  const double rejected = -softplus(x) - std::log(smoothing);
  return {sigmoid(x) * chosen + sigmoid(-x) * rejected, beta * sigmoid(x) * sigmoid(-x) * (chosen - rejected)};
}

MarginLoss dpo_discopop(double margin, double beta, double tau) {
  const double x = beta * margin;
  const double share = sigmoid(x / tau);
  const double exponential = std::exp(-x - softplus(-x / tau));  // times its share, which keeps it finite
  const double logistic = softplus(-x);
  return {(1 - share) * logistic + exponential,
          beta * ((1 - share) * ((exponential - share * logistic) / tau - sigmoid(-x)) - exponential)};
}

MarginLoss kto_loss(const KtoOptions& options, bool desirable, double log_ratio, double kl) {
  const double sign = desirable ? 1 : -1;
  const double weight = desirable ? options.desirable_weight : options.undesirable_weight;
  const auto [loss, slope] = dpo_anchored(sign * (log_ratio - kl), options.beta);
  return {weight * loss, weight * sign * slope};
}

OddsRatioLoss odds_ratio_loss(double chosen, double rejected) {
  // A log-probability that has rounded to zero would have infinite odds.
  const auto complement = [](double logprob) { return std::max(-std::expm1(logprob), 1e-12); };
  const double log_odds = chosen - std::log(complement(chosen)) - (rejected - std::log(complement(rejected)));
  const auto [loss, slope] = dpo_sigmoid(log_odds, 1);
  return {log_odds, loss, slope / complement(chosen), -slope / complement(rejected)};
}

}  // namespace onefit
