// The kernels that decode with four-bit weights of any format. See `QuantizedKernel`.
#pragma once

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// Up to `kQuantizedPassRows` rows of a `FusedLinear`, after LoRA's A matrix.
struct FourBitPass {
  FusedLinear op;
  Tensor rank_values;   ///< x · lora_aᵀ
  std::byte* prepared;  ///< Scratch memory for x, in the order that the kernel reads it.
  float* partials;      ///< Scratch memory for stream-K.
};

/// How x lies when it is prepared. Its K is padded with zeros to a multiple of `kQuantizedStepK`.
enum class InputOrder : uint8_t {
  fragments,  ///< As the lanes of a warp take it for `mma`.
  panels,     ///< As wgmma's panels in shared memory, always of `kQuantizedPassRows` rows.
};

/// Norms x, puts its columns in the order of the codes, and writes it to `prepared`.
void prepare_inputs(const Context& context, const FourBitPass& pass, InputOrder order);

void run_gemv(const Context& context, const FourBitPass& pass);
void run_gemm(const Context& context, const FourBitPass& pass);
void run_sm90a(const Context& context, const FourBitPass& pass);

}  // namespace onefit::cuda
