// Hopper's FP8 GEMM for training and prefill: persistent and warp-specialised, as the one in gemm/epilogue_sm90a.cu.
//
// Each of two consumer warpgroups has 64 x 256 of a tile. It multiplies one group of K for half of those columns, and
// adds the scaled sums to its fp32 accumulators while the other warpgroup has the tensor cores. LoRA's ranks then go
// through the same pipeline in bf16.
#include "backends/cuda/fp8/wgmma_fp8.cuh"
#include "backends/cuda/gemm/epilogues.cuh"

namespace onefit::cuda {
namespace {

constexpr int kStages = 3;
constexpr int kPanels = kSm90aTileCols / kPanelCols;

struct Stage {
  Panel a[2], b[kPanels];
};

/// What comes with a stage. The last two come only with a tile's last group.
struct alignas(16) Scales {
  float tokens[kTileRows];
  float2 blocks[2];  // of each half's panels
  float2 cols[kSm90aTileCols / 2];
  __nv_bfloat162 bias[kSm90aTileCols / 2];
};

struct Shared {
  Stage stages[kStages];
  Half halves[2];
  Scales scales[kStages];
  Mbarrier is_full[kStages], is_empty[kStages], tile_is_full, tile_is_empty;
};

struct Operands {
  Fp8Maps maps;
  CUtensorMap ranks, lora_b;
  Fp8Stack weights;
  Matrix<float> in_scales;
  const Bf16* bias;
  int rank;
};

/// out = the tile + addend, which may be absent or be `out`.
struct AddEpilogue : StoreEpilogue {
  Matrix<Bf16> addend;

  __device__ void finish(Half& half, int first_row, int index) const {
    if (!addend) return StoreEpilogue::finish(half, first_row, index);
    constexpr int kAtOnce = (Half::kPasses + 1) / 2;
    const int rows_left = min(rows - first_row, kTileRows);
#pragma unroll 1
    for (int batch = 0; batch < 4; ++batch) {
      const int own = batch / 2 * kPanelCols + Half::col(), col = first_col(index, 0) + own,
                first = batch % 2 * kAtOnce;
      if (col >= cols) break;
      Pairs old[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        old[i] = load_once_if(Half::row(first + i) < rows_left, addend[first_row + Half::row(first + i)] + col);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (Half::row(first + i) >= rows_left) break;
        Floats<8> sum = unpair(half.load(first + i, own));
        for (int j = 0; j < 8; ++j) sum[j] += unpair(old[i])[j];
        store(out[first_row + Half::row(first + i)] + col, sum);
      }
    }
  }
};

/// With registers for only two passes at a time, it has the L2 cache fetch the rest.
template <Activation kFunction>
struct PrefetchingGluBackward : GluBackwardEpilogue<kFunction, false, 2> {
  __device__ void finish(Half& half, int first_row, int index) const {
    const int col = this->first_col(index, 0), bytes = min(this->cols - col, kSm90aTileCols) * sizeof(Bf16);
    for (int i = threadIdx.x; i < 2 * min(this->rows - first_row, kTileRows) && index % 2 == 0; i += Half::kThreads)
      prefetch_l2(this->in[first_row + i / 2] + i % 2 * this->cols + col, bytes);
    GluBackwardEpilogue<kFunction, false, 2>::finish(half, first_row, index);
  }
};

/// One thread loads a tile's operands. Panels past the last weight row repeat the last, and are not stored.
class Producer {
 public:
  __device__ Producer(Shared& shared, const Operands& op) : shared_(shared), op_(op) {}

  template <class Epilogue>
  __device__ __forceinline__ void load_tile(int row, int index, const Epilogue& epilogue) {
    const Fp8Stack& weights = op_.weights;
    const int side = blockIdx.x % 2;
    const auto first_col = [&](int panel) {
      return min(epilogue.first_col(index + panel / 2, panel % 2), weights.rows - kPanelCols);
    };
    const float* scales[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) scales[panel] = weights.scales_of(weights.find(first_col(panel)));
    const Fp8Stack::Place own[] = {weights.find(first_col(2 * side)), weights.find(first_col(2 * side + 1))};
    const int last_bytes = (weights.has_row_scales ? sizeof(Scales::cols) : 0) + (op_.bias ? sizeof(Scales::bias) : 0);
#pragma unroll 1
    for (int group = 0; group < weights.groups; ++group, ++ring_) {
      const auto block = [&](int panel) { return weights.has_block_scales ? scales[panel][group] : 1; };
      const float2 first{block(0), block(1)}, second{block(2), block(3)};
      const bool is_last = group + 1 == weights.groups;
      Scales& to = shared_.scales[ring_.stage];
      shared_.is_empty[ring_.stage].wait(ring_.phase - 1);
      to.blocks[0] = first, to.blocks[1] = second;
      barrier().arrive_expect_tx(sizeof(Stage) + sizeof(Scales::tokens) + (is_last ? last_bytes : 0));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_panels(i, op_.maps.in, row, op_.maps.weights[own[i].slice], own[i].row, group * kPanelCols);
      fence_proxy_async();
      bulk_copy(to.tokens, op_.in_scales[group] + row, sizeof(Scales::tokens), barrier());
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int at = panel * kPanelCols / 2;
        if (is_last && weights.has_row_scales)
          bulk_copy(to.cols + at, scales[panel], sizeof(to.cols) / kPanels, barrier());
        if (is_last && op_.bias)
          bulk_copy(to.bias + at, op_.bias + first_col(panel), sizeof(to.bias) / kPanels, barrier());
      }
    }
#pragma unroll 1
    for (int k = 0; k < op_.rank; k += kPanelCols, ++ring_) {
      shared_.is_empty[ring_.stage].wait(ring_.phase - 1);
      barrier().arrive_expect_tx(sizeof(Stage));
#pragma unroll
      for (int i = 0; i < 2; ++i) load_panels(i, op_.ranks, row, op_.lora_b, first_col(2 * side + i), k);
    }
  }

 private:
  __device__ Mbarrier& barrier() { return shared_.is_full[ring_.stage]; }

  /// The i-th panel of this block's `a`, and of its half of the cluster's `b`.
  __device__ __forceinline__ void load_panels(int i, const CUtensorMap& a, int row, const CUtensorMap& b, int col,
                                              int k) {
    Stage& stage = shared_.stages[ring_.stage];
    stage.a[i].tma_load(a, row + i * kPanelCols, k, barrier());
    stage.b[blockIdx.x % 2 * 2 + i].tma_multicast(b, col, k, barrier());
  }

  Shared& shared_;
  const Operands& op_;
  RingPosition<kStages> ring_;
};

/// A consumer warpgroup.
class Consumer {
 public:
  __device__ Consumer(Shared& shared, const Operands& op, int side) : shared_(shared), op_(op), side_(side) {}

  __device__ __forceinline__ void run_tile() {
    Accumulator<128> acc[2] = {}, sums = {};
    shared_.is_full[ring_.stage].wait(ring_.phase);
    for (int left = op_.weights.groups; left > 0; --left) add_group(acc, sums, left == 1);
    finish_columns(acc, shared_.scales[ring_.stage_before()]);
    release(ring_.stage_before());
    for (int k = 0; k < op_.rank; k += kPanelCols, ++ring_) add_ranks(acc, sums, min(op_.rank - k, kPanelCols));
    shared_.tile_is_empty.wait(tiles_++ - 1);
#pragma unroll
    for (int step = 0; step < 16; ++step)
      shared_.halves[step / 8].panels[step / 4 % 2][side_].store(step % 4, acc[step / 8].rounded(step % 8));
    shared_.tile_is_full.warp_arrives();
  }

 private:
  __device__ __forceinline__ void release(unsigned stage) {
    __syncwarp();
    if (threadIdx.x % kWarp < 2) shared_.is_empty[stage].arrive_in(threadIdx.x % kWarp);
  }

  /// Its stage is full. It waits for the next while the tensor cores work, and keeps the last for its scales.
  __device__ __forceinline__ void add_group(Accumulator<128> (&acc)[2], Accumulator<128>& sums, bool is_last) {
    const unsigned own = ring_.stage;
    const Stage& stage = shared_.stages[own];
    const Scales& scales = shared_.scales[own];
    ++ring_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_group(sums, stage.a[side_], stage.b[2 * half]);
      const float* tokens = scales.tokens + side_ * kPanelCols + first_warp_row() + lane_row();
      const float2 blocks = scales.blocks[half];
      const float factors[2][2] = {{tokens[0] * blocks.x, tokens[8] * blocks.x},
                                   {tokens[0] * blocks.y, tokens[8] * blocks.y}};
      if (half == 1 && !is_last) shared_.is_full[ring_.stage].wait(ring_.phase);
      wgmma_wait(sums);
      if (half == 1 && !is_last) release(own);
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[half][i] += sums[i] * factors[i / 32][i / 2 % 2];
      acc[half].pin();
    }
  }

  /// Row scales and the bias.
  __device__ __forceinline__ void finish_columns(Accumulator<128> (&acc)[2], const Scales& scales) const {
    const auto for_pairs = [&acc](const auto& body) {
#pragma unroll
      for (int i = 0; i < 128; i += 2) body(acc[i / 64][i % 64], acc[i / 64][i % 64 + 1], i / 4 * 4 + threadIdx.x % 4);
    };
    if (op_.weights.has_row_scales)
      for_pairs([&](float& even, float& odd, int at) { even *= scales.cols[at].x, odd *= scales.cols[at].y; });
    if (op_.bias == nullptr) return;
    for_pairs([&](float& even, float& odd, int at) {
      const float2 bias = __bfloat1622float2(scales.bias[at]);
      even += bias.x, odd += bias.y;
    });
  }

  /// Also through `sums`: as an operand of wgmma, `acc` could not have the lowest registers, and would spill.
  __device__ __forceinline__ void add_ranks(Accumulator<128> (&acc)[2], Accumulator<128>& sums, int count) {
    const Stage& stage = shared_.stages[ring_.stage];
    shared_.is_full[ring_.stage].wait(ring_.phase);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll 1
      for (int step = 0; 16 * step < count; step += 2) {
        wgmma_fence();
        wgmma<false>(sums, stage.a[side_].k_major(step), stage.b[2 * half].k_major(step), false);
        wgmma<false>(sums, stage.a[side_].k_major(step + 1), stage.b[2 * half].k_major(step + 1), true);
        wgmma_commit();
        wgmma_wait(sums);
#pragma unroll
        for (int i = 0; i < 64; ++i) acc[half][i] += sums[i];
      }
    }
    release(ring_.stage);
  }

  Shared& shared_;
  const Operands& op_;
  const int side_;
  RingPosition<kStages> ring_;
  int tiles_ = 0;
};

template <class Epilogue>
__device__ __forceinline__ void run_epilogue(Shared& shared, const TileScheduler& tiles, const Epilogue& epilogue) {
  int count = 0;
  tiles.for_own([&](int row, int index) {
    shared.tile_is_full.wait(count++);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) epilogue.finish(shared.halves[half], row, index + half);
    shared.tile_is_empty.warp_arrives();
  });
}

template <class Epilogue>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    fp8_gemm(const __grid_constant__ Operands op, TileScheduler tiles, Epilogue epilogue) {
  Shared& shared = shared_as<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i) shared.is_full[i].init(1), shared.is_empty[i].init(16);
    shared.tile_is_full.init(8);
    shared.tile_is_empty.init(Half::kThreads / kWarp);
  }
  cluster_arrive();
  cluster_wait();
  pdl_wait();
  if (const int role = warpgroup(); role == 0) {
    setmaxnreg_dec<88>();
    if (threadIdx.x < Half::kThreads) run_epilogue(shared, tiles, epilogue);
    if (threadIdx.x == Half::kThreads) {
      Producer producer(shared, op);
      tiles.for_own([&](int row, int index) { producer.load_tile(row, index, epilogue); });
    }
    __syncwarp();
  } else {
    setmaxnreg_inc<208>();
    Consumer consumer(shared, op, role - 1);
    tiles.for_own([&](int /*row*/, int /*index*/) { consumer.run_tile(); });
  }
  cluster_arrive();
  cluster_wait();  // the other block may still arrive at this one's barriers
}

template <class Epilogue>
void launch_gemm(const Context& context, const Fp8Gemm& gemm, const Epilogue& epilogue) {
  const Operands op{Fp8Maps(gemm, kPanelCols),
                    gemm.ranks ? tensor_map(gemm.ranks) : CUtensorMap{},
                    gemm.ranks ? tensor_map(gemm.lora_b) : CUtensorMap{},
                    Fp8Stack(gemm.weights),
                    gemm.in_scales,
                    gemm.bias.row<Bf16>(),
                    narrow(gemm.ranks.cols)};
  const TileScheduler tiles{narrow(ceil_div(epilogue.rows, kClusterRows)),
                            narrow(ceil_div(epilogue.cols, 2 * Epilogue::kHalfCols)), op.weights.groups};
  const int count = tiles.tiles_m * tiles.tiles_n;
  const unsigned busy = blocks_for(count, ceil_div(count, context.target.processors / 2));  // more would end no sooner
  launch(context, fp8_gemm<Epilogue>, {2 * busy, 3 * kWarpgroupThreads, sizeof(Shared), 2}, op, tiles, epilogue);
}

}  // namespace

void run_persistent_sm90a(const Context& context, const Fp8Gemm& gemm, const Fp8MatMul& op, bool fuses) {
  const int rows = narrow(gemm.out.rows), cols = narrow(gemm.out.cols);
  const StoreEpilogue store{gemm.out, rows, cols};
  if (!fuses) return launch_gemm(context, gemm, AddEpilogue{store, gemm.addend});
  if (const auto* glu = std::get_if<Activate>(&*op.epilogue)) {
    return with_fused_glu(glu->function, [&]<Activation kFunction>() {
      launch_gemm(context, gemm,
                  GluEpilogue<kFunction>{op.keeps_output ? glu->in : Tensor{}, glu->out, rows, cols / 2});
    });
  }
  if (const auto* glu = std::get_if<ActivateBackward>(&*op.epilogue)) {
    return with_fused_glu(glu->function, [&]<Activation kFunction>() {
      launch_gemm(context, gemm, PrefetchingGluBackward<kFunction>{{glu->in, rows, cols}});
    });
  }
  const Rope& rope = std::get<Rope>(*op.epilogue);
  launch_gemm(
      context, gemm,
      RopeEpilogue{store, Rotation(rope), rope.heads.dim, narrow(rope.heads.query_cols() + rope.heads.kv_cols())});
}

}  // namespace onefit::cuda
