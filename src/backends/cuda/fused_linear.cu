// Products for decoding, where a launch costs as much as the bytes: a whole linear module for a handful of rows, and
// LoRA's ranks for more. A block takes 16 rows of the weights and 8 of the inputs, and its warps share the depth.
//
// Weights go from memory straight into the tensor cores' registers: a product does not care in which order its depth is
// taken, as long as both sides follow the same one. A norm's gain is applied to the inputs as they are read, and its
// divisor to the result.
#include <cooperative_groups.h>

#include "backends/cuda/device.cuh"
#include "backends/cuda/products.h"
#include "ops/workspace.h"

namespace onefit::cuda {
namespace {

constexpr int kTile = 16;
constexpr int kWarps = 16;
constexpr int kStep = 64;  // of the depth: a cache line of each row
constexpr int kMostSplits = 8;

/// Weights are read once, and must not push the inputs out of the L1 cache.
__device__ __forceinline__ Pairs stream_pairs(const Bf16* from) {
  Pairs pairs;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "l"(from));
  return pairs;
}

/// A lane's share of a block's product. It has weight rows g and g + 8, and input row g, which may be null.
template <bool kGain>
class Product {
 public:
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;

  /// Starts to read the weights, which needs no `await_inputs`.
  __device__ __forceinline__ void start(const Bf16* upper, const Bf16* lower, int depth, int split) {
    upper_ = upper;
    lower_ = lower;
    depth_ = depth;
    k_ = (split * kWarps + warp) * kStep + 8 * t;
    fetch();
  }

  __device__ __forceinline__ void run(const Bf16* input, const Bf16* gain, int splits) {
    while (k_ < depth_) {
      Pairs inputs[2], gains[2];
      for (int half = 0; half < 2; ++half) {
        if (kGain) gains[half] = load_pairs(gain + k_ + 32 * half);
        inputs[half] = input != nullptr ? load_pairs(input + k_ + 32 * half) : Pairs{};
      }
      for (int half = 0; half < 2; ++half) {
        if (kGain) weigh(inputs[half], gains[half]);
        add(weights_[half][0], weights_[half][1], inputs[half]);
      }
      k_ += splits * kWarps * kStep;
      fetch();
    }
  }

  __device__ __forceinline__ void add(const Pairs& upper, const Pairs& lower, const Pairs& x) {
    mma(sums_, upper[0], lower[0], upper[1], lower[1], x[0], x[1]);
    mma(sums_, upper[2], lower[2], upper[3], lower[3], x[2], x[3]);
  }

  /// Gives thread 16 * i + j the product of input row i and weight row j, and that input's sum of squares.
  __device__ __forceinline__ float2 reduce() {
    __shared__ float parts[kWarps][kFusedRows][kTile + 1];
    for (int j = 0; j < 4; ++j) parts[warp][2 * t + j % 2][g + j / 2 * 8] = sums_[j];
    squares_ = across_lanes<4>(squares_);
    if (t == 0) parts[warp][g][kTile] = squares_;
    __syncthreads();
    float2 total{};
    for (int w = 0; w < kWarps && threadIdx.x < kFusedRows * kTile; ++w) {
      total.x += parts[w][threadIdx.x / kTile][threadIdx.x % kTile];
      total.y += parts[w][threadIdx.x / kTile][kTile];
    }
    return total;
  }

 private:
  __device__ __forceinline__ void fetch() {
    for (int half = 0; half < 2 && k_ < depth_; ++half) {
      weights_[half][0] = stream_pairs(upper_ + k_ + 32 * half);
      weights_[half][1] = stream_pairs(lower_ + k_ + 32 * half);
    }
  }

  __device__ __forceinline__ void weigh(Pairs& inputs, const Pairs& gain) {
    for (int i = 0; i < 4; ++i) {
      const auto pair = same_bits<__nv_bfloat162>(inputs[i]);
      const float2 wide = __bfloat1622float2(pair);
      squares_ += wide.x * wide.x + wide.y * wide.y;
      inputs[i] = same_bits<uint32_t>(__hmul2(pair, same_bits<__nv_bfloat162>(gain[i])));
    }
  }

  const Bf16 *upper_, *lower_;
  int depth_, k_;
  Pairs weights_[2][2];
  Floats<4> sums_{};
  float squares_ = 0;
};

/// out = (in * gain) · downᵀ. There are too few ranks to keep the memory busy, so a cluster of blocks shares the depth.
template <bool kGain>
__global__ void __launch_bounds__(kWarps* kWarp, 2) project_ranks(Matrix<Bf16> out, Matrix<Bf16> in, Matrix<Bf16> down,
                                                                  const Bf16* gain, int rows, int ranks, int depth) {
  const int splits = gridDim.x, first_rank = blockIdx.y * kTile, first_row = blockIdx.z * kFusedRows;
  Product<kGain> product;
  const int g = product.g;
  product.start(down[first_rank + g], down[min(first_rank + g + 8, ranks - 1)], depth, blockIdx.x);
#if __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  if (splits > 1) cluster.sync();  // every block has started, so its shared memory can be written
#endif
  await_inputs();
  product.run(first_row + g < rows ? in[first_row + g] : nullptr, gain, splits);
  float value = product.reduce().x;
  const int row = first_row + threadIdx.x / kTile, rank = first_rank + threadIdx.x % kTile;
  const bool real = threadIdx.x < kFusedRows * kTile && row < rows && rank < ranks;
#if __CUDA_ARCH__ >= 900
  __shared__ float parts[kMostSplits][kFusedRows * kTile];
  if (splits > 1) {
    if (real) cluster.map_shared_rank(parts[blockIdx.x], 0)[threadIdx.x] = value;
    cluster.sync();
    if (blockIdx.x > 0) return;
    for (int split = 1; split < splits && real; ++split) value += parts[split][threadIdx.x];
  }
#endif
  if (real) out[row][rank] = value;
}

struct Linear {
  Matrix<Bf16> out, in, weight, addend, up, rank_values;
  const Bf16 *bias, *gain;
  int rows, cols, depth, ranks;
  bool gated;
  float epsilon;

  /// A gated tile has 8 rows of the gate and the same 8 of up.
  __device__ int row_of(int i) const { return gated ? blockIdx.x * 8 + i % 8 + i / 8 * cols : blockIdx.x * kTile + i; }
};

template <bool kNorm>
__global__ void __launch_bounds__(kWarps* kWarp, 2) fused_linear(Linear op) {
  Product<kNorm> product;
  const int g = product.g;
  product.start(op.weight[op.row_of(g)], op.weight[op.row_of(g + 8)], op.depth, 0);
  if (threadIdx.x < kTile && op.ranks > 0) prefetch(op.up[op.row_of(threadIdx.x)], op.ranks * sizeof(Bf16));
  if (kNorm && blockIdx.x == 0 && threadIdx.x == 0) prefetch(op.gain, op.depth * sizeof(Bf16));
  await_inputs();

  // The adapter is a little more depth, which the last warps take, as they have the least of the rest.
  for (int first = (kWarps - 1 - product.warp) * 32; first < op.ranks; first += kWarps * 32) {
    const int k = first + 8 * product.t;
    const auto read = [&](const Bf16* row, bool real) { return real && k < op.ranks ? load_pairs(row + k) : Pairs{}; };
    product.add(read(op.up[op.row_of(g)], true), read(op.up[op.row_of(g + 8)], true),
                read(op.rank_values[g], g < op.rows));
  }
  product.run(g < op.rows ? op.in[g] : nullptr, op.gain, 1);

  auto [value, squares] = product.reduce();
  const int row = threadIdx.x / kTile, col = op.row_of(threadIdx.x % kTile);
  if (kNorm) value *= rsqrtf(squares / op.depth + op.epsilon);
  if (row < op.rows && op.bias != nullptr) value += static_cast<float>(op.bias[col]);
  if (row < op.rows && op.addend) value += static_cast<float>(op.addend[row][col]);
  if (op.gated) value *= sigmoid(value) * __shfl_down_sync(kAllLanes, value, kTile / 2);
  if (row < op.rows && col < op.cols) op.out[row][col] = value;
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
  with_activations(op.ranks.dtype, [&]<class T>() { keep_ranks<T>(context, op); });
}

void run_ranks(const Context& context, const Tensor& out, const Tensor& in, const Tensor& down, const Tensor& gain) {
  const unsigned splits =
      context.has_hopper_kernels ? std::min<unsigned>(blocks_for(in.cols, kWarps * kStep), kMostSplits) : 1;
  launch(context, gain ? project_ranks<true> : project_ranks<false>,
         {{splits, blocks_for(out.cols, kTile), blocks_for(out.rows, kFusedRows)}, kWarps * kWarp, 0, splits}, out, in,
         down, gain.row<Bf16>(), out.rows, out.cols, in.cols);
}

bool run_if_thin(const Context& context, const MatMul& op) {
  const bool thin = context.has_hopper_kernels && op.settled && op.form == Form::nt && op.out.dtype == DType::bf16 &&
                    op.out.rows <= 128 && op.out.cols <= 64 && op.out.cols % 8 == 0 && op.depth() % kStep == 0 &&
                    in_packs(8, op.a, op.b) && !op.addend && !op.bias && op.scale == 1;
  if (thin) run_ranks(context, op.out, op.a, op.b, {});
  return thin;
}

void run(const Context& context, const FusedLinear& op) {
  expect(can_fuse(context.target, op) && in_packs(op.down.rows, op.in, op.weight, op.down, op.up, op.norm_weight),
         "a product that can be fused");
  if (!op.packed.empty()) return run_packed(context, op);
  const Tensor ranks{context.workspace.data(), DType::bf16, op.in.rows, op.down.rows, op.down.rows};
  if (op.down) run_ranks(context, ranks, op.in, op.down, op.norm_weight);
  if (op.adapters.slots) run(context, KeepRanks{ranks, op.adapters});
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const Linear linear{op.out,
                      op.in,
                      op.weight,
                      op.addend,
                      op.up,
                      ranks,
                      op.bias.row<Bf16>(),
                      op.norm_weight.row<Bf16>(),
                      narrow(op.in.rows),
                      narrow(op.out.cols),
                      narrow(op.in.cols),
                      narrow(op.down.rows),
                      op.gated(),
                      op.epsilon};
  launch(context, op.norm_weight ? fused_linear<true> : fused_linear<false>,
         {blocks_for(op.weight.rows, kTile), kWarps * kWarp}, linear);
}

}  // namespace onefit::cuda
