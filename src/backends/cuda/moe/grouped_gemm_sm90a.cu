// The grouped GEMM for Hopper: persistent and warp-specialised, with the gather and the activation fused in.
//
// A block works through tiles of 128 rows of one expert by 256 columns. A producer warp loads weights by TMA, and
// inputs by TMA or, to gather them, by cp.async. Two consumer warpgroups run wgmma, and three epilogue warps take each
// rounded tile from shared memory, half at a time, during the next mainloop. LoRA extends K by its ranks.
#include "backends/cuda/moe/glu.cuh"
#include "backends/cuda/moe/grouped.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kStages = 4;
constexpr int kTileRows = 128;
constexpr int kHalfCols = 128;
constexpr int kRankStep = 16;

struct Stage {
  Panel a[2], b[4];
};

/// Half of a tile's columns. Eight threads share a row, and go through the rows in passes.
struct Half {
  static constexpr int kThreads = 3 * kWarp, kPasses = 11;
  Panel panels[2][2];  // by columns, then by rows

  __device__ static int row(int pass) { return kThreads / 8 * pass + threadIdx.x / 8; }
  __device__ static int col() { return threadIdx.x % 8 * 8; }

  __device__ Pairs load(int pass, unsigned col) {
    const unsigned own = row(pass);
    return panels[col / kPanelCols][own / kPanelCols].chunk(own % kPanelCols, col % kPanelCols / 8);
  }
};

struct Shared {
  Stage stages[kStages];
  Half half;
  Mbarrier is_full[kStages], is_empty[kStages], half_is_full, half_is_empty;
};

struct Operands {
  CUtensorMap a, b, ranks, lora;
};

struct Problem {
  Permutation order;
  RowSource<Bf16> a;
  int first_expert, end_expert, tiles_n, rank;

  /// Calls `body(rows, index of the tile's first half)` for each tile of this block, with all lanes of a warp. Within
  /// an expert, tiles go down a band of rows and then to the right, so that the band's inputs stay in the L2 cache.
  template <class Body>
  __device__ __forceinline__ void for_own_tiles(const Body& body) const {
    constexpr int kBand = 16;
    int tile = blockIdx.x, begin = uniform(order.offsets[first_expert]);
    for (int expert = first_expert; expert < end_expert; ++expert) {
      const int end = uniform(order.offsets[expert + 1]), tiles_m = (end - begin + kTileRows - 1) / kTileRows;
      for (; tile < tiles_m * tiles_n; tile += gridDim.x) {
        const int first = tile / (kBand * tiles_n) * kBand, height = min(kBand, tiles_m - first);
        const int place = tile - first * tiles_n, row = begin + (first + place % height) * kTileRows;
        body(RowTile{expert, row, min(row + kTileRows, end)}, place / height * 2);
      }
      tile -= tiles_m * tiles_n;
      begin = end;
    }
  }
};

// What is read or written once must not evict the GEMM's operands from the L2 cache.
__device__ __forceinline__ Pairs load_once(const Bf16* from) {
  return same_bits<Pairs>(__ldcs(reinterpret_cast<const uint4*>(from)));
}
__device__ __forceinline__ void store_once(Bf16* to, const Pairs& pairs) {
  __stcs(reinterpret_cast<uint4*>(to), same_bits<uint4>(pairs));
}

__device__ __forceinline__ Pairs sum_of(Pairs x, const Pairs& y) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    x[i] = same_bits<uint32_t>(__hadd2(same_bits<__nv_bfloat162>(x[i]), same_bits<__nv_bfloat162>(y[i])));
  return x;
}

/// The three epilogues. Each says which columns make a half, and finishes it. It calls `wait` before it reads `half`.
struct StoreEpilogue {
  Matrix<Bf16> out, bias;
  int cols;

  __host__ __device__ int halves() const { return (cols + kHalfCols - 1) / kHalfCols; }
  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * kPanelCols; }

  template <class Wait>
  __device__ __forceinline__ void finish(Half& half, const RowTile& tile, int index, const Wait& wait) const {
    Pairs biases[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = first_col(index, i) + Half::col();
      biases[i] = load_pairs_if(bias && col < cols, bias[tile.expert] + col);
    }
    wait();
#pragma unroll
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      if (Half::row(pass) >= tile.rows()) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int col = first_col(index, i) + Half::col();
        const Pairs values = sum_of(half.load(pass, i * kPanelCols + Half::col()), biases[i]);
        if (col < cols) store_once(out[tile.begin + Half::row(pass)] + col, values);
      }
    }
  }
};

/// A half has the gates and ups of 64 hidden columns.
struct GluEpilogue {
  Matrix<Bf16> hidden, gate_up, bias;
  const float* row_weights;
  GluFormula glu;

  __host__ __device__ int halves() const { return (glu.width + kPanelCols - 1) / kPanelCols; }
  __device__ int first_col(int half, int panel) const {
    return glu.gate_col(half * kPanelCols) + panel * (glu.interleaved ? kPanelCols : glu.width);
  }

  template <class Wait>
  __device__ __forceinline__ void finish(Half& half, const RowTile& tile, int index, const Wait& wait) const {
    const int col = index * kPanelCols + Half::col(), first = glu.gate_col(col),
              second = first + GluRuns::distance(glu);
    const int own = glu.gate_col(Half::col()), other = own + (glu.interleaved ? 8 : kPanelCols);
    const bool is_biased = bias && col < glu.width;
    const GluRuns biases{load_pairs_if(is_biased, bias[tile.expert] + first),
                         load_pairs_if(is_biased, bias[tile.expert] + second)};
    const auto weight_of = [&](int pass) { return row_weights[min(tile.begin + Half::row(pass), tile.end - 1)]; };
    float next_weight = weight_of(0);
    wait();
#pragma unroll 2
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = tile.begin + Half::row(pass);
      if (row >= tile.end || col >= glu.width) break;
      const float weight = next_weight;
      next_weight = weight_of(pass + 1);
      const GluRuns runs{sum_of(half.load(pass, own), biases.first), sum_of(half.load(pass, other), biases.second)};
      if (gate_up) store_once(gate_up[row] + first, runs.first), store_once(gate_up[row] + second, runs.second);
      store_once(hidden[row] + col, runs.activate<Bf16>(glu, weight));
    }
  }
};

struct GluBackwardEpilogue {
  Matrix<Bf16> hidden, gate_up;
  const float* row_weights;
  const int32_t* pairs;
  float* d_weights;
  GluFormula glu;

  __host__ __device__ int halves() const { return (glu.width + kHalfCols - 1) / kHalfCols; }
  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * kPanelCols; }

  struct Inputs {
    GluRuns runs[2];
    float weight;
    int pair;
  };

  /// Brings the gates and ups of both halves into the L2 cache, a line at a time.
  __device__ __forceinline__ void prefetch(const RowTile& tile, int first) const {
    const int line = threadIdx.x % 8, col = first_col(first, line % 4);
    if (col >= glu.width) return;
    const int own = glu.gate_col(col) + line / 4 * (glu.interleaved ? min(kPanelCols, glu.width - col) : glu.width);
    for (int row = tile.begin + Half::row(0); row < tile.end; row += Half::kThreads / 8)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(gate_up[row] + own));
  }

  /// Past the tile's edges it reads nothing.
  __device__ __forceinline__ Inputs fetch(const RowTile& tile, int index, int pass) const {
    Inputs inputs{};
    const int row = tile.begin + Half::row(pass);
    if (row >= tile.end) return inputs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = first_col(index, i) + Half::col();
      const Bf16* from = gate_up[row] + glu.gate_col(col);
      if (col < glu.width) inputs.runs[i] = {load_once(from), load_once(from + GluRuns::distance(glu))};
    }
    inputs.weight = row_weights[row];
    inputs.pair = pairs[row];
    return inputs;
  }

  __device__ __forceinline__ void compute(Half& half, const RowTile& tile, int index, int pass, Inputs& inputs) const {
    const int row = tile.begin + Half::row(pass);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = first_col(index, i) + Half::col();
      if (row >= tile.end || col >= glu.width) continue;
      Pairs values = half.load(pass, i * kPanelCols + Half::col());
      sum += inputs.runs[i].backward<Bf16>(glu, inputs.weight, values);
      Bf16* to = gate_up[row] + glu.gate_col(col);
      store_once(to, inputs.runs[i].first), store_once(to + GluRuns::distance(glu), inputs.runs[i].second);
      if (hidden) store_once(hidden[row] + col, values);
    }
    sum = warp_reduce<8>(sum);
    if (row < tile.end && Half::col() == 0) atomicAdd(d_weights + inputs.pair, sum);
  }

  /// The inputs of the next two passes are in flight while one is computed.
  template <class Wait>
  __device__ __forceinline__ void finish(Half& half, const RowTile& tile, int index, const Wait& wait) const {
    constexpr int kDepth = 3;
    Inputs ring[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) ring[i] = fetch(tile, index, i);
    wait();
#pragma unroll 1
    for (int first = 0; first * (Half::kThreads / 8) < tile.rows(); first += kDepth) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        compute(half, tile, index, first + i, ring[i]);
        ring[i] = fetch(tile, index, first + i + kDepth);
      }
    }
  }
};

/// Copies a tile's rows of tokens: eight lanes share a row, and a lane has every fourth.
class Gather {
 public:
  __device__ __forceinline__ void find(const Problem& problem, const RowTile& tile) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int part = 0; part < kTileRows / kWarp; ++part) {
      const uint32_t token = problem.order.token(min(tile.begin + part * kWarp + lane, tile.end - 1));
      const uint32_t start = token * static_cast<uint32_t>(problem.a.matrix.stride / 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) starts_[8 * part + i] = __shfl_sync(kFullMask, start, 4 * i + lane / 8);
    }
  }

  __device__ __forceinline__ void copy(Stage& stage, const Problem& problem, const RowTile& tile, int k) const {
    const int lane = threadIdx.x % kWarp, col = k + lane % 8 * 8;
    const Pairs* from = reinterpret_cast<const Pairs*>(problem.a.matrix.data + col);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side * kPanelCols >= tile.rows()) break;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        Pairs* to = &stage.a[0].chunk(i % 2 * 4 + lane / 8, lane % 8) + (side * kPanelCols + i / 2 * 8) * 8;
        copy_async(*to, from + starts_[16 * side + i], col < problem.a.cols);
      }
    }
  }

  /// Arrives when this lane's copies are done.
  __device__ __forceinline__ static void arrive(Mbarrier& barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
  }

 private:
  uint32_t starts_[kTileRows / 4];  // In units of 16 bytes.
};

template <bool kMnMajor, class Epilogue>
__device__ __forceinline__ void produce(Shared& shared, const Operands& operands, const Problem& problem,
                                        const Epilogue& epilogue) {
  const bool gathers = problem.a.by_token, leads = threadIdx.x % kWarp == 0;
  RingPosition<kStages> ring;
  const auto fill_stage = [&](const auto& body) {
    shared.is_empty[ring.stage].wait(ring.phase - 1);
    body(shared.stages[ring.stage], shared.is_full[ring.stage]);
    if (gathers) Gather::arrive(shared.is_full[ring.stage]);
    ++ring;
  };
  problem.for_own_tiles([&](const RowTile& tile, int index) {
    const int sides = tile.rows() > kPanelCols ? 2 : 1;
    Gather gather;
    if (gathers) gather.find(problem, tile);
    for (int k = 0; k < problem.a.cols; k += kPanelCols) {
      fill_stage([&](Stage& stage, Mbarrier& barrier) {
        if (leads) {
          barrier.arrive_expect_tx(sizeof(stage.b) + (gathers ? 0 : sides * sizeof(Panel)));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int col = epilogue.first_col(index + i / 2, i % 2);
            stage.b[i].tma_load_rows(0, operands.b, tile.expert - problem.first_expert, kMnMajor ? k : col,
                                     kMnMajor ? col : k, barrier);
          }
          for (int i = 0; i < sides && !gathers; ++i)
            stage.a[i].tma_load(operands.a, tile.begin + i * kPanelCols, k, barrier);
        }
        __syncwarp();
        if (gathers) gather.copy(stage, problem, tile, k);
      });
    }
    for (int rank = 0; rank < problem.rank; rank += kRankStep) {
      fill_stage([&](Stage& stage, Mbarrier& barrier) {
        if (leads) {
          barrier.arrive_expect_tx(sizeof(stage.b) * kRankStep / kPanelCols + sides * sizeof(Panel));
#pragma unroll
          for (int i = 0; i < 4; ++i)
            stage.b[i].tma_load_rows(0, operands.lora, tile.expert, rank, epilogue.first_col(index + i / 2, i % 2),
                                     barrier);
          for (int i = 0; i < sides; ++i)
            stage.a[i].tma_load(operands.ranks, tile.begin + i * kPanelCols, rank, barrier);
        }
        __syncwarp();
      });
    }
  });
  wait_for_copies();
}

/// A tile's second half waits in registers until the next tile is half done.
template <bool kMnMajor>
__device__ __forceinline__ void consume(Shared& shared, const Problem& problem, int side) {
  const int steps = (problem.a.cols + kPanelCols - 1) / kPanelCols,
            rank_steps = (problem.rank + kRankStep - 1) / kRankStep;
  Pairs held[8] = {};
  int halves = 0;
  const auto hand_over = [&] {
    shared.half_is_empty.wait(halves++ - 1);
#pragma unroll
    for (int step = 0; step < 8; ++step) shared.half.panels[step / 4][side].store(step % 4, held[step]);
    shared.half_is_full.warp_arrives();
  };
  RingPosition<kStages> ring;
  problem.for_own_tiles([&](const RowTile& tile, int /*index*/) {
    if (side * kPanelCols >= tile.rows()) {
      for (int step = 0; step < steps + rank_steps; ++step, ++ring) {
        shared.is_full[ring.stage].wait(ring.phase);
        shared.is_empty[ring.stage].warp_arrives();
        if (step == steps / 2 && halves > 0) hand_over();
      }
      return hand_over();
    }
    Accumulator<256> acc;
    for (int step = 0; step < steps; ++step, ++ring) {
      const Stage& stage = shared.stages[ring.stage];
      shared.is_full[ring.stage].wait(ring.phase);
      if (problem.a.by_token) fence_proxy_async();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wgmma<kMnMajor>(acc, stage.a[side].k_major(i), kMnMajor ? stage.b[0].mn_major(i) : stage.b[0].k_major(i),
                        step > 0 || i > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) shared.is_empty[ring.stage_before()].warp_arrives();
      if (step == steps / 2 && halves > 0) hand_over();
    }
    for (int step = 0; step < rank_steps; ++step, ++ring) {
      const Stage& stage = shared.stages[ring.stage];
      shared.is_full[ring.stage].wait(ring.phase);
      wgmma_fence();
      wgmma<true>(acc, stage.a[side].k_major(0), stage.b[0].mn_major(0), true);
      wgmma_commit();
      wgmma_wait<1>();
      shared.is_empty[ring.stage_before()].warp_arrives();
    }
    wgmma_wait(acc);
    shared.is_empty[ring.stage_before()].warp_arrives();
#pragma unroll
    for (int step = 0; step < 8; ++step) held[step] = acc.rounded(step);
    hand_over();
#pragma unroll
    for (int step = 0; step < 8; ++step) held[step] = acc.rounded(8 + step);
  });
  if (halves > 0) hand_over();
}

template <class Epilogue>
__device__ __forceinline__ void run_epilogue(Shared& shared, const Problem& problem, const Epilogue& epilogue) {
  int halves = 0;
  problem.for_own_tiles([&](const RowTile& tile, int first) {
    if constexpr (std::is_same_v<Epilogue, GluBackwardEpilogue>) epilogue.prefetch(tile, first);
#pragma unroll 1
    for (int index = first; index < first + 2; ++index) {
      epilogue.finish(shared.half, tile, index, [&] { shared.half_is_full.wait(halves++); });
      shared.half_is_empty.warp_arrives();
    }
  });
}

template <bool kMnMajor, class Epilogue>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    grouped_gemm_sm90a(const __grid_constant__ Operands operands, const __grid_constant__ Problem problem,
                       const __grid_constant__ Epilogue epilogue) {
  Shared& shared = shared_as<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < kStages; ++i)
      shared.is_full[i].init(problem.a.by_token ? 1 + kWarp : 1), shared.is_empty[i].init(8);
    shared.half_is_full.init(8);
    shared.half_is_empty.init(Half::kThreads / kWarp);
  }
  __syncthreads();
  pdl_wait();
  if (const int role = warpgroup(); role == 0) {
    setmaxnreg_dec<120>();
    if (uniform(threadIdx.x) < Half::kThreads) {
      run_epilogue(shared, problem, epilogue);
    } else {
      produce<kMnMajor>(shared, operands, problem, epilogue);
    }
  } else {
    setmaxnreg_inc<192>();
    consume<kMnMajor>(shared, problem, role - 1);
  }
}

/// Quantised experts go through the panel, in runs of about equal length.
template <bool kMnMajor, class Epilogue>
void launch_gemm(const Context& context, const GroupedGemm& op, const Tensor& panel, const Epilogue& epilogue) {
  const int experts = op.order.experts;
  const int64_t count = op.b.rows * op.b.cols;
  const bool is_dense = op.b.format == ExpertFormat::dense;
  const int run = is_dense ? experts : narrow(ceil_div(experts, ceil_div(experts, panel.count() / count)));
  Operands operands{.a = tensor_map(op.a.tensor)};
  if (op.ranks) {
    operands.ranks = tensor_map(op.ranks);
    operands.lora = tensor_map_of_rows(op.lora.view(0, experts, op.ranks.cols * op.n()), op.n(), kRankStep);
  }
  for (int first = 0; first < experts; first += run) {
    const int end = std::min(first + run, experts);
    const Tensor matrices = is_dense ? op.b.values : panel.view(0, end - first, count);
    if (!is_dense) dequantize_panel(context, op, matrices, first);
    operands.b = tensor_map_of_rows(matrices, op.b.cols, kPanelCols);
    const Problem problem{op.order, RowSource<Bf16>(op.a),       first,
                          end,      (epilogue.halves() + 1) / 2, narrow(op.ranks.cols)};
    launch(context, grouped_gemm_sm90a<kMnMajor, Epilogue>,
           {static_cast<unsigned>(context.target.processors), 3 * kWarpgroupThreads, sizeof(Shared)}, operands, problem,
           epilogue);
  }
}

}  // namespace

void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel) {
  const StoreEpilogue epilogue{op.out, op.bias, narrow(op.n())};
  op.form == Form::nt ? launch_gemm<false>(context, op, panel, epilogue)
                      : launch_gemm<true>(context, op, panel, epilogue);
}

void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel, const GroupedGlu& epilogue) {
  launch_gemm<false>(context, op, panel,
                     GluEpilogue{epilogue.hidden, epilogue.gate_up, op.bias, op.order.row_weights, epilogue.formula});
}

void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel, const GroupedGluBackward& epilogue) {
  const GroupedGlu& glu = epilogue.forward;
  launch_gemm<true>(context, op, panel,
                    GluBackwardEpilogue{glu.hidden, glu.gate_up, op.order.row_weights, op.order.pairs,
                                        epilogue.d_weights, glu.formula});
}

}  // namespace onefit::cuda
