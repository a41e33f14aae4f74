#pragma once

#include <array>
#include <vector>

#include "model/model.h"
#include "onefit/training.h"

namespace onefit {

/// AdamW with clipping by the global norm, over all that the model trains.
class Optimizer {
 public:
  /// Takes its state from the arena, and runs no op.
  Optimizer(Device& device, Model& model);

  /// Applies and clears the gradients, as the run's `step`th update, counted from one. Returns their norm before
  /// clipping; if that is not finite, no weight has changed.
  double update(const TrainOptions& options, double learning_rate, int64_t step);

  /// Forgets all earlier updates.
  void reset();

  /// Under each weight's own name: `.exp_avg`, `.exp_avg_sq` and, for a bf16 weight, `.low_bits`. Moments of
  /// 8 bits are saved for a whole run of weights, under the name of its first, as `_codes` and `_scales`.
  std::vector<NamedTensor> state_tensors() const;

 private:
  struct Group {
    Trainable trained;
    Tensor mean, variance;
    Tensor low;                               // see SplitFloat
    Tensor mean_scales{}, variance_scales{};  // if the moments have 8 bits; they then have a row for each scale

    std::array<Tensor*, 5> state() { return {&mean, &variance, &low, &mean_scales, &variance_scales}; }
  };

  void place_state();

  Device& device_;
  Model& model_;
  std::vector<Group> groups_;
  Tensor sum_squares_, books_;
  HostMemory parked_;
};

}  // namespace onefit
