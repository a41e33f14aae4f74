// Grouped GEMMs without tensor cores, for any dtype and width.
#include "backends/cuda/moe/grouped.cuh"

namespace onefit::cuda {
namespace {

constexpr int kSide = 32;  // of a tile
constexpr int kWarps = 8;
constexpr int kOwnRows = kSide / kWarps;

/// A thread's share of a tile: its lane's column, in every `kWarps`-th row from its warp's on.
struct TileSums {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  float sums[kOwnRows] = {};

  /// += the sum over k of a(m, k) b(n, k).
  template <class A, class B>
  __device__ void add_gemm(int size_k, const A& a, const B& b) {
    __shared__ float left[kSide][kSide], right[kSide][kSide + 1];
    for (int first = 0; first < size_k; first += kSide) {
      __syncthreads();
      for (int i = warp; i < kSide; i += kWarps) {
        left[i][lane] = first + lane < size_k ? a(i, first + lane) : 0.F;
        right[i][lane] = first + lane < size_k ? b(i, first + lane) : 0.F;
      }
      __syncthreads();
      for (int k = 0; k < kSide; ++k) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) sums[i] += left[warp + i * kWarps][k] * right[lane][k];
      }
    }
  }
};

template <class T>
__global__ void generic_grouped_gemm(const __grid_constant__ GroupedArguments<T> op, bool transposed) {
  pdl_wait();
  const RowTile tile = tile_in_slot<kSide>(op.order, blockIdx.x);
  if (tile.rows() <= 0) return;
  const ExpertBytes expert = op.b.find(tile.expert);
  const auto row_of = [&](int m) { return min(tile.begin + m, tile.end - 1); };
  const auto col_of = [&](int n) { return min(static_cast<int>(blockIdx.y) * kSide + n, op.size_n - 1); };
  TileSums own;
  own.add_gemm(
      op.size_k + op.rank,
      [&](int m, int k) -> float {
        return k < op.size_k ? op.a.find(op.order, row_of(m))[k] : op.ranks[row_of(m)][k - op.size_k];
      },
      [&](int n, int k) -> float {
        if (k >= op.size_k) return op.lora[tile.expert * op.rank + k - op.size_k][col_of(n)];
        return op.b.value(expert, transposed ? col_of(n) : k, transposed ? k : col_of(n));
      });
  const int col = blockIdx.y * kSide + own.lane;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = tile.begin + own.warp + i * kWarps;
    if (row < tile.end && col < op.size_n)
      op.out[row][col] = own.sums[i] + (op.bias ? static_cast<float>(op.bias[tile.expert][col]) : 0);
  }
}

template <class T>
__global__ void generic_outer_product(const __grid_constant__ OuterArguments<T> op) {
  pdl_wait();
  const int expert = blockIdx.z, begin = op.order.offsets[expert];
  const int first_m = blockIdx.y * kSide, first_n = blockIdx.x * kSide;
  TileSums own;
  own.add_gemm(
      op.order.offsets[expert + 1] - begin,
      [&](int m, int k) -> float { return op.left.find(op.order, begin + k)[min(first_m + m, op.left.cols - 1)]; },
      [&](int n, int k) -> float { return op.right.find(op.order, begin + k)[min(first_n + n, op.right.cols - 1)]; });
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = first_m + own.warp + i * kWarps, col = first_n + own.lane;
    if (row >= op.left.cols || col >= op.right.cols) return;
    float& to = op.out[int64_t{expert} * op.left.cols + row][col];
    to = (op.add ? to : 0) + op.scale * own.sums[i];
  }
}

}  // namespace

void run_generic(const Context& context, const GroupedGemm& op) {
  with_compute_dtype(op.out.dtype, [&]<class T>() {
    launch(context, generic_grouped_gemm<T>, {{tile_slots(op.order, kSide), blocks_for(op.n(), kSide)}, kWarps * kWarp},
           op, op.form == Form::nt);
  });
}

void run_generic(const Context& context, const GroupedOuterProduct& op) {
  const dim3 blocks(blocks_for(op.out.cols, kSide), blocks_for(op.left.tensor.cols, kSide), op.order.experts);
  with_compute_dtype(op.left.tensor.dtype, [&]<class T>() {
    launch(context, generic_outer_product<T>, {blocks, kWarps * kWarp}, op);
  });
}

}  // namespace onefit::cuda
