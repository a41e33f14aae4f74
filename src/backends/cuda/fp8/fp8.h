// The steps of a GEMM on FP8 weights. Each GEMM kernel takes only what `select_kernel` names it for.
#pragma once

#include <vector>

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// out = (in · weightsᵀ + ranks · lora_bᵀ) / RMS + bias + addend, or f(gate) * up of its halves. Both operands are
/// K-major, as FP8 tensor cores need them. All from `bias` on is optional.
struct Fp8Gemm {
  Tensor out;                      ///< [M, N], or [M, N / 2] if gated
  Tensor in;                       ///< The workspace's codes or, for `Fp8Kernel::widening`, [M, K] in 16 bits
  Tensor in_scales;                ///< The workspace's
  Tensor partials;                 ///< The workspace's
  std::vector<Fp8Matrix> weights;  ///< Stacked, [N, K]. Absent scales count as one.
  Tensor bias{};                   ///< [1, N]
  Tensor addend{};                 ///< [M, N]
  Tensor ranks{};                  ///< [M, splits x rank], to be summed over the splits
  Tensor lora_b{};                 ///< [N, rank]
  Tensor squares{};                ///< fp32 [M, splits], which sum to K x RMS², but for `epsilon`
  float epsilon = 0;
  bool gated = false;
  Activation function = Activation::silu;

  int64_t k() const { return weights[0].cols; }
};

/// Fills the workspace's codes and scales. In `nn` it first multiplies by the weights' row scales.
void quantize_input(const Context& context, const Fp8Workspace& workspace, const Fp8MatMul& op);

/// The same after the norm's gain, and also the workspace's squares and ranks, if the op has a norm and an adapter.
void quantize_input(const Context& context, const Fp8Workspace& workspace, const FusedLinear& op);

/// Fills the workspace's `transposed` and `transposed_lora`.
void transpose_weights(const Context& context, const Fp8Workspace& workspace, const Fp8MatMul& op);

void run_mma(const Context& context, const Fp8Gemm& gemm);
void run_split_sm90a(const Context& context, const Fp8Gemm& gemm);

/// Also runs the op's epilogue, if it `fuses`.
void run_persistent_sm90a(const Context& context, const Fp8Gemm& gemm, const Fp8MatMul& op, bool fuses);

/// For an op that has `fp8_slices`.
void run_fp8(const Context& context, const FusedLinear& op);

}  // namespace onefit::cuda
