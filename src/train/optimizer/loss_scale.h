// Dynamic loss scaling, which keeps fp16's gradients between underflow and overflow.
#pragma once

#include <cstdint>

namespace onefit {

/// The power of two that multiplies the loss's weights, and so every gradient until the optimiser divides it out.
///
/// A weight is the largest gradient that its target gives a logit. It is 1 / 16,384 in a large step of SFT and about
/// one in RLOO, so no fixed first scale suits all runs: it is chosen from the first weights instead.
class LossScale {
 public:
  /// What a checkpoint keeps.
  struct State {
    double scale = 0;               ///< Zero until there has been a weight to choose it from.
    int64_t clean_steps = 0;        ///< Since the scale last changed.
    int64_t overflows = 0;          ///< In a row.
    int64_t forward_overflows = 0;  ///< In a row, and not among `overflows`.
  };

  /// The largest scaled weight at the start. It leaves a factor of 8,000 for gradients to grow by in the layers.
  static constexpr double kFirstWeight = 8;
  /// Below this one most gradients underflow, so that a run would learn nothing.
  static constexpr double kLeastWeight = 0x1p-8;
  static constexpr int64_t kGrowthInterval = 500;
  /// So many steps in a row do not overflow in the forward pass for an odd row, but for the model.
  static constexpr int64_t kMostForwardOverflows = 10;

  LossScale() = default;
  explicit LossScale(State state) : state_(state) {}

  const State& state() const { return state_; }
  double value() const { return state_.scale > 0 ? state_.scale : 1; }

  /// The scale for some of a step's weights, of which none is larger in size than `weight`.
  double scale_for(double weight);

  /// Tells that this step's log-probabilities were not finite, which no scale mends.
  void note_forward_overflow() { forward_overflowed_ = true; }
  bool forward_overflowed() const { return forward_overflowed_; }

  /// Ends a step whose gradient was finite.
  void after_update();

  /// Ends one whose gradient was not. Each further overflow in a row lowers the scale twice as much, so that few steps
  /// are lost. One in the forward pass leaves the scale alone. Returns whether the run can still learn.
  bool after_overflow();

 private:
  State state_;
  // Of this step.
  double largest_weight_ = 0;
  bool forward_overflowed_ = false;
};

}  // namespace onefit
