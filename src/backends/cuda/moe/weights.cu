// The experts' weights on their own: dequantising, and the cache of those that lie in host memory.
#include "backends/cuda/moe/decoder.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;

/// A warp for each row.
__global__ void __launch_bounds__(kWarps* kWarp)
    fill_panel(const __grid_constant__ ExpertView view, Matrix<Bf16> panel, const int32_t* offsets, int first_expert) {
  if (kCapability != 90) return;  // Only the sm_90a GEMM takes panels.
  constexpr int kAtOnce = 4;
  const int index = first_expert + blockIdx.y, row = blockIdx.x * kWarps + threadIdx.x / kWarp;
  pdl_wait();
  if (row >= view.rows || offsets[index] == offsets[index + 1]) return;
  const ExpertDecoder<Bf16> decoder(view, view.format);
  const ExpertBytes expert = view.find(index);
  const ExpertView::RowBlocks blocks = view.blocks_of(row);
  Bf16* to = panel[blockIdx.y] + row * view.cols;
  with_quantized_format(view.format, [&]<ExpertFormat kFormat>() {
    using Codes = Pack<uint32_t, kCodeWords<kFormat>>;
    const Codes* from = reinterpret_cast<const Codes*>(expert.values) + row * (view.cols / 8);
    for (int first = threadIdx.x % kWarp * 8; first < view.cols; first += kAtOnce * kWarp * 8) {
      Codes codes[kAtOnce];
      uint32_t scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int col = min(first + i * kWarp * 8, view.cols - 8);
        codes[i] = from[col / 8];
        scales[i] = decoder.stored_scale<kFormat>(expert, decoder.block(blocks, col));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int col = first + i * kWarp * 8;
        if (col >= view.cols) break;
        const auto scale = decoder.scale<kFormat>(scales[i], expert, decoder.block(blocks, col));
        store_pairs(to + col, decoder.decode<kFormat>(codes[i].items, scale));
      }
    }
  });
}

template <class T>
void dequantize(const Context& context, const DequantizeExperts& op) {
  const ExpertView view(op.in);
  const Matrix<T> out = op.out;
  const int first_row = narrow(op.first_row);
  for_packs<1>(context, op.out, [=] __device__(int64_t i, int col) {
    const int row = first_row + static_cast<int>(i);
    out[i][col] = view.value(view.find(row / view.rows), row % view.rows, col);
  });
}

__global__ void assign_cache_slots(ExpertCachePolicy policy, int32_t* incoming) {
  pdl_wait();
  policy.assign(incoming);
}

/// One tensor of the experts and of their cache. Strides are in bytes.
struct CachedTensor {
  std::byte* to;
  const std::byte* from;
  int64_t to_stride, from_stride, bytes;

  CachedTensor(const Tensor& cached, const Tensor& all)
      : to(cached.data),
        from(all.data),
        to_stride(cached.stride * size_of(all.dtype)),
        from_stride(all.stride * size_of(all.dtype)),
        bytes(all.cols * size_of(all.dtype)) {}

  __device__ void copy(int slot, int expert) const {
    std::byte* target = to + slot * to_stride;
    const std::byte* source = from + expert * from_stride;
    const bool aligned =
        (reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source)) % sizeof(Pairs) == 0;
    const int64_t packs = aligned ? bytes / sizeof(Pairs) : 0;
    const int first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
    for (int64_t i = first; i < packs; i += step)
      reinterpret_cast<Pairs*>(target)[i] = reinterpret_cast<const Pairs*>(source)[i];
    for (int64_t i = packs * sizeof(Pairs) + first; i < bytes; i += step) target[i] = source[i];
  }
};

__global__ void fill_cache_slots(const int32_t* incoming, CachedTensor first, CachedTensor second, CachedTensor third,
                                 CachedTensor fourth) {
  pdl_wait();
  const int slot = blockIdx.y, expert = incoming[slot];
  if (expert < 0) return;
  first.copy(slot, expert), second.copy(slot, expert), third.copy(slot, expert), fourth.copy(slot, expert);
}

}  // namespace

void dequantize_panel(const Context& context, const GroupedGemm& op, const Tensor& panel, int first_expert) {
  launch(context, fill_panel, {{blocks_for(op.b.rows, kWarps), static_cast<unsigned>(panel.rows)}, kWarps * kWarp},
         ExpertView(op.b, op.cache_slots), panel, op.order.offsets, first_expert);
}

void run(const Context& context, const DequantizeExperts& op) {
  with_compute_dtype(op.out.dtype, [&]<class T>() { dequantize<T>(context, op); });
}

void run(const Context& context, const CacheExperts& op) {
  constexpr unsigned kBlocks = 32, kThreads = 512;  // Their loads in flight keep the link busy.
  auto* incoming = context.scratch<int32_t>();
  launch(context, assign_cache_slots, {1, 1}, op, incoming);
  launch(context, fill_cache_slots, {{kBlocks, static_cast<unsigned>(op.owners.rows)}, kThreads}, incoming,
         CachedTensor(op.gate_up.cached.values, op.gate_up.values),
         CachedTensor(op.gate_up.cached.scales, op.gate_up.scales), CachedTensor(op.down.cached.values, op.down.values),
         CachedTensor(op.down.cached.scales, op.down.scales));
}

}  // namespace onefit::cuda
