// A persistent, warp-specialised GEMM for Hopper, whose epilogue is RoPE, a GLU, its backward pass or a store.
//
// A block stays on its SM and works through tiles of 128 x 256. A producer warp issues TMA loads, two consumer
// warpgroups run wgmma, and three epilogue warps take each rounded tile from shared memory, half at a time, during the
// next mainloop. The two blocks of a cluster have the same columns, and each multicasts half of their weights.
#include "backends/cuda/attention/rope.cuh"
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/gemm/gemm.h"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kStages = 4;
constexpr int kTileRows = 128;
constexpr int kClusterRows = 2 * kTileRows;
static_assert(kClusterRows == kSm90aClusterRows);

struct Stage {
  Panel a[2], b[4];
};

/// Half of a tile's columns.
struct Half {
  Panel panels[2][2];  // by columns, then by rows

  /// Eight threads share a row, and go through these rows in passes. The last may lie beyond the tile.
  static constexpr int kThreads = 3 * kWarp, kPasses = 11;
  __device__ static int row(int pass) { return kThreads / 8 * pass + threadIdx.x / 8; }
  __device__ static int col() { return threadIdx.x % 8 * 8; }

  __device__ Pairs load(int pass, int col) {
    return panels[col / kPanelCols][row(pass) / kPanelCols].chunk(row(pass) % kPanelCols, col % kPanelCols / 8);
  }
};

struct Shared {
  Stage stages[kStages];
  Half half;
  Mbarrier is_full[kStages], is_empty[kStages], half_is_full, half_is_empty;
};

/// Tiles go down a band of rows and then to the right, so that the band's inputs stay in the L2 cache.
struct TileScheduler {
  static constexpr int kBand = kSm90aBand;
  int tiles_m, tiles_n, tiles_k;

  /// Calls `body(first row, index of the tile's first half)` for each tile of this block.
  template <class Body>
  __device__ void for_own(const Body& body) const {
    for (int tile = blockIdx.x / 2; tile < tiles_m * tiles_n; tile += gridDim.x / 2) {
      const int first = tile / (kBand * tiles_n) * kBand, height = min(kBand, tiles_m - first),
                place = tile - first * tiles_n;
      body((first + place % height) * kClusterRows + blockIdx.x % 2 * kTileRows, place / height * 2);
    }
  }
};

// What is read or written once must not evict the GEMM's operands from the L2 cache.
__device__ __forceinline__ Pairs load_once_if(bool real, const Bf16* from) {
  return real ? same_bits<Pairs>(__ldcs(reinterpret_cast<const uint4*>(from))) : Pairs{};
}
__device__ __forceinline__ void store_once(Bf16* to, const Pairs& pairs) {
  __stcs(reinterpret_cast<uint4*>(to), same_bits<uint4>(pairs));
}

/// The four epilogues. Each says which columns of `b` make a half, and finishes it.
struct StoreEpilogue {
  static constexpr bool kMnMajor = false;
  static constexpr int kHalfCols = kSm90aTileCols / 2;
  Matrix<Bf16> out;
  int rows, cols;

  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * kPanelCols; }

  __device__ void finish(Half& half, int first_row, int index) const {
#pragma unroll
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = first_row + Half::row(pass);
      if (row >= min(rows, first_row + kTileRows)) break;
      for (const int own : {Half::col(), kPanelCols + Half::col()}) {
        if (const int col = first_col(index, 0) + own; col < cols) store_once(out[row] + col, half.load(pass, own));
      }
    }
  }
};

/// A half is a panel of gates, and the panel that they multiply.
template <Activation kFunction>
struct GluEpilogue {
  static constexpr bool kMnMajor = false;
  static constexpr int kHalfCols = kSm90aTileCols / 4;
  Matrix<Bf16> gate_up, out;
  int rows, cols;

  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * cols; }

  __device__ void finish(Half& half, int first_row, int index) const {
    const int col = first_col(index, 0) + Half::col();
#pragma unroll 4
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = first_row + Half::row(pass);
      if (row >= min(rows, first_row + kTileRows) || col >= cols) continue;
      const Pairs gate = half.load(pass, Half::col()), up = half.load(pass, kPanelCols + Half::col());
      if (gate_up) store_once(gate_up[row] + col, gate), store_once(gate_up[row] + cols + col, up);
      store_once(out[row] + col, paired(activated<kFunction>(unpair(gate), unpair(up))));
    }
  }
};

template <Activation kFunction>
struct GluBackwardEpilogue {
  static constexpr bool kMnMajor = true;
  static constexpr int kHalfCols = kSm90aTileCols / 2;
  Matrix<Bf16> in;
  int rows, cols;

  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * kPanelCols; }

  /// Double-buffered: some passes' inputs are in flight while the passes before them are computed.
  __device__ void finish(Half& half, int first_row, int index) const {
    constexpr int kAtOnce = 3, kBatches = 4;  // for each panel
    struct Inputs {
      Pairs gates[kAtOnce], ups[kAtOnce];
    };
    const int rows_left = min(rows - first_row, kTileRows), cols_left = min(cols - first_col(index, 0), kHalfCols);
    Bf16* corner = in[first_row] + first_col(index, 0);
    const auto for_passes = [&](int batch, const auto& body) {
      const int col = batch / kBatches * kPanelCols + Half::col();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pass = batch % kBatches * kAtOnce + i;
        body(i, pass, col, corner + (Half::row(pass) * static_cast<int>(in.stride) + col),
             Half::row(pass) < rows_left && col < cols_left);
      }
    };
    const auto prefetch = [&](int batch, Inputs& inputs) {
      for_passes(batch, [&](int i, int /*pass*/, int /*col*/, const Bf16* from, bool real) {
        inputs.gates[i] = load_once_if(real, from), inputs.ups[i] = load_once_if(real, from + cols);
      });
    };
    const auto compute = [&](int batch, const Inputs& inputs) {
      for_passes(batch, [&](int i, int pass, int col, Bf16* to, bool real) {
        if (!real) return;
        Floats<8> gate = unpair(inputs.gates[i]), up = unpair(inputs.ups[i]);
        activation_backward<kFunction>(gate, up, unpair(half.load(pass, col)));
        store_once(to, paired(gate));
        store_once(to + cols, paired(up));
      });
    };
    Inputs even, odd;
    prefetch(0, even);
#pragma unroll 1
    for (int batch = 0; batch < 2 * kBatches; batch += 2) {
      prefetch(batch + 1, odd);
      compute(batch, even);
      prefetch(batch + 2, even);
      compute(batch + 1, odd);
    }
  }
};

/// A half is one head or two.
struct RopeEpilogue : StoreEpilogue {
  Rotation rotation;
  int dim, rotary_cols;

  __device__ void finish(Half& half, int first_row, int index) const {
    const int pair = Half::col() % (dim / 2), own = 2 * Half::col() - pair, col = first_col(index, 0) + own;
    const Floats<8> frequencies = load<8>(rotation.frequencies + pair);
#pragma unroll 2
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = first_row + Half::row(pass);
      if (row >= min(rows, first_row + kTileRows) || col >= cols) continue;
      Floats<8> x = unpair(half.load(pass, own)), y = unpair(half.load(pass, own + dim / 2));
      if (col < rotary_cols) rotation.apply(x, y, rotation.positions[row], frequencies);
      store(out[row] + col, x);
      store(out[row] + col + dim / 2, y);
    }
  }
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

/// Calls `body.operator()<kFunction>()`, for a function with `has_fused_glu`.
template <class Body>
void with_fused_glu(Activation function, const Body& body) {
  if (function == Activation::silu) return body.template operator()<Activation::silu>();
  body.template operator()<Activation::gelu_tanh>();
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
    launch_gemm(context, op.gemm,
                GluBackwardEpilogue<kFunction>{op.epilogue.in, narrow(d_out.rows), narrow(d_out.cols)});
  });
}

void run_sm90a(const Context& context, const GemmEpilogue<Rope>& op) {
  const Rope& rope = op.epilogue;
  const Heads& heads = rope.heads;
  launch_gemm(context, op.gemm,
              RopeEpilogue{{rope.out, narrow(rope.out.rows), narrow(rope.out.cols)},
                           Rotation(rope),
                           heads.dim,
                           narrow(heads.query_cols() + heads.kv_cols())});
}

}  // namespace onefit::cuda
