#include "ops/glu.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const Glu& op, const Target& /*target*/) {
  const int64_t gates = op.gate.cols == 1 && !op.activation ? 1 : op.in.cols;
  const bool valid = alike(op.out, op.in) && (op.interleave == 0 || op.in.cols % op.interleave == 0) &&
                     is(op.gate, op.in.dtype, op.in.rows, gates * (op.interleave == 0 ? 1 : 2));
  return {valid, kNoWorkspace, {3 * op.in.bytes()}};
}

OpInfo op_info(const GluBackward& op, const Target& target) {
  const bool valid = op_info(op.forward, target).valid && alike(op.d_in, op.forward.in) && alike(op.d_out, op.d_in);
  return {valid, kNoWorkspace, {5 * op.d_in.bytes()}};
}

}  // namespace onefit
