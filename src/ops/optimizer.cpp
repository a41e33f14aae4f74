#include "ops/optimizer.h"

#include "ops/codebooks.h"
#include "ops/elementwise.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const SumSquares& op, const Target& target) {
  return {is(op.total, DType::f32, 1, 1) && op.in.dtype == DType::f32 && op.in.contiguous(),
          target.is_gpu() ? kSumParts * kFloat : 0, kLaunchOnly};
}

OpInfo op_info(const AdamW& op, const Target& /*target*/) {
  const auto matches = [&op](const Tensor& t, DType dtype) { return is_dense(t, dtype, op.value.rows, op.value.cols); };
  const DType moments = op.codebooks ? DType::u8 : DType::f32;
  const auto scales = [&op](const Tensor& t) { return is(t, DType::f32, 1, ceil_div(op.value.count(), kNestedBlock)); };
  const bool valid =
      op.value.contiguous() &&
      (op.low ? is_half_precision(op.value.dtype) && matches(op.low, DType::i16) : op.value.dtype == DType::f32) &&
      matches(op.grad, DType::f32) && matches(op.mean, moments) && matches(op.variance, moments) &&
      (!op.codebooks ||
       (is_dense(op.codebooks, DType::f32, 2, 256) && scales(op.mean_scales) && scales(op.variance_scales)));
  return {valid, kNoWorkspace, {8 * op.grad.bytes()}};
}

}  // namespace onefit
