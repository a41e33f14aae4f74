#include "ops/norm.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_groups(const Tensor& in, const Tensor& weight, const Tensor& stats) {
  return weight.dtype == in.dtype && in.cols % weight.cols == 0 &&
         (!stats || is_dense(stats, DType::f32, in.rows, 2 * in.cols / weight.cols));
}

}  // namespace

OpInfo op_info(const Norm& op, const Target& /*target*/) {
  const Tensor& narrow = op.addend ? op.in : op.out;
  const Tensor& wide = op.addend ? op.out : op.in;
  const bool valid = same_shape(op.out, op.in) && (wide.dtype == narrow.dtype || wide.dtype == DType::f32) &&
                     valid_groups(narrow, op.weight, op.stats) &&
                     (!op.bias || (alike(op.bias, op.weight) && op.scale == 1 && !op.addend)) &&
                     (!op.addend || alike(op.addend, op.out)) &&
                     (!op.factor || (op.addend && is(op.factor, DType::f32, 1, 1))) &&
                     (!op.next_out || (op.addend && op.weight.cols == op.in.cols && alike(op.out, op.in) &&
                                       alike(op.next_out, op.in) && alike(op.next_weight, op.weight)));
  return {valid, kNoWorkspace, {2 * op.in.bytes() + op.addend.bytes() + op.next_out.bytes()}};
}

OpInfo op_info(const NormBackward& op, const Target& /*target*/) {
  const bool valid =
      alike(op.d_in, op.in) && alike(op.d_out, op.in) && op.stats && valid_groups(op.in, op.weight, op.stats) &&
      (!op.d_weight || is(op.d_weight, DType::f32, 1, op.weight.cols)) && (!op.d_bias || alike(op.d_bias, op.d_weight));
  return {valid, kNoWorkspace, {4 * op.in.bytes()}};
}

}  // namespace onefit
