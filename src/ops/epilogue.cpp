#include "ops/epilogue.h"

#include <algorithm>

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

/// `fits` is what the epilogue asks beyond reading the GEMM's output as `read`.
template <class Next>
OpInfo fused_info(const GemmEpilogue<Next>& op, const Target& target, const Tensor& read, bool fits) {
  OpInfo gemm = op_info(op.gemm, target);
  const OpInfo epilogue = op_info(op.epilogue, target);
  gemm.valid &= epilogue.valid && op.gemm.out.data == read.data && alike(op.gemm.out, read) && fits;
  gemm.workspace = std::max(gemm.workspace, epilogue.workspace);
  gemm.cost.bytes += epilogue.cost.bytes;
  return gemm;
}

}  // namespace

OpInfo op_info(const GemmEpilogue<Activate>& op, const Target& target) {
  return fused_info(op, target, op.epilogue.in, true);
}

OpInfo op_info(const GemmEpilogue<ActivateBackward>& op, const Target& target) {
  return fused_info(op, target, op.epilogue.d_out, !op.keeps_output);
}

OpInfo op_info(const GemmEpilogue<Rope>& op, const Target& target) {
  return fused_info(op, target, op.epilogue.out, op.epilogue.q.data == op.epilogue.out.data);
}

OpInfo op_info(const GemmEpilogue<NormRope>& op, const Target& target) {
  Tensor read = op.epilogue.rope.q;
  read.cols = op.gemm.out.cols;
  return fused_info(op, target, read, true);
}

}  // namespace onefit
