#include "train/methods/entropy.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "io/staged_path.h"
#include "train/options.h"

namespace onefit {
namespace {

constexpr const char* kControlFile = "entropy_control.json";
/// Completions that start alike have equal entropies there, but for fp32's rounding, which must not part them.
constexpr double kTieTolerance = 4e-6;

/// Between the two nearest values, as torch.quantile has it.
double entropy_quantile(std::span<const std::vector<TokenScore>> scores, double share) {
  std::vector<double> values;
  for (const std::vector<TokenScore>& sequence : scores) {
    for (const TokenScore& score : sequence) values.push_back(std::isnan(score.entropy) ? 0 : score.entropy);
  }
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const double below = std::floor(place);
  return std::lerp(values[static_cast<size_t>(below)], values[static_cast<size_t>(std::ceil(place))], place - below);
}

}  // namespace

void EntropyTotals::add(const RolloutSample& sample, const std::vector<TokenScore>& scores) {
  for (size_t at = 0; at < sample.entropy_weights.size(); ++at) {
    if (sample.kept[at] == 0) continue;
    bonus += sample.entropy_weights[at] * scores[at].entropy;
    entropy += scores[at].entropy;
    targets += 1;
  }
}

EntropyControl::EntropyControl(const EntropyOptions& options) : options_(options) {
  require(options.top_entropy_quantile >= 0 && options.top_entropy_quantile <= 1,
          "top_entropy_quantile must be from 0 to 1, not ", options.top_entropy_quantile, ".");
  require(std::isfinite(options.entropy_coef), "entropy_coef must be finite.");
  check_amount("entropy_coef_delta", options.entropy_coef_delta);
  check_amount("entropy_target", options.entropy_target);
  require(options.entropy_coef_min <= options.entropy_coef_max, "entropy_coef_min must be at most entropy_coef_max.");
  begin({});
}

void EntropyControl::weigh(std::span<RolloutSample* const> batch, std::span<const std::vector<TokenScore>> scores,
                           int64_t step_batches) const {
  if (batch.empty()) return;
  const double threshold =
      selects() ? entropy_quantile(scores, 1 - options_.top_entropy_quantile) * (1 - kTieTolerance) : 0;
  int64_t kept = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    std::vector<uint8_t>& mask = batch[i]->kept;
    mask.assign(count_targets(batch[i]->row), 1);
    for (size_t at = 0; selects() && at < mask.size(); ++at) mask[at] = scores[i][at].entropy >= threshold ? 1 : 0;
    kept += std::ranges::count(mask, 1);
  }
  if (!has_bonus()) return;
  const auto weight = static_cast<float>(applies_ ? coefficient_ / static_cast<double>(kept * step_batches) : 0);
  for (RolloutSample* sample : batch) {
    sample->entropy_weights.clear();
    for (const uint8_t is_kept : sample->kept) sample->entropy_weights.push_back(is_kept != 0 ? weight : 0);
  }
}

double EntropyControl::add_bonus(double policy_loss, const EntropyTotals& totals, Averages& metrics) const {
  if (has_bonus()) metrics.add("policy_loss", policy_loss);
  return policy_loss - totals.bonus;
}

void EntropyControl::end_step(const EntropyTotals& totals, Averages& metrics) {
  if (options_.use_adaptive_entropy) {
    applies_ = totals.entropy / std::max(1.0, totals.targets) <= options_.entropy_target;
    coefficient_ = applies_ ? std::min(coefficient_ + options_.entropy_coef_delta, options_.entropy_coef_max)
                            : std::max(coefficient_ - options_.entropy_coef_delta, options_.entropy_coef_min);
  }
  if (has_bonus()) metrics.add("entropy_coef", coefficient_);
}

void EntropyControl::begin(const fs::path& checkpoint) {
  coefficient_ = options_.entropy_coef;
  applies_ = !options_.use_adaptive_entropy;
  if (applies_ || checkpoint.empty() || !exists(checkpoint / kControlFile)) return;
  const JsonFile file(checkpoint / kControlFile);
  coefficient_ = file.get<double>("entropy_coef");
  applies_ = file.get<bool>("applies");
}

void EntropyControl::save(const fs::path& checkpoint) const {
  if (options_.use_adaptive_entropy)
    write_json(checkpoint / kControlFile, {{"entropy_coef", coefficient_}, {"applies", applies_}});
}

}  // namespace onefit
