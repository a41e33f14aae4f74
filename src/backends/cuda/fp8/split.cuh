// What the FP8 GEMMs that can split K share. A block has 128 rows of the weights, which are `mma`'s A operand, 16 to
// each of 8 warps, and some rows of the input, called tokens here. Its sums meet in shared memory.
#pragma once

#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/fp8/stack.cuh"

namespace onefit::cuda {

constexpr int kSplitWarps = 8;
constexpr int kSplitThreads = kSplitWarps * kWarp;

/// A block's sums for some tokens. The padding avoids bank conflicts.
template <int kTokens>
struct alignas(16) TokenSums {
  float at[kTokens][kFp8Tile + 4];

  /// From the warp's accumulators for those tokens.
  __device__ __forceinline__ void store(const Floats<4>* acc) {
    const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) at[i / 4 * 8 + lane % 4 * 2 + i % 2][row + i / 2 % 2 * 8] = acc[i / 4][i % 4];
  }
};

template <class T>
struct SplitGemm {
  Fp8Stack weights;
  Matrix<T> out, addend, ranks, lora_b;
  Matrix<float> in_scales, squares;
  const T* bias;
  int tokens, cols, rank, rank_cols, square_cols, splits;
  float epsilon;
  bool gated;
  Activation function;

  SplitGemm(const Fp8Gemm& gemm, int64_t splits)
      : weights(gemm.weights),
        out(gemm.out),
        addend(gemm.addend),
        ranks(gemm.ranks),
        lora_b(gemm.lora_b),
        in_scales(gemm.in_scales),
        squares(gemm.squares),
        bias(gemm.bias.row<T>()),
        tokens(narrow(gemm.out.rows)),
        cols(narrow(gemm.out.cols)),
        rank(narrow(gemm.lora_b.cols)),
        rank_cols(narrow(gemm.ranks.cols)),
        square_cols(narrow(gemm.squares.cols)),
        splits(narrow(splits)),
        epsilon(gemm.epsilon),
        gated(gemm.gated),
        function(gemm.function) {}

  /// The first group of columns of that split of K.
  __device__ int first_group(int split) const { return split * weights.groups / splits; }

  /// The i-th weight row of a tile. A gated tile has 64 rows of the gate and the same of up. Rows past the last wrap
  /// around, and are not stored.
  __device__ int row_of(int tile, int i) const {
    constexpr int kHalf = kFp8Tile / 2;
    const int row = gated ? tile * kHalf + i % kHalf + i / kHalf * cols : tile * kFp8Tile + i;
    return row < weights.rows ? row : row - weights.rows;
  }

  /// What a token's sums are multiplied by.
  __device__ float inverse_rms(int token) const {
    if (!squares || token >= tokens) return 1;
    float sum = 0;
    for (int i = 0; i < square_cols; ++i) sum += squares[token][i];
    return rsqrtf(sum / weights.cols + epsilon);
  }

  /// LoRA's ranks extend K a little, and the splits share them. The lane has weight rows `row` and `row` + 8.
  template <int kCount>
  __device__ __forceinline__ void add_lora(Floats<4> (&acc)[kCount], int row, int first_token, int split) const {
    const int g = threadIdx.x % kWarp / 4;
#pragma unroll 1
    for (int first = 32 * split; first < rank_cols; first += 32 * splits) {
      const int k = first + threadIdx.x % 4 * 8;
      const bool real = k < rank_cols;
      const Pairs upper = load_pairs_if(real, lora_b[row] + k % rank);
      const Pairs lower = load_pairs_if(real, lora_b[row + 8] + k % rank);
      constexpr int kAtOnce = kCount < 8 ? kCount : 8;
#pragma unroll
      for (int j = 0; j < kCount; j += kAtOnce) {
        Pairs x[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int token = first_token + 8 * (j + i) + g;
          x[i] = load_pairs_if(real && token < tokens, ranks[token] + k);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) mma<T>(acc[j + i], upper, lower, x[i]);
      }
    }
  }

  /// A warp finishes one token of a tile. `sums(first)` gives the four for the tile's weight rows from there on.
  template <class Sums>
  __device__ __forceinline__ void finish(int tile, int token, float factor, const Sums& sums) const {
    const int own = threadIdx.x % kWarp * 4, col = row_of(tile, own);
    const bool stores = gated ? own < kFp8Tile / 2 && col < cols : tile * kFp8Tile + own < cols;
    const Pack<T, 4> shift = bias != nullptr ? load_raw<4>(bias + col) : Pack<T, 4>{};
    const Pack<T, 4> old = addend && stores ? load_raw<4>(addend[token] + col) : Pack<T, 4>{};
    Floats<4> values = sums(own);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = values[i] * factor + static_cast<float>(shift[i]) + static_cast<float>(old[i]);
      if (gated) values[i] = activated(values[i], function) * __shfl_down_sync(kFullMask, values[i], kWarp / 2);
    }
    if (stores) store(out[token] + col, values);
  }
};

/// acc += sums, scaled by a lane's two weight rows and two tokens.
__device__ __forceinline__ void promote(Floats<4>& acc, const float* sums, float2 rows, float2 tokens) {
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += sums[i] * ((i < 2 ? rows.x : rows.y) * (i % 2 == 0 ? tokens.x : tokens.y));
}

}  // namespace onefit::cuda
