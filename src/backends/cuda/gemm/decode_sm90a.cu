// Hopper's fused linear module of decoding, for weights in bf16.
#include "backends/cuda/gemm/decode_sm90a.cuh"
#include "backends/cuda/gemm/gemm.h"

namespace onefit::cuda {

void run_sm90a(const Context& context, const FusedLinear& op) { decode::run_linear<decode::DenseWeights>(context, op); }

}  // namespace onefit::cuda
