#include "ops/logits.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_scoring(const ScoreLogits& op, int64_t words) {
  const int64_t rows = op.logits.rows;
  return is_dense(op.scores, DType::i32, rows, words) && indexes(op.targets, rows) &&
         (!op.weights || is_dense(op.weights, DType::f32, rows, 1)) &&
         (!op.entropy_weights || (op.weights && is_dense(op.entropy_weights, DType::f32, rows, 1))) &&
         op.temperature > 0 && op.label_smoothing >= 0 && op.label_smoothing <= 1;
}

}  // namespace

OpInfo op_info(const SoftCap& op, const Target& /*target*/) { return {op.cap > 0, kNoWorkspace, kLaunchOnly}; }

OpInfo op_info(const ScoreLogits& op, const Target& /*target*/) {
  return {
      valid_scoring(op, kWords<TokenScore>) && op.vocabulary <= op.logits.cols, kNoWorkspace, {3 * op.logits.bytes()}};
}

OpInfo op_info(const ScoreDivergence& op, const Target& /*target*/) {
  const int64_t rows = op.logits.rows;
  const bool valid = is_dense(op.scores, DType::i32, rows, kWords<TokenScore>) &&
                     is(op.teacher_logits, op.logits.dtype, rows, op.teacher_logits.cols) &&
                     (!op.weights || is_dense(op.weights, DType::f32, rows, 1)) &&
                     op.vocabulary <= std::min(op.logits.cols, op.teacher_logits.cols) && op.temperature > 0 &&
                     op.beta >= 0 && op.beta <= 1;
  return {valid, kNoWorkspace, {(op.weights ? 7 : 4) * op.logits.bytes()}};
}

OpInfo op_info(const SummarizeShard& op, const Target& /*target*/) {
  return {valid_scoring(op.op, kWords<ShardScore>), kNoWorkspace, {op.op.logits.bytes()}};
}

OpInfo op_info(const ScoreShard& op, const Target& /*target*/) {
  const ScoreLogits& whole = op.shard.op;
  const bool valid = valid_scoring(whole, kWords<TokenScore>) && op.summaries.rows % whole.logits.rows == 0 &&
                     is_dense(op.summaries, DType::i32, op.summaries.rows, kWords<ShardScore>);
  return {valid, kNoWorkspace, {2 * whole.logits.bytes()}};
}

OpInfo op_info(const TopLogits& op, const Target& /*target*/) {
  return {op.out.rows == op.logits.rows && op.count() <= op.logits.cols, kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const EditLogits& op, const Target& /*target*/) {
  return {is_dense(op.edits, DType::i32, op.edits.rows, kWords<LogitEdit>), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const MaskLogits& op, const Target& /*target*/) {
  return {is(op.masks, DType::i32, op.masks.rows, MaskLogits::words(op.logits.cols)), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Sample& op, const Target& target) {
  const bool valid =
      indexes(op.tokens, op.logits.rows) && is_dense(op.samplers, DType::i32, op.logits.rows, kWords<Sampler>);
  return {valid,
          target.is_gpu() ? op.logits.rows * (kSampleSplits + 1) * 8 : target.processors * op.logits.cols * kFloat,
          {3 * op.logits.bytes()}};
}

}  // namespace onefit
