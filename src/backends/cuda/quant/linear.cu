// A linear module with four-bit weights, in decoding: what comes before its GEMM, and the choice of that.
#include "backends/cuda/gemm/gemm.h"
#include "backends/cuda/quant/inputs.cuh"

namespace onefit::cuda {
namespace {

/// Pair i of lane t's word of codes is pair t of chunk i among that word's four chunks of K, in swizzled panels.
__device__ __forceinline__ void put_in_panels(Pairs* panels, int row, int k, const Pairs& x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = (k / kStepK * kPieces + piece_of(k)) * 4 + i;
    panels[(chunk / 8 * kQuantizedPassRows + row) * 8 + (chunk % 8 ^ row % 8)][lane_of(k)] = x[i];
  }
}

/// A thread takes eight inputs. Panels keep what they held in the rows past the last, on which no result depends.
template <class T>
__global__ void __launch_bounds__(kPrepareWarps* kWarp, 4)
    prepare_rows(FourBitInputs<T> inputs, Pairs* to, InputOrder order) {
  if (!kIsCompiled<T>) return;
  inputs.prefetch();
  // The GEMM that follows may start at once, and prefetch its weights: it still waits for this kernel's end.
  if (inputs.rows <= kGemvRows) pdl_launch_dependents();
  pdl_wait();
  inputs.template prepare<kPrepareWarps, 1>(blockIdx.x, 1, [&](int row, int k, const Pairs& x) {
    order == InputOrder::panels ? put_in_panels(to, row, k, x)
                                : store_pairs(to + fragment_index(row, k, inputs.rows), x);
  });
}

}  // namespace

void prepare_inputs(const Context& context, const FourBitPass& pass, InputOrder order) {
  const dim3 blocks(narrow(pass.op.in.rows), blocks_for(pass.op.in.cols, 8 * kPrepareWarps * kWarp));
  with_16_bits(pass.op.in.dtype, [&]<class T>() {
    launch(context, prepare_rows<T>, {blocks, kPrepareWarps * kWarp}, FourBitInputs<T>(pass.op),
           reinterpret_cast<Pairs*>(pass.prepared), order);
  });
}

void run_quantized(const Context& context, const FusedLinear& op) {
  expect(in_packs(8, op.out, op.addend, op.bias), "aligned outputs");
  const int64_t rows = op.in.rows;
  std::byte* prepared = context.workspace.data();
  const int64_t prepared_bytes = kQuantizedPassRows * round_up(op.in.cols, kStepK) * size_of(op.in.dtype);
  const Tensor normed{prepared + prepared_bytes, op.in.dtype, rows, op.in.cols, op.in.cols};
  const Tensor ranks{normed.data + normed.bytes(), op.in.dtype, rows, op.lora_a.rows, op.lora_a.rows};
  FourBitPass pass{op, {}, prepared, reinterpret_cast<float*>(ranks.data + ranks.bytes())};

  const bool norms_first = op.lora_a && op.norm_weight;
  const Tensor& in = norms_first ? normed : op.in;
  if (norms_first) {
    run(context, Norm{normed, op.in, op.norm_weight, {}, {}, op.epsilon, false, op.gain_offset});
    pass.op.norm_weight = {};
  }
  if (op.lora_a) run_skinny(context, ranks, in, op.lora_a);
  if (op.adapters.slots) run(context, KeepRanks{ranks, op.adapters});

  for (int64_t first = 0; first < rows; first += kQuantizedPassRows) {
    const int64_t count = std::min(kQuantizedPassRows, rows - first);
    pass.op.out = op.out.row_range(first, count);
    pass.op.in = in.row_range(first, count);
    pass.op.addend = op.addend.row_range(first, count);
    pass.rank_values = ranks.row_range(first, count);
    switch (select_quantized_kernel(count, op.in.dtype, context.target, context.build)) {
      case QuantizedKernel::gemv:
        run_gemv(context, pass);
        break;
      case QuantizedKernel::gemm:
        run_gemm(context, pass);
        break;
      case QuantizedKernel::sm90a:
        run_sm90a(context, pass);
        break;
    }
  }
}

}  // namespace onefit::cuda
