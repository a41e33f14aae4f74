// GEMMs for decoding, where a launch costs as much as the bytes: a whole linear module for a handful of rows, and
// LoRA's A matrix for more. A block takes 16 rows of the weights and 8 of the inputs, and its warps split K.
//
// Weights go from global memory straight into MMA fragments: the order of k is free, as long as both operands follow
// the same one. In bf16 a norm's gain is applied to the inputs as they are read, and its divisor to the result. fp16
// lacks the range for that, so there the norm runs first.
#include <cooperative_groups.h>

#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/gemm/gemm.h"

namespace onefit::cuda {
namespace {

constexpr int kTile = 16;
constexpr int kWarps = 16;
constexpr int kStepK = kDecodeTileK;  // of K: a cache line of each row

/// A lane's share of a block's GEMM. It has weight rows g and g + 8, and input row g, which may be null.
template <class T, bool kGain>
class TileGemm {
 public:
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;

  /// Starts to read the weights, which needs no `pdl_wait`.
  __device__ __forceinline__ void start(const T* upper, const T* lower, int size_k, int split) {
    upper_ = upper;
    lower_ = lower;
    size_k_ = size_k;
    k_ = (split * kWarps + warp) * kStepK + 8 * t;
    fetch();
  }

  __device__ __forceinline__ void run(const T* input, const T* gain, bool adds_one, int splits) {
    while (k_ < size_k_) {
      Pairs inputs[2], gains[2];
      for (int half = 0; half < 2; ++half) {
        if (kGain) gains[half] = load_pairs(gain + k_ + 32 * half);
        inputs[half] = input != nullptr ? load_pairs(input + k_ + 32 * half) : Pairs{};
      }
      for (int half = 0; half < 2; ++half) {
        if constexpr (kGain && kIsCompiled<T>) apply_gain(inputs[half], gains[half], adds_one);
        add(weights_[half][0], weights_[half][1], inputs[half]);
      }
      k_ += splits * kWarps * kStepK;
      fetch();
    }
  }

  __device__ __forceinline__ void add(const Pairs& upper, const Pairs& lower, const Pairs& x) {
    mma<T>(acc_, upper, lower, x);
  }

  /// Gives thread 16 * i + j the dot product of input row i and weight row j, and that input's sum of squares.
  __device__ __forceinline__ float2 reduce() {
    __shared__ float partials[kWarps][kFusedRows][kTile + 1];
    for (int j = 0; j < 4; ++j) partials[warp][2 * t + j % 2][g + j / 2 * 8] = acc_[j];
    squares_ = warp_reduce<4>(squares_);
    if (t == 0) partials[warp][g][kTile] = squares_;
    __syncthreads();
    float2 total{};
    for (int w = 0; w < kWarps && threadIdx.x < kFusedRows * kTile; ++w) {
      total.x += partials[w][threadIdx.x / kTile][threadIdx.x % kTile];
      total.y += partials[w][threadIdx.x / kTile][kTile];
    }
    return total;
  }

 private:
  __device__ __forceinline__ void fetch() {
    for (int half = 0; half < 2 && k_ < size_k_; ++half) {
      weights_[half][0] = stream_pairs(upper_ + k_ + 32 * half);
      weights_[half][1] = stream_pairs(lower_ + k_ + 32 * half);
    }
  }

  __device__ __forceinline__ void apply_gain(Pairs& inputs, const Pairs& gain, bool adds_one) {
    for (int i = 0; i < 4; ++i) {
      const auto pair = same_bits<__nv_bfloat162>(inputs[i]);
      const float2 wide = __bfloat1622float2(pair);
      squares_ += wide.x * wide.x + wide.y * wide.y;
      inputs[i] = same_bits<uint32_t>(
          __hfma2(pair, same_bits<__nv_bfloat162>(gain[i]), same_bits<__nv_bfloat162>(adds_one ? inputs[i] : 0U)));
    }
  }

  const T *upper_, *lower_;
  int size_k_, k_;
  Pairs weights_[2][2];
  Floats<4> acc_{};
  float squares_ = 0;
};

/// out = in · lora_aᵀ. There are too few ranks to keep the memory busy, so a cluster of blocks splits K.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    skinny_gemm(Matrix<T> out, Matrix<T> in, Matrix<T> lora_a, int rows, int ranks, int size_k) {
  if (!kIsCompiled<T>) return;
  const int splits = gridDim.x, first_rank = blockIdx.y * kTile, first_row = blockIdx.z * kFusedRows;
  TileGemm<T, false> gemm;
  const int g = gemm.g;
  gemm.start(lora_a[first_rank + g], lora_a[min(first_rank + g + 8, ranks - 1)], size_k, blockIdx.x);
  if (threadIdx.x < kTile && blockIdx.x == 0 && blockIdx.z == 0 && splits * kWarps * kStepK < size_k) {
    prefetch_l2(lora_a[min(first_rank + threadIdx.x, ranks - 1)], size_k * sizeof(T));
  }
#if __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  if (splits > 1) cluster.sync();  // every block has started, so its shared memory can be written
#endif
  // The GEMM that follows may start at once, and prefetch its weights: it still waits for this kernel's end.
  pdl_launch_dependents();
  pdl_wait();
  gemm.run(first_row + g < rows ? in[first_row + g] : nullptr, nullptr, false, splits);
  float value = gemm.reduce().x;
  const int row = first_row + threadIdx.x / kTile, rank = first_rank + threadIdx.x % kTile;
  const bool real = threadIdx.x < kFusedRows * kTile && row < rows && rank < ranks;
#if __CUDA_ARCH__ >= 900
  __shared__ float partials[kRankSplits][kFusedRows * kTile];
  if (splits > 1) {
    if (real) cluster.map_shared_rank(partials[blockIdx.x], 0)[threadIdx.x] = value;
    cluster.sync();
    if (blockIdx.x > 0) return;
    for (int split = 1; split < splits && real; ++split) value += partials[split][threadIdx.x];
  }
#endif
  if (real) out[row][rank] = value;
}

/// LoRA's x · lora_aᵀ is made by the first blocks of the same launch, each for 16 ranks and one split of K, while the
/// others read their weights. Blocks start in order, so those that wait for it never keep it from running.
template <class T>
struct Lora {
  Matrix<T> lora_a, lora_b, partials;  // The partials are [rows, splits x ranks].
  const int32_t* slots;
  int ranks, slot_ranks, splits, blocks;
  /// Every block adds one as it ends, which the last one takes back to zero.
  unsigned* ended;

  /// An acquire load would empty the L1 cache, so the partials are read past it instead.
  __device__ bool is_ready() const { return __all_sync(kFullMask, *static_cast<volatile unsigned*>(ended) >= blocks); }

  __device__ Pairs read_partials(int row, int k) const {
    return same_bits<Pairs>(__ldcv(reinterpret_cast<const uint4*>(partials[row] + k)));
  }
};

template <class T>
struct Linear {
  Matrix<T> out, in, weight, addend;
  const T *bias, *gain;
  int rows, cols, size_k;
  bool gated;
  float epsilon;
  Lora<T> lora;
  bool adds_one;  // to the gain
  Activation function;

  /// A gated tile has 8 rows of the gate and the same 8 of up.
  __device__ int row_of(int i) const {
    const int tile = blockIdx.x - lora.blocks;
    return gated ? tile * 8 + i % 8 + i / 8 * cols : tile * kTile + i;
  }
};

template <class T, bool kNorm>
__device__ __forceinline__ void lora_shrink(const Linear<T>& op) {
  const Lora<T>& lora = op.lora;
  const int split = blockIdx.x % lora.splits, first = blockIdx.x / lora.splits * kTile;
  TileGemm<T, kNorm> gemm;
  const int g = gemm.g;
  gemm.start(lora.lora_a[first + g], lora.lora_a[min(first + g + 8, lora.ranks - 1)], op.size_k, split);
  pdl_wait();
  const int row = threadIdx.x / kTile, rank = first + threadIdx.x % kTile;
  const bool real = row < op.rows && rank < lora.ranks;
  const bool kept = real && (lora.slots == nullptr || lora.slots[row] == rank / lora.slot_ranks);
  gemm.run(g < op.rows ? op.in[g] : nullptr, op.gain, op.adds_one, lora.splits);
  const float value = gemm.reduce().x;
  if (real) lora.partials[row][split * lora.ranks + rank] = kept ? value : 0;
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence();
  atomicInc(lora.ended, gridDim.x - 1);
}

/// The partials extend K a little. The last warps take them, as they have the least of the rest.
template <class T, bool kNorm>
__device__ __forceinline__ void lora_expand(TileGemm<T, kNorm>& gemm, const Linear<T>& op) {
  const Lora<T>& lora = op.lora;
  const int g = gemm.g, size_k = lora.splits * lora.ranks;
#pragma unroll 1
  for (int first = (kWarps - 1 - gemm.warp) * 32; first < size_k; first += kWarps * 32) {
    const int k = first + 8 * gemm.t, rank = k % lora.ranks;
    gemm.add(load_pairs_if(k < size_k, lora.lora_b[op.row_of(g)] + rank),
             load_pairs_if(k < size_k, lora.lora_b[op.row_of(g + 8)] + rank),
             k < size_k && g < op.rows ? lora.read_partials(g, k) : Pairs{});
  }
}

template <class T, bool kNorm>
__global__ void __launch_bounds__(kWarps* kWarp, 2) fused_linear(const __grid_constant__ Linear<T> op) {
  if (!kIsCompiled<T>) return;
  const Lora<T>& lora = op.lora;
  if (kNorm && blockIdx.x == 0 && threadIdx.x == 0) prefetch_l2(op.gain, op.size_k * sizeof(T));
  if (blockIdx.x < lora.blocks) return lora_shrink<T, kNorm>(op);
  TileGemm<T, kNorm> gemm;
  const int g = gemm.g;
  gemm.start(op.weight[op.row_of(g)], op.weight[op.row_of(g + 8)], op.size_k, 0);
  if (threadIdx.x < kTile && lora.ranks > 0) prefetch_l2(lora.lora_b[op.row_of(threadIdx.x)], lora.ranks * sizeof(T));
  pdl_wait();

  const bool adapts = (kWarps - 1 - gemm.warp) * 32 < lora.splits * lora.ranks;
  const bool early = adapts && lora.is_ready();
  if (early) lora_expand(gemm, op);
  gemm.run(g < op.rows ? op.in[g] : nullptr, op.gain, op.adds_one, 1);
  if (adapts && !early) {
    while (!lora.is_ready()) {
    }
    lora_expand(gemm, op);
  }

  auto [value, squares] = gemm.reduce();
  if (lora.blocks > 0 && threadIdx.x == blockDim.x - 1) atomicInc(lora.ended, gridDim.x - 1);
  const int row = threadIdx.x / kTile, col = op.row_of(threadIdx.x % kTile);
  if (kNorm) value *= rsqrtf(squares / op.size_k + op.epsilon);
  if (row < op.rows && op.bias != nullptr) value += static_cast<float>(op.bias[col]);
  if (row < op.rows && op.addend) value += static_cast<float>(op.addend[row][col]);
  if (op.gated) value = activated(value, op.function) * __shfl_down_sync(kFullMask, value, kTile / 2);
  if (row < op.rows && col < op.cols) op.out[row][col] = value;
}

template <class T, bool kNorm>
void launch_linear(const Context& context, const FusedLinear& op, const Tensor& in, std::byte* scratch) {
  const int ranks = narrow(op.lora_a.rows);
  const int splits = narrow(std::min(ceil_div(in.cols, kWarps * kStepK), kRankSplits));
  const Tensor partials{scratch, in.dtype, in.rows, splits * ranks, splits * ranks};
  const Lora<T> lora{op.lora_a,       op.lora_b,
                     partials,        op.adapters.slots.row<int32_t>(),
                     ranks,           narrow(op.adapters.width),
                     splits,          splits * narrow(ceil_div(ranks, kTile)),
                     context.counters};
  const Linear<T> linear{op.out,
                         in,
                         op.weight,
                         op.addend,
                         op.bias.row<T>(),
                         op.norm_weight.row<T>(),
                         narrow(in.rows),
                         narrow(op.out.cols),
                         narrow(in.cols),
                         op.gated(),
                         op.epsilon,
                         lora,
                         op.gain_offset != 0,
                         op.function};
  launch(context, fused_linear<T, kNorm>, {lora.blocks + blocks_for(op.weight.rows, kTile), kWarps * kWarp}, linear);
}

template <class T>
void keep_ranks(const Context& context, const KeepRanks& op) {
  const Matrix<T> ranks(op.ranks);
  const int32_t* slots = op.adapters.slots.row<int32_t>();
  for_packs<1>(context, op.ranks, [=, width = op.adapters.width] __device__(int64_t row, int64_t col) {
    if (col / width != slots[row]) ranks[row][col] = static_cast<T>(0.F);
  });
}

}  // namespace

void run(const Context& context, const KeepRanks& op) {
  with_compute_dtype(op.ranks.dtype, [&]<class T>() { keep_ranks<T>(context, op); });
}

void run_skinny(const Context& context, const Tensor& out, const Tensor& in, const Tensor& weight) {
  const unsigned splits = has_sm90(context.target, context.build)
                              ? std::min<unsigned>(blocks_for(in.cols, 2 * kWarps * kStepK), kRankSplits)
                              : 1;
  const Grid grid{{splits, blocks_for(out.cols, kTile), blocks_for(out.rows, kFusedRows)}, kWarps * kWarp, 0, splits};
  with_16_bits(in.dtype,
               [&]<class T>() { launch(context, skinny_gemm<T>, grid, out, in, weight, out.rows, out.cols, in.cols); });
}

void run_dense(const Context& context, const FusedLinear& op) {
  std::byte* scratch = context.workspace.data();
  if (op.in.dtype == DType::bf16)
    return (op.norm_weight ? launch_linear<Bf16, true> : launch_linear<Bf16, false>)(context, op, op.in, scratch);
  const Tensor normed{scratch, op.in.dtype, op.in.rows, op.in.cols, op.in.cols};
  if (op.norm_weight) run(context, Norm{normed, op.in, op.norm_weight, {}, {}, op.epsilon, false, op.gain_offset});
  launch_linear<Fp16, false>(context, op, op.norm_weight ? normed : op.in, scratch + normed.bytes());
}

}  // namespace onefit::cuda
