// Dispatch of the GEMM ops.
#include "backends/cuda/gemm/gemm.h"

#include "backends/cuda/fp8/fp8.h"
#include "backends/cuda/gemm/cublaslt.h"

namespace onefit::cuda {
namespace {

template <class Next>
void run_with_epilogue(const Context& context, const GemmEpilogue<Next>& op) {
  if (select_kernel(op, context.target, context.build) == EpilogueKernel::sm90a) return run_sm90a(context, op);
  run(context, op.gemm);
  run(context, op.epilogue);
}

}  // namespace

void run(const Context& context, const MatMul& op) {
  switch (select_kernel(op, context.target, context.build)) {
    case GemmKernel::skinny:
      return run_skinny(context, op.out, op.a, op.b);
    case GemmKernel::sm90a:
      return run_sm90a(context, op);
    case GemmKernel::cublaslt:
      return context.cublas.run(context, op);
  }
}

void run(const Context& context, const GemmEpilogue<Activate>& op) { run_with_epilogue(context, op); }
void run(const Context& context, const GemmEpilogue<ActivateBackward>& op) { run_with_epilogue(context, op); }
void run(const Context& context, const GemmEpilogue<Rope>& op) { run_with_epilogue(context, op); }
void run(const Context& context, const GemmEpilogue<NormRope>& op) { run_with_epilogue(context, op); }

void run(const Context& context, const FusedLinear& op) {
  expect(
      can_fuse(context.target, op) && in_packs(op.lora_a.rows, op.in, op.weight, op.lora_a, op.lora_b, op.norm_weight),
      "a linear module that can be fused");
  if (!fp8_slices(op).empty()) return run_fp8(context, op);
  if (!op.quantized.empty()) return run_quantized(context, op);
  switch (select_dense_kernel(op, context.target)) {
    case DenseLinearKernel::portable:
      return run_dense(context, op);
    case DenseLinearKernel::gemv:
      return run_gemv_sm90a(context, op);
    case DenseLinearKernel::sm90a:
      return run_sm90a(context, op);
  }
}

}  // namespace onefit::cuda
