// Scoring, editing and sampling logits.
#pragma once

#include <algorithm>

#include "ops/formulas.h"
#include "ops/op_info.h"

namespace onefit {

/// logits = cap * tanh(logits / cap).
struct SoftCap {
  Tensor logits;  ///< [rows, cols]
  float cap = 1;
};

/// A `TokenScore` a row, for its target under softmax(logits / temperature) over the first `vocabulary` columns.
/// With `weights`, the logits become the gradient of -sum(weight * logprob), which is zero in the other columns.
struct ScoreLogits {
  Tensor scores;   ///< i32 [rows, words of a `TokenScore`]
  Tensor logits;   ///< [rows, cols]
  Tensor targets;  ///< i32 [rows, 1]
  Tensor weights;  ///< fp32 [rows, 1], optional
  int64_t vocabulary = 0;
  float temperature = 1;
  float cap = 0;             ///< Of a `SoftCap` that made these logits: the gradient is then that of its input.
  Tensor entropy_weights{};  ///< fp32 [rows, 1], optional beside `weights`: the loss also has -sum(these * entropy).
  /// This share of each target is spread evenly over the vocabulary, in the `logprob` and in its gradient.
  float label_smoothing = 0;
};

/// The generalised Jensen-Shannon divergence of each row from a teacher's, over the first `vocabulary` columns. A
/// `TokenScore` has minus that as its `logprob`, the student's entropy, and no rank. With `weights`, the logits become
/// the gradient of sum(weight * divergence), which is zero in the other columns.
struct ScoreDivergence {
  Tensor scores;          ///< i32 [rows, words of a `TokenScore`]
  Tensor logits;          ///< [rows, cols]
  Tensor teacher_logits;  ///< [rows, other cols]
  Tensor weights;         ///< fp32 [rows, 1], optional
  int64_t vocabulary = 0;
  float temperature = 1;
  float cap = 0;  ///< As in `ScoreLogits`.
  float beta = 1;
};

/// One token's part of a divergence. The gradient of its logit is its slope, less its probability times that of all.
struct DivergenceTerm {
  float loss;
  float slope;

  /// From the log-probabilities. `beta` 0 is KL(teacher | student), 1 the reverse, and any other the teacher's share of
  /// the mixture that both are compared with.
  ONEFIT_SHARED static DivergenceTerm of(float student, float teacher, float beta) {
    const float p = expf(student);
    const float q = expf(teacher);
    if (beta == 0) return {q * (teacher - student), -q};
    if (beta == 1) return {p * (student - teacher), p * (student - teacher)};
    const float smaller = expf(-fabsf(student - teacher));
    const float share = student > teacher ? 1 - beta : beta;  // of the larger
    const float mixture = fmaxf(student, teacher) + logf(share + (1 - share) * smaller);
    const float slope = (1 - beta) * p * (student - mixture);
    return {beta * q * (teacher - mixture) + slope, slope};
  }
};

/// For a shard that has the logits from token `first` on: a `ShardScore` a row, in `op.scores`. Nothing else is
/// written.
struct SummarizeShard {
  ScoreLogits op;
  int64_t first = 0;

  /// The shard's columns that are part of the softmax.
  int64_t count() const { return std::clamp<int64_t>(op.vocabulary - first, 0, op.logits.cols); }
};

/// Finishes the `ScoreLogits` of a shard, given the summaries of all shards in turn. A rank is only right in being one
/// or not.
struct ScoreShard {
  SummarizeShard shard;
  Tensor summaries;  ///< i32 [shards x rows, words of a `ShardScore`]
};

/// The likeliest tokens of each row in order, as many `TopToken`s as fill a row of `out`.
struct TopLogits {
  Tensor out;     ///< i32 [rows, count x words of a `TopToken`]
  Tensor logits;  ///< [rows, vocabulary]

  int64_t count() const { return out.cols / kWords<TopToken>; }
};

/// Applies `LogitEdit`s, no two to the same logit.
struct EditLogits {
  Tensor logits;  ///< [rows, vocabulary]
  Tensor edits;   ///< i32 [edits, words of a `LogitEdit`]
};

/// Makes -inf of the logits that a mask does not allow. A row of the i32 `masks` has the index of a row of the logits,
/// and then a bit for each of its columns.
struct MaskLogits {
  Tensor logits;  ///< [rows, vocabulary]
  Tensor masks;   ///< i32 [masks, `words(vocabulary)`]

  static constexpr int64_t words(int64_t cols) { return 1 + ceil_div(cols, 32); }
  ONEFIT_SHARED static bool allows(const uint32_t* mask, int64_t token) {
    return (mask[1 + token / 32] >> token % 32 & 1) != 0;
  }
};

/// Samples a token a row as its `Sampler` says. `truncate` is whether any of them uses top-k, top-p or min-p.
/// A row with NaN or +inf gets `kNoToken`, which `ScoreLogits` takes for token zero.
struct Sample {
  Tensor tokens;    ///< i32 [rows, 1]
  Tensor logits;    ///< [rows, vocabulary]
  Tensor samplers;  ///< i32 [rows, words of a `Sampler`]
  bool truncate = false;
};

OpInfo op_info(const SoftCap& op, const Target& target);
OpInfo op_info(const ScoreLogits& op, const Target& target);
OpInfo op_info(const ScoreDivergence& op, const Target& target);
OpInfo op_info(const SummarizeShard& op, const Target& target);
OpInfo op_info(const ScoreShard& op, const Target& target);
OpInfo op_info(const TopLogits& op, const Target& target);
OpInfo op_info(const EditLogits& op, const Target& target);
OpInfo op_info(const MaskLogits& op, const Target& target);
OpInfo op_info(const Sample& op, const Target& target);

/// The most blocks that share a row when a GPU samples.
constexpr int64_t kSampleSplits = 32;

}  // namespace onefit
