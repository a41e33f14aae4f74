// A batch through the model, in as many micro-batches as the plan calls for. The split changes no result.
#pragma once

#include <optional>
#include <vector>

#include "model/tape.h"
#include "train/optimizer.h"
#include "train/rows.h"

namespace onefit {

/// The planner's choices for training.
struct StepSettings {
  int64_t length = 0;     ///< Of the longest row.
  int64_t tokens = 0;     ///< In a micro-batch; at least `length`.
  int64_t sequences = 0;  ///< In a micro-batch.
  int64_t head_rows = 0;  ///< Whose logits are held at once.
  int64_t recomputed_layers = 0;
  bool gather_targets = false;  ///< Whether enough rows have no target to be worth leaving out before the head.
};

/// The device, for as long as it is training's turn.
struct Learner {
  Device& device;
  Model& model;
  Optimizer& optimizer;
  StepSettings settings;
  const Model* reference = nullptr;  ///< The policy as it was before any training, if the demand asked for it.
};

/// A row with at least one target, and the weight of each of its targets.
struct Passage {
  const Row* row = nullptr;
  double weight = 0;
};

/// For each passage, a score for each of its targets.
using PassageScores = std::vector<std::vector<TokenScore>>;

/// Scores the passages and adds the gradient of -sum(weight * logprob). `key` decides the dropout.
PassageScores add_gradients(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution,
                            uint64_t key);

/// Only scores them, with no dropout.
PassageScores score_passages(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution);

/// Sums over targets.
struct ScoreTotals {
  explicit ScoreTotals(const PassageScores& scores);

  double targets = 0;
  double logprob = 0;
  double entropy = 0;
  double correct = 0;  ///< Targets that were the likeliest token.
};

/// Runs one made-up micro-batch of at least two `tokens`, with that share of them targets; backward too if `learning`.
void rehearse_micro_batch(const Learner& learner, int64_t tokens, double target_share, bool learning);

}  // namespace onefit
