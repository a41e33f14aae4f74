// GEMMs with an epilogue.
#pragma once

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/norm_rope.h"
#include "ops/op_info.h"

namespace onefit {

/// A GEMM and the op that reads its output, which a back end may fuse. Without `keeps_output` that is left undefined.
template <class Next>
struct GemmEpilogue {
  MatMul gemm;
  Next epilogue;
  bool keeps_output = false;
};

OpInfo op_info(const GemmEpilogue<Activate>& op, const Target& target);
OpInfo op_info(const GemmEpilogue<ActivateBackward>& op, const Target& target);
OpInfo op_info(const GemmEpilogue<Rope>& op, const Target& target);
OpInfo op_info(const GemmEpilogue<NormRope>& op, const Target& target);

}  // namespace onefit
