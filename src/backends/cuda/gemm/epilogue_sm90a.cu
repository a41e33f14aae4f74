// A persistent, warp-specialised GEMM for Hopper, whose epilogue is RoPE, a GLU, its backward pass or a store.
//
// A block stays on its SM and works through tiles of 128 x 256. A producer warp issues TMA loads, two consumer
// warpgroups run wgmma, and three epilogue warps take each rounded tile from shared memory, half at a time, during the
// next mainloop. The two blocks of a cluster have the same columns, and each multicasts half of their weights.
#include "backends/cuda/gemm/epilogues.cuh"
#include "backends/cuda/gemm/gemm.h"

namespace onefit::cuda {
namespace {

constexpr int kStages = 4;

struct Stage {
  Panel a[2], b[4];
};

struct Shared {
  Stage stages[kStages];
  Half half;
  Mbarrier is_full[kStages], is_empty[kStages], half_is_full, half_is_empty;
};

template <class Epilogue>
__device__ __forceinline__ void producer(Shared& shared, const TileScheduler& tiles, const CUtensorMap& a,
                                         const CUtensorMap& b, const Epilogue& epilogue) {
  const int side = blockIdx.x % 2;
  unsigned count = 0;
  tiles.for_own([&](int row, int index) {
    for (int k = 0; k < tiles.tiles_k * kPanelCols; k += kPanelCols, ++count) {
      Stage& stage = shared.stages[count % kStages];
      Mbarrier& barrier = shared.is_full[count % kStages];
      shared.is_empty[count % kStages].wait(count / kStages - 1);
      barrier.arrive_expect_tx(sizeof(Stage));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int col = epilogue.first_col(index + side, i);
        stage.a[i].tma_load(a, row + i * kPanelCols, k, barrier);
        stage.b[2 * side + i].tma_multicast(b, Epilogue::kMnMajor ? k : col, Epilogue::kMnMajor ? col : k, barrier);
      }
    }
  });
}

/// A tile's second half waits in registers until the next tile is half done.
template <bool kMnMajor>
__device__ __forceinline__ void mainloop(Shared& shared, const TileScheduler& tiles, int side) {
  Pairs held[8];
  int halves = 0;
  const auto hand_over = [&] {
    shared.half_is_empty.wait(halves++ - 1);
#pragma unroll
    for (int step = 0; step < 8; ++step) shared.half.panels[step / 4][side].store(step % 4, held[step]);
    shared.half_is_full.warp_arrives();
  };
  const auto release = [&](unsigned count) {
    if (threadIdx.x % kWarp < 2) shared.is_empty[count % kStages].arrive_in(threadIdx.x % kWarp);
  };
  unsigned count = 0;
  tiles.for_own([&](int /*row*/, int /*index*/) {
    Accumulator<256> acc;
    for (int step = 0; step < tiles.tiles_k; ++step, ++count) {
      const Stage& stage = shared.stages[count % kStages];
      shared.is_full[count % kStages].wait(count / kStages);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wgmma<kMnMajor>(acc, stage.a[side].k_major(i), kMnMajor ? stage.b[0].mn_major(i) : stage.b[0].k_major(i),
                        step > 0 || i > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(count - 1);
      if (step == tiles.tiles_k / 2 && halves > 0) hand_over();
    }
    wgmma_wait(acc);
    release(count - 1);
#pragma unroll
    for (int step = 0; step < 8; ++step) held[step] = acc.rounded(step);
    hand_over();
#pragma unroll
    for (int step = 0; step < 8; ++step) held[step] = acc.rounded(8 + step);
  });
  hand_over();
}

template <class Epilogue>
__device__ __forceinline__ void run_epilogue(Shared& shared, const TileScheduler& tiles, const Epilogue& epilogue) {
  int halves = 0;
  tiles.for_own([&](int row, int first) {
#pragma unroll 1
    for (int index = first; index < first + 2; ++index) {
      shared.half_is_full.wait(halves++);
      epilogue.finish(shared.half, row, index);
      shared.half_is_empty.warp_arrives();
    }
  });
}

template <class Epilogue>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    gemm_with_epilogue(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                       TileScheduler tiles, Epilogue epilogue) {
  Shared& shared = shared_as<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i) shared.is_full[i].init(1), shared.is_empty[i].init(16);
    shared.half_is_full.init(8);
    shared.half_is_empty.init(Half::kThreads / kWarp);
  }
  cluster_arrive();
  cluster_wait();
  pdl_wait();
  if (const int role = warpgroup(); role == 0) {
    setmaxnreg_dec<120>();
    if (threadIdx.x < Half::kThreads) run_epilogue(shared, tiles, epilogue);
    if (threadIdx.x == Half::kThreads) producer(shared, tiles, a, b, epilogue);
    __syncwarp();
  } else {
    setmaxnreg_inc<192>();
    mainloop<Epilogue::kMnMajor>(shared, tiles, role - 1);
  }
  cluster_arrive();
  cluster_wait();  // the other block may still arrive at this one's barriers
}

template <class Epilogue>
void launch_gemm(const Context& context, const MatMul& gemm, const Epilogue& epilogue) {
  const int clusters = context.target.processors / 2;
  const TileScheduler tiles{narrow(ceil_div(epilogue.rows, kClusterRows)),
                            narrow(ceil_div(epilogue.cols, 2 * Epilogue::kHalfCols)),
                            narrow(ceil_div(gemm.k(), kPanelCols))};
  const int count = tiles.tiles_m * tiles.tiles_n;
  const unsigned busy = blocks_for(count, ceil_div(count, clusters));  // more would end no sooner
  launch(context, gemm_with_epilogue<Epilogue>, {2 * busy, 3 * kWarpgroupThreads, sizeof(Shared), 2},
         tensor_map(gemm.a), tensor_map(gemm.b), tiles, epilogue);
}

}  // namespace

void run_sm90a(const Context& context, const MatMul& op) {
  launch_gemm(context, op, StoreEpilogue{op.out, narrow(op.out.rows), narrow(op.out.cols)});
}

void run_sm90a(const Context& context, const GemmEpilogue<Activate>& op) {
  const Tensor& out = op.epilogue.out;
  const Tensor kept = op.keeps_output ? op.epilogue.in : Tensor{};
  with_fused_glu(op.epilogue.function, [&]<Activation kFunction>() {
    launch_gemm(context, op.gemm, GluEpilogue<kFunction>{kept, out, narrow(out.rows), narrow(out.cols)});
  });
}

void run_sm90a(const Context& context, const GemmEpilogue<ActivateBackward>& op) {
  const Tensor& d_out = op.epilogue.d_out;
  with_fused_glu(op.epilogue.function, [&]<Activation kFunction>() {
    const auto launch_with = [&]<bool kAdds>() {
      launch_gemm(context, op.gemm,
                  GluBackwardEpilogue<kFunction, kAdds>{op.epilogue.in, narrow(d_out.rows), narrow(d_out.cols),
                                                        op.gemm.addend});
    };
    op.gemm.addend ? launch_with.template operator()<true>() : launch_with.template operator()<false>();
  });
}

void run_sm90a(const Context& context, const GemmEpilogue<Rope>& op) {
  const Rope& rope = op.epilogue;
  const Heads& heads = rope.heads;
  launch_gemm(context, op.gemm,
              RopeEpilogue{{rope.out, narrow(rope.out.rows), narrow(rope.out.cols)},
                           Rotation(rope),
                           heads.dim,
                           narrow(heads.query_cols() + heads.kv_cols()),
                           op.gemm.bias.row<Bf16>()});
}

void run_sm90a(const Context& context, const GemmEpilogue<NormRope>& op) {
  const NormRope& norm = op.epilogue;
  const Rope& rope = norm.rope;
  const Heads& heads = rope.heads;
  launch_gemm(context, op.gemm,
              NormRopeEpilogue{{op.keeps_output ? op.gemm.out : Tensor{}, narrow(rope.out.rows), narrow(rope.out.cols)},
                               rope.out,
                               Rotation(rope),
                               heads.dim,
                               narrow(heads.query_cols()),
                               narrow(heads.query_cols() + heads.kv_cols()),
                               norm.query_weight.row<Bf16>(),
                               norm.key_weight.row<Bf16>(),
                               norm.epsilon,
                               norm.gain_offset});
}

}  // namespace onefit::cuda
