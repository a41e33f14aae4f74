#include "ops/norm_rope.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const NormRope& op, const Target& target) {
  Rope rope = op.rope;
  const int dim = rope.heads.dim;
  const bool is_spaced = rope.q.cols == 2 * rope.heads.query_cols();
  const bool has_one_source = rope.heads.kv > 0 && rope.v.data == rope.k.data;
  if (is_spaced) rope.q.cols /= 2;
  const auto is_weight = [&](const Tensor& t) { return !t || is(t, rope.q.dtype, 1, dim); };
  OpInfo info = op_info(rope, target);
  info.valid &= is_weight(op.query_weight) && is_weight(op.key_weight) && !rope.inverse && op.temperature.period > 0 &&
                (rope.out.data != rope.q.data || (!is_spaced && !has_one_source));
  return info;
}

OpInfo op_info(const NormRopeBackward& op, const Target& target) {
  const NormRope& forward = op.forward;
  const auto is_gradient = [](const Tensor& t, const Tensor& of) { return !t || is(t, DType::f32, 1, of.cols); };
  const bool valid = op_info(forward, target).valid && alike(op.d_out, forward.rope.out) &&
                     is_gradient(op.d_query_weight, forward.query_weight) &&
                     is_gradient(op.d_key_weight, forward.key_weight);
  return {valid, kNoWorkspace, {3 * op.d_out.bytes()}};
}

}  // namespace onefit
