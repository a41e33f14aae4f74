// The two other shapes of grouped GEMM that training needs: LoRA's ranks, and the sums over each expert's rows that
// are the gradients of its matrices.
#include "backends/cuda/moe/grouped.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

constexpr int kNarrowRows = 64;
constexpr int kNarrowCols = 16;
constexpr int kNarrowThreads = kNarrowRows / 16 * kWarp;
constexpr int kNarrowStepK = 128;
constexpr int kNarrowStages = 3;

struct NarrowStage {
  Tile<kNarrowRows, kNarrowStepK> a;
  Tile<kNarrowCols, kNarrowStepK> b;
};

/// Only the inputs' bytes take time, so each copy of a warp takes whole cache lines.
template <class T>
__global__ void __launch_bounds__(kNarrowThreads) narrow_gemm(const __grid_constant__ GroupedArguments<T> op) {
  if (!kIsCompiled<T>) return;
  constexpr int kChunks = kNarrowStepK / 8, kRowsAtOnce = kNarrowThreads / kChunks;
  auto& stages = shared_as<NarrowStage[kNarrowStages]>();
  const int across = (op.size_n + kNarrowCols - 1) / kNarrowCols, first_col = blockIdx.x % across * kNarrowCols;
  pdl_wait();
  const RowTile tile = tile_in_slot<kNarrowRows>(op.order, blockIdx.x / across);
  if (tile.rows() <= 0) return;
  const int own_row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks, warp_row = threadIdx.x / kWarp * 16;
  int sources[kNarrowRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < kNarrowRows / kRowsAtOnce; ++i)
    sources[i] = op.a.index(op.order, min(tile.begin + own_row + i * kRowsAtOnce, tile.end - 1));
  const T* matrix = reinterpret_cast<const T*>(op.b.find(tile.expert).values);
  const auto fetch = [&](int step) {
    NarrowStage& stage = stages[step % kNarrowStages];
    const int k = step * kNarrowStepK + 8 * chunk, col = min(k, op.size_k - 8);
#pragma unroll
    for (int i = 0; i < kNarrowRows / kRowsAtOnce && step * kNarrowStepK < op.size_k; ++i) {
      const int row = own_row + i * kRowsAtOnce;
      copy_async(stage.a.chunk(row, chunk), op.a.matrix[sources[i]] + col, k < op.size_k && row < tile.rows());
      if (i < kNarrowCols / kRowsAtOnce)
        copy_async(stage.b.chunk(row, chunk), matrix + min(first_col + row, op.size_n - 1) * op.size_k + col,
                   k < op.size_k);
    }
    commit_copies();
  };
  for (int step = 0; step < kNarrowStages - 1; ++step) fetch(step);
  WarpTile<16, kNarrowCols> acc;
#pragma unroll 1
  for (int step = 0; step * kNarrowStepK < op.size_k; ++step) {
    wait_for_groups<kNarrowStages - 2>();
    __syncthreads();
    fetch(step + kNarrowStages - 1);
    const NarrowStage& stage = stages[step % kNarrowStages];
    acc.add_gemm<T, kNarrowStepK>([&](int m, int k) { return stage.a.load_a<Major::k>(warp_row + m, k); },
                                  [&](int n, int k) { return stage.b.load_b<Major::k>(n, k); });
  }
  acc.for_pairs([&](float even, float odd, int m, int n) {
    const int row = tile.begin + warp_row + lane_row() + m, col = first_col + lane_col() + n;
    if (row < tile.end && col < op.size_n) store<2>(op.out[row] + col, {even, odd});
  });
}

constexpr int kThreads = 8 * kWarp;
constexpr int kOuterCols = 128;
constexpr int kStepRows = 64;

template <int kRows>
struct OuterStage {
  Tile<kStepRows, kRows> left;
  Tile<kStepRows, kOuterCols> right;
};

/// A block has a tile of one expert's gradient, and goes through all that expert's rows.
template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 128 ? 2 : 4)
    outer_product(const __grid_constant__ OuterArguments<T> op) {
  if (!kIsCompiled<T>) return;
  constexpr int kWarpRows = kRows == 128 ? 64 : kRows, kWarpCols = kOuterCols / 8 * (kRows / kWarpRows);
  const int warp = threadIdx.x / kWarp, across = kOuterCols / kWarpCols;
  const int warp_row = warp / across * kWarpRows, warp_col = warp % across * kWarpCols;
  const int expert = blockIdx.z, first_m = blockIdx.y * kRows, first_n = blockIdx.x * kOuterCols;
  auto& stages = shared_as<OuterStage<kRows>[2]>();
  pdl_wait();
  const int begin = op.order.offsets[expert], rows = op.order.offsets[expert + 1] - begin;
  if (rows == 0 && op.add) return;
  WarpTile<kWarpRows, kWarpCols> acc;
  for (int next = 0; next < rows + kStepRows; next += kStepRows) {
    const auto fill = [&](auto& tile, const RowSource<T>& source, int first) {
      tile.template fill<kThreads>([&](int row) { return source.find(op.order, begin + next + row) + first; },
                                   rows - next, source.cols - first);
    };
    if (next < rows) {
      fill(stages[next / kStepRows % 2].right, op.right, first_n);
      fill(stages[next / kStepRows % 2].left, op.left, first_m);
    }
    if (next > 0) {
      const OuterStage<kRows>& stage = stages[1 - next / kStepRows % 2];
      acc.template add_gemm<T, kStepRows>(
          [&](int m, int k) { return stage.left.template load_a<Major::mn>(warp_row + m, k); },
          [&](int n, int k) { return stage.right.template load_b<Major::mn>(warp_col + n, k); });
    }
    wait_for_copies();
    __syncthreads();
  }
  // Reductions need no reply, so none waits for another. Each element still has one writer.
  acc.for_pairs([&](float even, float odd, int m, int n) {
    const int row = first_m + warp_row + lane_row() + m, col = first_n + warp_col + lane_col() + n;
    if (row >= op.left.cols || col >= op.right.cols) return;
    float* to = op.out[int64_t{expert} * op.left.cols + row] + col;
    const Floats<2> values{op.scale * even, op.scale * odd};
    op.add ? atomic_add(to, values) : store_raw(to, values);
  });
}

template <class T, int kRows>
void launch_outer_product(const Context& context, const GroupedOuterProduct& op) {
  const dim3 blocks(blocks_for(op.out.cols, kOuterCols), blocks_for(op.left.tensor.cols, kRows), op.order.experts);
  launch(context, outer_product<T, kRows>, {blocks, kThreads, 2 * sizeof(OuterStage<kRows>)}, op);
}

}  // namespace

void run_narrow(const Context& context, const GroupedGemm& op) {
  const Grid grid{tile_slots(op.order, kNarrowRows) * blocks_for(op.n(), kNarrowCols), kNarrowThreads,
                  kNarrowStages * sizeof(NarrowStage)};
  with_16_bits(op.out.dtype, [&]<class T>() { launch(context, narrow_gemm<T>, grid, op); });
}

void run_mma(const Context& context, const GroupedOuterProduct& op) {
  with_16_bits(op.left.tensor.dtype, [&]<class T>() {
    op.left.tensor.cols <= 64 ? launch_outer_product<T, 32>(context, op) : launch_outer_product<T, 128>(context, op);
  });
}

}  // namespace onefit::cuda
