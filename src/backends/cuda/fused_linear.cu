// A linear module for a handful of rows. A block takes 16 rows of the weights, and its warps share their depth.
//
// Weights go from memory straight into the tensor cores' registers: a product does not care in which order its depth is
// taken, as long as both sides follow the same one. The norm's gain is applied to the inputs as they are read, and its
// divisor to the result. LoRA's `down` is more rows of weights, taken by the first blocks, whose results the others
// wait for at their very end.
#include "backends/cuda/device.cuh"
#include "ops/workspace.h"

namespace onefit::cuda {
namespace {

constexpr int kTile = 16;
constexpr int kWarps = 16;
constexpr int kStep = 64;  // of the depth: a cache line of each row

struct Linear {
  Matrix<Bf16> out, in, weight, addend, down, up;
  const Bf16 *bias, *gain;
  int rows, cols, depth, ranks, rank_blocks;
  bool gated;
  float epsilon;
  float* rank_values;  // [rows, ranks]
  unsigned *made, *taken;

  Linear(const Context& context, const FusedLinear& op)
      : out(op.out),
        in(op.in),
        weight(op.weight),
        addend(op.addend),
        down(op.down),
        up(op.up),
        bias(op.bias.row<Bf16>()),
        gain(op.norm_weight.row<Bf16>()),
        rows(op.in.rows),
        cols(op.out.cols),
        depth(op.in.cols),
        ranks(op.down.rows),
        rank_blocks(ceil_div(ranks, kTile)),
        gated(op.gated()),
        epsilon(op.epsilon),
        rank_values(context.scratch<float>()),
        made(context.counters),
        taken(context.counters + kWarp) {}

  __device__ bool makes_ranks() const { return blockIdx.x < rank_blocks; }

  /// Of `down` or of `weight`. A gated tile has 8 rows of the gate and the same 8 of up.
  __device__ int row_of(int i) const {
    if (makes_ranks()) return min(blockIdx.x * kTile + i, ranks - 1);
    const int tile = blockIdx.x - rank_blocks;
    return gated ? tile * 8 + i % 8 + i / 8 * cols : tile * kTile + i;
  }

  __device__ const Bf16* weights_of(int i) const { return makes_ranks() ? down[row_of(i)] : weight[row_of(i)]; }
};

/// Weights are read once, and must not push the inputs out of the L1 cache.
__device__ __forceinline__ Pairs stream_pairs(const Bf16* from) {
  Pairs pairs;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "l"(from));
  return pairs;
}

/// Adds the inputs' squares to `squares`, and applies the gain.
__device__ __forceinline__ void weigh(Pairs& inputs, const Pairs& gain, float& squares) {
  for (int i = 0; i < 4; ++i) {
    const auto pair = same_bits<__nv_bfloat162>(inputs[i]);
    const float2 wide = __bfloat1622float2(pair);
    squares += wide.x * wide.x + wide.y * wide.y;
    inputs[i] = same_bits<uint32_t>(__hmul2(pair, same_bits<__nv_bfloat162>(gain[i])));
  }
}

/// Waits for the ranks, and gives the adapter's share of one output. The last block to come clears the count.
__device__ float adapter_term(const Linear& op, int row, int weight_row) {
  if (threadIdx.x == 0) {
    while (*static_cast<volatile unsigned*>(op.made) < op.rank_blocks) {
    }
    __threadfence();
  }
  __syncthreads();
  const unsigned last = gridDim.x - op.rank_blocks - 1;
  if (threadIdx.x == blockDim.x - 1 && atomicInc(op.taken, last) == last) *op.made = 0;
  float sum = 0;
#pragma unroll 2
  for (int rank = 0; rank < op.ranks && row < op.rows; rank += 8) {
    const Floats<8> up = load<8>(op.up[weight_row] + rank);
    const auto* values = reinterpret_cast<const float4*>(op.rank_values + row * op.ranks + rank);
    const float4 low = __ldcg(values), high = __ldcg(values + 1);
    sum += up[0] * low.x + up[1] * low.y + up[2] * low.z + up[3] * low.w + up[4] * high.x + up[5] * high.y +
           up[6] * high.z + up[7] * high.w;
  }
  return sum;
}

/// A thread has the product of one input row and one row of the tile.
__device__ void finish(const Linear& op, int row, int col, float value) {
  const bool real = row < op.rows;
  if (op.makes_ranks()) {
    if (real) op.rank_values[row * op.ranks + col] = value;
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence();
    atomicAdd(op.made, 1);
    return;
  }
  if (real && op.bias != nullptr) value += static_cast<float>(op.bias[col]);
  if (real && op.addend) value += static_cast<float>(op.addend[row][col]);
  if (op.ranks > 0) value += adapter_term(op, row, col);
  if (op.gated) value *= sigmoid(value) * __shfl_down_sync(kAllLanes, value, kTile / 2);
  if (real && col < op.cols) op.out[row][col] = value;
}

template <bool kNorm>
__global__ void __launch_bounds__(kWarps* kWarp, 2) fused_linear(Linear op) {
  __shared__ float parts[kWarps][kFusedRows][kTile + 1];  // and each row's sum of squares
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const Bf16 *const upper = op.weights_of(g), *const lower = op.weights_of(g + 8);
  Pairs weights[2][2];
  const auto fetch = [&](int k) {
    for (int half = 0; half < 2 && k < op.depth; ++half) {
      weights[half][0] = stream_pairs(upper + k + 32 * half);
      weights[half][1] = stream_pairs(lower + k + 32 * half);
    }
  };
  const int first = warp * kStep + 8 * t;
  fetch(first);
  if (threadIdx.x < kTile && op.ranks > 0 && !op.makes_ranks())
    prefetch(op.up[op.row_of(threadIdx.x)], op.ranks * sizeof(Bf16));
  if (kNorm && blockIdx.x == 0 && threadIdx.x == 0) prefetch(op.gain, op.depth * sizeof(Bf16));
  await_inputs();

  Floats<4> sums{};
  float squares = 0;
  for (int k = first; k < op.depth; k += kWarps * kStep) {
    Pairs inputs[2], gains[2];
    for (int half = 0; half < 2; ++half) {
      if (kNorm) gains[half] = load_pairs(op.gain + k + 32 * half);
      inputs[half] = g < op.rows ? load_pairs(op.in[g] + k + 32 * half) : Pairs{};
    }
    for (int half = 0; half < 2; ++half) {
      Pairs& x = inputs[half];
      if (kNorm) weigh(x, gains[half], squares);
      const auto& [above, below] = weights[half];
      mma(sums, above[0], below[0], above[1], below[1], x[0], x[1]);
      mma(sums, above[2], below[2], above[3], below[3], x[2], x[3]);
    }
    fetch(k + kWarps * kStep);
  }

  for (int j = 0; j < 4; ++j) parts[warp][2 * t + j % 2][g + j / 2 * 8] = sums[j];
  squares = across_lanes<4>(squares);
  if (t == 0) parts[warp][g][kTile] = squares;
  __syncthreads();
  const int row = threadIdx.x / kTile, i = threadIdx.x % kTile;
  float value = squares = 0;
  for (int w = 0; w < kWarps && row < op.rows; ++w) {
    value += parts[w][row][i];
    squares += parts[w][row][kTile];
  }
  finish(op, row, op.row_of(i), kNorm ? value * rsqrtf(squares / op.depth + op.epsilon) : value);
}

}  // namespace

void run(const Context& context, const FusedLinear& op) {
  expect(can_fuse(context.target, op) && in_packs(8, op.in, op.weight, op.down, op.up, op.norm_weight),
         "a product that can be fused");
  const Linear linear(context, op);
  launch(context, op.norm_weight ? fused_linear<true> : fused_linear<false>,
         {linear.rank_blocks + blocks_for(op.weight.rows, kTile), kWarps * kWarp}, linear);
}

}  // namespace onefit::cuda
