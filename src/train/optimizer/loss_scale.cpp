#include "train/optimizer/loss_scale.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace onefit {
namespace {

/// A run with no signal never overflows, and its scale would grow for ever.
constexpr double kLargestScale = 0x1p32;

}  // namespace

double LossScale::scale_for(double weight) {
  largest_weight_ = std::max(largest_weight_, weight);
  if (state_.scale == 0 && std::isnormal(weight))
    state_.scale = std::min(std::exp2(std::floor(std::log2(kFirstWeight / weight))), kLargestScale);
  return value();
}

void LossScale::after_update() {
  largest_weight_ = 0;
  forward_overflowed_ = false;
  state_.overflows = state_.forward_overflows = 0;
  if (++state_.clean_steps < kGrowthInterval) return;
  state_ = {std::min(2 * state_.scale, kLargestScale)};
}

bool LossScale::after_overflow() {
  const double weight = std::exchange(largest_weight_, 0);
  if (std::exchange(forward_overflowed_, false)) {
    if (state_.forward_overflows + 1 >= kMostForwardOverflows) return false;
    ++state_.forward_overflows;
    return true;
  }
  const int64_t overflows = state_.overflows + 1;
  const double lower = state_.scale / std::exp2(static_cast<double>(overflows));
  if (lower * weight < kLeastWeight) return false;
  state_ = {.scale = lower, .overflows = overflows};
  return true;
}

}  // namespace onefit
