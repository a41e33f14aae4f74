// The GEMM kernels of our own. Each takes only the ops for which `select_kernel` names it.
#pragma once

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// out = in · weightᵀ with split K, for small M and N: LoRA's A matrix in decoding.
void run_skinny(const Context& context, const Tensor& out, const Tensor& in, const Tensor& weight);

void run_dense(const Context& context, const FusedLinear& op);
void run_quantized(const Context& context, const FusedLinear& op);

void run_gemv_sm90a(const Context& context, const FusedLinear& op);
void run_sm90a(const Context& context, const FusedLinear& op);
void run_sm90a(const Context& context, const MatMul& op);
void run_sm90a(const Context& context, const GemmEpilogue<Activate>& op);
void run_sm90a(const Context& context, const GemmEpilogue<ActivateBackward>& op);
void run_sm90a(const Context& context, const GemmEpilogue<Rope>& op);
void run_sm90a(const Context& context, const GemmEpilogue<NormRope>& op);

}  // namespace onefit::cuda
