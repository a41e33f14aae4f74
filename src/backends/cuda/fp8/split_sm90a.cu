// Hopper's FP8 GEMM for decoding and short prefills, where the weights' bytes set the time.
//
// The blocks of a cluster split K, and read each other's sums. A producer warp fills the pipeline with weights while
// the kernels before it still run, and two blocks fit on an SM, so the memory stays busy from one GEMM to the next.
#include <cooperative_groups.h>

#include "backends/cuda/fp8/split.cuh"
#include "backends/cuda/fp8/wgmma_fp8.cuh"

namespace onefit::cuda {
namespace {

template <int kTokens>
struct Shared {
  static constexpr int kStages = kTokens == 64 ? 4 : 6;

  struct Stage {
    Panel weights[2];
    Pairs codes[kTokens][8];  // the first rows of a panel

    __device__ Panel& tokens() { return *reinterpret_cast<Panel*>(codes); }
  };

  union {
    Stage stages[kStages];
    TokenSums<kTokens> sums;
  };
  float2 scales[kStages][kTokens / 2];
  float factors[kTokens];
  Mbarrier is_full[kStages], is_empty[kStages];
};

/// Blocks along x split K, those along y the tokens, and those along z the weight rows.
template <int kTokens>
__device__ __forceinline__ void produce(Shared<kTokens>& shared, const Fp8Maps& maps, const SplitGemm<Bf16>& op) {
  constexpr int kStages = Shared<kTokens>::kStages;
  const int first = op.first_group(blockIdx.x), steps = op.first_group(blockIdx.x + 1) - first;
  const int first_token = blockIdx.y * kTokens;
  const Fp8Stack::Place places[] = {op.weights.find(op.row_of(blockIdx.z, 0)),
                                    op.weights.find(op.row_of(blockIdx.z, kPanelCols))};
  const auto load_weights = [&](int step) {
    Mbarrier& barrier = shared.is_full[step % kStages];
    barrier.arrive_expect_tx(sizeof(shared.stages[0]) + sizeof(shared.scales[0]));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared.stages[step % kStages].weights[i].tma_load(maps.weights[places[i].slice], places[i].row,
                                                        (first + step) * kPanelCols, barrier);
    }
  };
  for (int step = 0; step < min(steps, kStages); ++step) load_weights(step);
  pdl_wait();
  for (int step = 0; step < steps; ++step) {
    const int stage = step % kStages;
    if (step >= kStages) {
      shared.is_empty[stage].wait(step / kStages - 1);
      load_weights(step);
      fence_proxy_async();
    }
    shared.stages[stage].tokens().tma_load(maps.in, first_token, (first + step) * kPanelCols, shared.is_full[stage]);
    bulk_copy(shared.scales[stage], op.in_scales[first + step] + first_token, sizeof(shared.scales[0]),
              shared.is_full[stage]);
  }
}

template <int kTokens>
__device__ __forceinline__ void consume(Floats<4> (&acc)[kTokens / 8], Shared<kTokens>& shared,
                                        const SplitGemm<Bf16>& op) {
  constexpr int kStages = Shared<kTokens>::kStages;
  const Fp8Stack& weights = op.weights;
  const int first = op.first_group(blockIdx.x), end = op.first_group(blockIdx.x + 1), side = warpgroup();
  const int row = op.row_of(blockIdx.z, threadIdx.x / kWarp * 16 + lane_row());
  const float *upper = weights.scales_of(weights.find(row)), *lower = weights.scales_of(weights.find(row + 8));
  float2 next{weights.scale(upper, first), weights.scale(lower, first)};
  if (const int own = row + threadIdx.x % 2 * 8; threadIdx.x % 4 < 2 && blockIdx.y == 0) {
    if (32 * blockIdx.x < op.rank_cols) prefetch_l2(op.lora_b[own], op.rank * sizeof(Bf16));
  }
  pdl_wait();
  const float factor = threadIdx.x < kTokens ? op.inverse_rms(blockIdx.y * kTokens + threadIdx.x) : 0;
  RingPosition<kStages> ring;
  Accumulator<kTokens> sums;
  for (int group = first; group < end; ++group, ++ring) {
    const float2 rows = next;
    if (weights.has_block_scales && group + 1 < end) next.x = next.y = upper[group + 1];
    shared.is_full[ring.stage].wait(ring.phase);
    start_group(sums, shared.stages[ring.stage].weights[side], shared.stages[ring.stage].tokens());
    wgmma_wait(sums);
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j)
      promote(acc[j], &sums[4 * j], rows, shared.scales[ring.stage][4 * j + threadIdx.x % 4]);
    shared.is_empty[ring.stage].warp_arrives();
    // While the stages that were filled ahead fill again.
    if (group + 1 == min(first + kStages, end)) op.add_lora(acc, row, blockIdx.y * kTokens, blockIdx.x);
  }
  if (threadIdx.x < kTokens) shared.factors[threadIdx.x] = factor;
}

template <int kTokens>
__global__ void __launch_bounds__(kSplitThreads + kWarp, kTokens <= 64 ? 2 : 1)
    fp8_split_gemm(const __grid_constant__ Fp8Maps maps, const __grid_constant__ SplitGemm<Bf16> op) {
  auto& shared = shared_as<Shared<kTokens>>();
  if (threadIdx.x < Shared<kTokens>::kStages)
    shared.is_full[threadIdx.x].init(1), shared.is_empty[threadIdx.x].init(kSplitWarps);
  __syncthreads();
  const int warp = uniform(threadIdx.x / kWarp);
  Floats<4> acc[kTokens / 8] = {};
  if (warp < kSplitWarps) {
    consume(acc, shared, op);
  } else {
    if (threadIdx.x == kSplitThreads) produce(shared, maps, op);
    __syncwarp();
    pdl_wait();
  }
  __syncthreads();  // the sums take the stages' place
  if (warp < kSplitWarps) shared.sums.store(acc);
  const auto cluster = cooperative_groups::this_cluster();
  op.splits > 1 ? cluster.sync() : __syncthreads();
  const int first_token = blockIdx.y * kTokens, tokens = min(kTokens, op.tokens - first_token);
#pragma unroll 2
  for (int token = warp * op.splits + blockIdx.x; token < tokens; token += (kSplitWarps + 1) * op.splits) {
    op.finish(blockIdx.z, first_token + token, shared.factors[token], [&](int own) {
      float* at = &shared.sums.at[token][own];
      if (op.splits == 1) return load<4>(at);
      Floats<4> total{};
#pragma unroll 4
      for (int split = 0; split < op.splits; ++split) {
        const Floats<4> part = load<4>(cluster.map_shared_rank(at, split));
        for (int i = 0; i < 4; ++i) total[i] += part[i];
      }
      return total;
    });
  }
  if (op.splits > 1) cluster_arrive(), cluster_wait();  // the others may still read this block's sums
}

template <int kTokens>
void launch_split(const Context& context, const Fp8Gemm& gemm) {
  const unsigned tiles_m = blocks_for(gemm.out.rows, kTokens);
  const unsigned tiles_n = blocks_for(gemm.out.cols, gemm.gated ? kFp8Tile / 2 : kFp8Tile);
  const auto splits = static_cast<unsigned>(fp8_splits(tiles_m * tiles_n, gemm.k(), context.target));
  launch(context, fp8_split_gemm<kTokens>,
         {{splits, tiles_m, tiles_n}, kSplitThreads + kWarp, sizeof(Shared<kTokens>), splits}, Fp8Maps(gemm, kTokens),
         SplitGemm<Bf16>(gemm, splits));
}

}  // namespace

void run_split_sm90a(const Context& context, const Fp8Gemm& gemm) {
  const int64_t rows = gemm.out.rows;
  (rows <= 16 ? launch_split<16> : rows <= 64 ? launch_split<64> : launch_split<128>)(context, gemm);
}

}  // namespace onefit::cuda
