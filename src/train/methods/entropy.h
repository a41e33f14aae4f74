// GRPO's uses of entropy: the choice of the tokens that enter the loss, and a bonus with its adaptive coefficient.
#pragma once

#include <filesystem>
#include <span>

#include "train/methods/experience.h"
#include "train/progress.h"
#include "train/step.h"

namespace onefit {

/// Sums over the targets that were kept.
struct EntropyTotals {
  double bonus = 0;  ///< What is taken from the loss.
  double entropy = 0;
  double targets = 0;

  void add(const RolloutSample& sample, const std::vector<TokenScore>& scores);
};

class EntropyControl {
 public:
  /// Refuses by name an option that is out of range.
  explicit EntropyControl(const EntropyOptions& options = {});

  /// Whether `weigh` needs scores.
  bool selects() const { return options_.top_entropy_quantile < 1; }
  bool has_bonus() const { return options_.entropy_coef != 0 || options_.use_adaptive_entropy; }
  bool is_on() const { return selects() || has_bonus(); }

  /// Sets `kept` and `entropy_weights` in the samples of a batch, which is one of so many in its step.
  void weigh(std::span<RolloutSample* const> batch, std::span<const std::vector<TokenScore>> scores,
             int64_t step_batches) const;

  /// Returns the loss with the bonus.
  double add_bonus(double policy_loss, const EntropyTotals& totals, Averages& metrics) const;

  /// Adapts the coefficient.
  void end_step(const EntropyTotals& totals, Averages& metrics);

  /// As in `Method`.
  void begin(const std::filesystem::path& checkpoint);
  void save(const std::filesystem::path& checkpoint) const;

 private:
  EntropyOptions options_;
  double coefficient_ = 0;
  bool applies_ = false;
};

}  // namespace onefit
