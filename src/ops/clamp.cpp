#include "ops/clamp.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const Clamp& op, const Target& /*target*/) {
  const bool valid = alike(op.out, op.in) && is(op.low, DType::f32, 1, 1) && alike(op.low, op.high);
  return {valid, kNoWorkspace, {2 * op.in.bytes()}};
}

OpInfo op_info(const ClampBackward& op, const Target& target) {
  return {op_info(op.forward, target).valid && alike(op.d_out, op.forward.in), kNoWorkspace, {3 * op.d_out.bytes()}};
}

}  // namespace onefit
