#pragma once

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

  /// Under each weight's own name: `.exp_avg`, `.exp_avg_sq` and, for a bf16 weight, `.low_bits`.
  std::vector<NamedTensor> state_tensors() const;

 private:
  struct Group {
    Trainable trained;
    Tensor mean, variance;
    Tensor low;  // see SplitFloat
  };

  Device& device_;
  Model& model_;
  std::vector<Group> groups_;
  Tensor sum_squares_;
};

}  // namespace onefit
