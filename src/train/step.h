// A batch through the model, shared among the replicas, in as many micro-batches as the plan calls for. The split
// changes no result.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "model/heads/language.h"
#include "model/vision/format.h"
#include "train/data/rows.h"
#include "train/optimizer/loss_scale.h"
#include "train/optimizer/optimizer.h"

namespace onefit {

/// The planner's choices for training.
struct StepSettings {
  int64_t length = 0;     ///< Of the longest row.
  int64_t tokens = 0;     ///< In a micro-batch; at least `length`.
  int64_t sequences = 0;  ///< In a micro-batch. A shared prompt counts as one.
  int64_t head_rows = 0;  ///< Whose logits are held at once.
  RecomputePolicy recompute{};
  bool gather_targets = false;  ///< Whether enough rows have no target to be worth leaving out before the head.
  bool share_prompts = false;
  bool dropout = true;   ///< Whether an adapter's is applied.
  ImageLimits images{};  ///< Of a micro-batch.

  SequenceLimits limits() const { return {sequences, tokens, length}; }
};

/// One copy of the model, on a device or in shards on several.
struct Replica {
  Device& device;
  Model& model;
  Optimizer& optimizer;
  const Model* reference = nullptr;    ///< The policy as it was before any training, if the workload asked for it.
  std::byte* offload = nullptr;        ///< Host memory for the settings' offloaded layers.
  const Model* teacher = nullptr;      ///< If there is one, the policy is scored against it. See `Scoring::teacher`.
  const ImageTable* images = nullptr;  ///< Those that rows name, if the model has a vision tower.
};

class RoutingMeter;

/// The devices, for as long as it is training's turn.
struct Learner {
  std::vector<Replica> replicas;
  StepSettings settings;
  std::function<void()> poll{};     ///< Called before each micro-batch that is only scored. It may throw.
  LossScale* loss_scale = nullptr;  ///< In fp16.
  RoutingMeter* routing = nullptr;
  double step_share = 1;  ///< Of the optimiser step's sequences, those that `add_gradients` is given.

  /// Has the pixels of its images prepared, ahead of their use.
  void prefetch(const Row& row) const;

  /// Those of all replicas.
  MasterWeights masters() const;

  /// On all at once.
  void on_each(const std::function<void(const Replica&)>& body) const;

  /// See `Optimizer::update`.
  double update(const TrainOptions& options, double learning_rate, int64_t step) const;

  /// Moves each weight of the reference that share of the way to the policy's. The model has no adapter.
  void sync_reference(double share) const;
};

enum class Scorer : uint8_t { policy, reference };

/// A row with at least one target, and the weight of each of its targets.
struct TrainingSequence {
  const Row* row = nullptr;
  double weight = 0;
  std::optional<int64_t> group{};  ///< Neighbours with the same one share the prompt that they have in common.
  double noise = 0;                ///< NEFTune's alpha. Not for a group, whose prompt has one embedding for all.
  std::span<const float>
      entropy_weights{};  ///< None, or one for each target: of its entropy, as `weight` is of its logprob.
};

/// For each sequence, a score for each of its targets. A scalar head gives its value as the `logprob`.
using SequenceScores = std::vector<std::vector<TokenScore>>;

/// For an objective whose weights depend on the log-probabilities: gives a weight for each target of a sequence. The
/// scores of its micro-batch are there, and so those of its whole group if the workload asked for that.
using LossHook = std::function<std::vector<double>(int64_t sequence, const SequenceScores&)>;

/// Scores the sequences and adds the gradient of -sum(weight * logprob). A
/// `loss_hook` costs one more pass through the head, and none through the layers. Beside one, a sequence's own weight
/// may give the size of those to come, for the first loss scale.
SequenceScores add_gradients(const Learner& learner, const std::vector<TrainingSequence>& sequences,
                             Distribution distribution, uint64_t dropout_key, const LossHook& loss_hook = {});

/// Only scores them, under the learner's model or its reference, with no dropout.
SequenceScores score_sequences(const Learner& learner, Scorer scorer, const std::vector<TrainingSequence>& sequences,
                               Distribution distribution);

/// For each row, the likeliest token after each of its own.
std::vector<Tokens> predict_tokens(const Learner& learner, const Rows& rows, int64_t vocabulary);

/// Sums over targets.
struct ScoreTotals {
  double targets = 0;
  double logprob = 0;
  double entropy = 0;
  double correct = 0;  ///< Targets that were the likeliest token.

  ScoreTotals& add(const ScoreTotals& other);
  ScoreTotals& add(const std::vector<TokenScore>& scores);
};

/// Runs one made-up micro-batch of at least two `tokens`, with that share of them targets: forward and backward if
/// `learning`, else forward under each model.
void run_dummy_micro_batch(const Replica& replica, const StepSettings& settings, int64_t tokens, double target_share,
                           bool learning);

}  // namespace onefit
