// What training adds for a mixture of experts: the balancing loss, the load on each expert, and replayed choices.
#pragma once

#include <mutex>

#include "model/model.h"
#include "train/micro_batch.h"
#include "train/progress.h"

namespace onefit {

/// Sums over the passes of all replicas.
class RoutingMeter {
 public:
  /// `coefficient` is the option's. It refuses one that the model has no use for.
  RoutingMeter(const MixtureSpec& mixture, std::optional<double> coefficient);

  double coefficient() const { return coefficient_; }

  /// Starts a step or, if it `counts_scoring`, an evaluation.
  void restart(bool counts_scoring);
  bool counts_scoring() const { return counts_scoring_; }

  /// `losses` are those of some sequences, and `picks` is [expert blocks, experts].
  void add(const std::vector<float>& losses, const std::vector<float>& picks);

  /// What the balancing loss adds to the loss.
  double weighted_loss() const;
  Metrics metrics() const;

  /// Adds to a row for each expert block.
  void add_picks_to(std::vector<std::vector<double>>& load) const;

 private:
  double mean_loss() const { return sequences_ > 0 ? loss_ / static_cast<double>(sequences_) : 0; }

  int64_t experts_;
  double coefficient_;
  std::mutex mutex_;
  bool counts_scoring_ = false;
  double loss_ = 0;
  int64_t sequences_ = 0;
  std::vector<double> picks_;
};

/// The routers' tensors for one micro-batch. It does nothing for a model with no experts.
class RoutedBatch {
 public:
  /// Takes the same memory whatever follows. The rows' own choices are kept, so that a recomputation makes the same.
  RoutedBatch(const Model& model, const StepSettings& settings);

  /// Unless it `counts`, it leaves out the balancing loss and the load.
  void stage(StagingBuffer& staging, const MicroBatch& micro, bool counts, Batch& batch);

  /// Before the forward pass. Rows whose sequences bring the sampler's choices take those if it `replays`.
  void begin(const MicroBatch& micro, bool replays);

  /// Between the forward and the backward pass, to which each sequence's loss then adds with that weight.
  void balance(const MicroBatch& micro, float weight, Batch& batch);

  /// Waits for the results of `balance`.
  void report(const MicroBatch& micro, RoutingMeter* meter);

 private:
  Device& device_;
  const MixtureSpec& mixture_;
  int64_t capacity_;
  Tensor choices_;
  Tensor stats_;                               // of each expert block, and then their sum
  Tensor picks_;                               // [expert blocks, experts]
  Tensor d_probabilities_, weights_, losses_;  // a row for each segment
  Download<float> coming_losses_, coming_picks_;
};

}  // namespace onefit
