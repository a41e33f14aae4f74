#pragma once

#include <array>
#include <vector>

#include "checkpoint/masters.h"
#include "model/state_dict.h"
#include "onefit/training.h"

namespace onefit {

constexpr const char* kLowBits = ".low_bits";
constexpr const char* kFp16LowBits = ".fp16.low_bits";  ///< They mean something else, and must not be taken for bf16's.

/// AdamW with clipping by the global norm, over all that the model trains.
///
/// Each run of weights belongs to one replica. That one alone has its state: it gets the others' gradients, and gives
/// them the new weights. All replicas must make the same calls, up to `update`, at the same time.
class Optimizer {
 public:
  /// Takes its state from the arena, and runs no op.
  Optimizer(Device& device, Model& model, int replica);

  /// Starts to send the gradients from this layer on to their owners, but for those that are on their way.
  void send_gradients(int layer);

  /// Sends the rest, and waits. More gradients may be added afterwards.
  void finish_sending();

  /// Applies and clears the gradients, as the run's `step`th update, counted from one. Returns their norm, without
  /// the loss scale and before clipping; if that is not finite, no weight or moment has changed.
  double update(const TrainOptions& options, double learning_rate, int64_t step, double loss_scale = 1);

  /// Forgets the gradients and the moments. The low bits stay, since they are a part of the weights.
  void restart();

  /// Zeroes the low bits too.
  void reset();

  /// The trained 16-bit weights, with the low bits of those that this replica owns.
  MasterWeights masters() const;

  /// This replica's, under each weight's own name: `.exp_avg`, `.exp_avg_sq` and, for a 16-bit one, its low bits.
  /// Moments of 8 bits are saved for a whole run of weights, under the name of its first, as `_codes` and `_scales`.
  std::vector<NamedTensor> state_tensors(bool with_low_bits = true) const;

 private:
  struct Group {
    Trainable trained;
    Tensor mean, variance;
    Tensor low;                               // see SplitFloat
    Tensor mean_scales{}, variance_scales{};  // if the moments have 8 bits; they then have a row for each scale
    int owner = 0;

    std::array<Tensor*, 5> state() { return {&mean, &variance, &low, &mean_scales, &variance_scales}; }
  };

  struct Bucket {
    int layer;
    Tensor grad;
    const Group* group;
  };

  int64_t choose_owners();
  void place_state(int64_t bytes);
  void sum_squares();

  Device& device_;
  Model& model_;
  int replica_;
  std::vector<Group> groups_;
  std::vector<Group*> own_;
  std::vector<Bucket> buckets_;  // in the order in which they become whole
  size_t sent_ = 0;
  Tensor sum_squares_, codebooks_, scratch_;
  HostMemory offloaded_;
};

}  // namespace onefit
