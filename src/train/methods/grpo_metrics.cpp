#include "train/methods/grpo_metrics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace onefit {

void add_length_metrics(const std::vector<Episode>& episodes, Averages& metrics) {
  std::vector<double> all;
  std::vector<double> terminated;
  for (const Episode& episode : episodes) {
    all.push_back(static_cast<double>(count_targets(episode.row)));
    if (!episode.truncated) terminated.push_back(all.back());
  }
  metrics.add("completions/clipped_ratio",
              1 - static_cast<double>(terminated.size()) / static_cast<double>(all.size()));
  if (terminated.empty()) terminated.push_back(0);
  for (const auto& [name, lengths] : {std::pair{"length", all}, {"terminated_length", terminated}}) {
    metrics.add(concat("completions/mean_", name), moments_of(lengths).mean);
    metrics.add(concat("completions/min_", name), std::ranges::min(lengths));
    metrics.add(concat("completions/max_", name), std::ranges::max(lengths));
  }
}

void add_reward_metrics(const OnlineOptions& options, const Rewards& rewards, std::span<const double> sums,
                        Averages& metrics) {
  for (size_t function = 0; function < rewards.size(); ++function) {
    const Moments own = moments_of(rewards[function]);
    metrics.add(concat("rewards/", options.reward_names[function], "/mean"), own.mean);
    metrics.add(concat("rewards/", options.reward_names[function], "/std"), own.deviation);
  }
  const Moments all = moments_of(sums);
  metrics.add("reward", all.mean);
  metrics.add("reward_std", all.deviation);
}

void SamplerGap::add(std::span<const float> sampled, std::span<const float> trained) {
  for (size_t at = 0; at < sampled.size(); ++at) {
    const double difference = std::abs(trained[at] - sampled[at]);
    count_ += 1;
    sum_ += difference;
    largest_ = std::max(largest_, difference);
  }
}

void SamplerGap::report(Averages& metrics) const {
  if (count_ == 0) return;
  metrics.add("sampling/sampling_logp_difference/mean", sum_ / count_);
  metrics.add("sampling/sampling_logp_difference/max", largest_);
}

void PolicyMetrics::add(const std::vector<TokenScore>& scores, const PolicyLoss& loss) {
  totals_.add(scores);
  kl_ += loss.kl;
  vespo_weights_ += loss.vespo_weight;
  low_tokens_ += loss.clipped_low;
  high_tokens_ += loss.clipped_high;
  low_shares_.push_back(loss.clipped_low / static_cast<double>(scores.size()));
  high_shares_.push_back(loss.clipped_high / static_cast<double>(scores.size()));
}

void PolicyMetrics::report(double completions, Averages& metrics) const {
  // With every completion masked these are NaN, which `Averages` leaves out.
  const double tokens = totals_.targets;
  const double none = std::nan("");
  if (tokens == 0) completions = none;
  metrics.add("entropy", totals_.entropy / tokens);
  if (options_.beta != 0) metrics.add("kl", kl_ / tokens);
  if (options_.loss_type == "sapo") return;
  if (options_.loss_type == "vespo") {
    const double masked = completions - static_cast<double>(low_shares_.size());  // each with a weight of one
    return metrics.add("vespo/phi_seq_mean", (vespo_weights_ + masked) / completions);
  }
  // A sequence's ratio is clipped or not as a whole, and counts once.
  const bool by_sequence = options_.importance_sampling_level == "sequence";
  const double low =
      by_sequence ? std::reduce(low_shares_.begin(), low_shares_.end()) / completions : low_tokens_ / tokens;
  const double high =
      by_sequence ? std::reduce(high_shares_.begin(), high_shares_.end()) / completions : high_tokens_ / tokens;
  if (options_.loss_type == "cispo") return metrics.add("cispo_clip_ratio", high);
  metrics.add("clip_ratio/low_mean", low);
  metrics.add("clip_ratio/high_mean", high);
  metrics.add("clip_ratio/region_mean", low + high);
  metrics.add("clip_ratio/low_min", low_shares_.empty() ? none : std::ranges::min(low_shares_));
  metrics.add("clip_ratio/high_max", high_shares_.empty() ? none : std::ranges::max(high_shares_));
}

}  // namespace onefit
