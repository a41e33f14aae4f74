#include "ops/routing.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_choices(const Tensor& choices, const Tensor& logits) {
  return is_float(logits.dtype) && logits.cols <= kMaxExperts && choices.cols >= 1 && choices.cols <= kMaxTopK &&
         choices.cols <= logits.cols && is_dense(choices, DType::i32, logits.rows, choices.cols);
}

bool valid_expert_scales(const Route& op) {
  const Tensor& scales = op.expert_scales;
  return !scales || is(scales, DType::f32, 1, op.logits.cols) || is(scales, op.logits.dtype, 1, op.logits.cols);
}

bool valid_stats(const RoutingStats& stats, int64_t experts) {
  return is_dense(stats.picks, DType::f32, stats.picks.rows, experts) &&
         is_dense(stats.probabilities, DType::f32, stats.picks.rows, experts);
}

}  // namespace

OpInfo op_info(const Route& op, const Target& /*target*/) {
  const bool valid = valid_choices(op.choices, op.logits) && valid_expert_scales(op) &&
                     is_dense(op.weights, DType::f32, op.choices.rows, op.choices.cols) &&
                     (!op.replayed || alike(op.replayed, op.choices));
  return {valid, kNoWorkspace, {op.logits.bytes()}};
}

OpInfo op_info(const CountRouting& op, const Target& /*target*/) {
  const bool valid = valid_choices(op.choices, op.logits) && valid_stats(op.stats, op.logits.cols) &&
                     indexes(op.segments, op.logits.rows);
  return {valid, kNoWorkspace, {op.logits.bytes()}};
}

OpInfo op_info(const BalancingLoss& op, const Target& /*target*/) {
  const int64_t segments = op.stats.picks.rows;
  const int64_t experts = op.stats.picks.cols;
  const bool valid = valid_stats(op.stats, experts) && is_dense(op.losses, DType::f32, segments, 1) &&
                     is_dense(op.d_probabilities, DType::f32, segments, experts) &&
                     is_dense(op.weights, DType::f32, segments, 1) && (!op.parents || indexes(op.parents, segments));
  return {valid, kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const RouteBackward& op, const Target& /*target*/) {
  const Route& forward = op.forward;
  const int64_t experts = forward.logits.cols;
  const Tensor& balancing = op.d_probabilities;
  const bool valid = valid_choices(forward.choices, forward.logits) && valid_expert_scales(forward) &&
                     alike(op.d_logits, forward.logits) &&
                     is_dense(op.d_weights, DType::f32, forward.choices.rows, forward.choices.cols) &&
                     (!op.d_expert_scales || is(op.d_expert_scales, DType::f32, 1, experts)) &&
                     (!balancing || (is_dense(balancing, DType::f32, balancing.rows, experts) &&
                                     indexes(op.segments, op.d_logits.rows)));
  return {valid, kNoWorkspace, {2 * op.d_logits.bytes()}};
}

OpInfo op_info(const FusedRouter& op, const Target& target) {
  const Tensor& logits = op.route.logits;
  const auto absent_or = [&logits](const Tensor& t, int64_t rows, int64_t cols) {
    return !t || is(t, logits.dtype, rows, cols);
  };
  const bool valid = op_info(op.route, target).valid && op.in.rows == logits.rows &&
                     op.in.rows <= FusedRouter::kMaxTokens &&
                     (op.in.dtype == logits.dtype || op.in.dtype == DType::f32) &&
                     is(op.weight, target.is_gpu() ? logits.dtype : op.weight.dtype, logits.cols, op.in.cols) &&
                     absent_or(op.normed, op.in.rows, op.in.cols) && absent_or(op.norm_weight, 1, op.in.cols) &&
                     absent_or(op.bias, 1, logits.cols) && (!op.normed || op.normed.data != op.in.data);
  return {valid, target.is_gpu() ? kNoWorkspace : op.in.cols * kFloat, kLaunchOnly};
}

}  // namespace onefit
