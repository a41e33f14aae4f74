// Flash attention's backward pass on every card. Keys are rows here, and queries are columns. For each tile of queries
// the warps share out P and dS, which pass through shared memory, and then dV, dK and dQ.
#include "backends/cuda/attention/backward.cuh"
#include "backends/cuda/attention/flash.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

struct WarpGrid {
  int down, across;
};

/// As many warps as there is work for, with tiles that are as square as can be.
constexpr WarpGrid warp_grid(int rows, int cols) {
  WarpGrid best{1, 1};
  for (int down = 1; down <= kWarps && rows % (16 * down) == 0; down *= 2) {
    for (int across = 1; down * across <= kWarps && cols % (16 * across) == 0; across *= 2) {
      const int more = down * across - best.down * best.across;
      if (more > 0 || (more == 0 && rows / down + cols / across < rows / best.down + cols / best.across))
        best = {down, across};
    }
  }
  return best;
}

/// This warp's part of a [kRows, kCols] product.
template <int kRows, int kCols>
struct Share {
  static constexpr int kDown = warp_grid(kRows, kCols).down, kAcross = warp_grid(kRows, kCols).across;
  using Part = WarpTile<kRows / kDown, kCols / kAcross>;

  __device__ static bool has_work() { return kDown * kAcross == kWarps || threadIdx.x / kWarp < kDown * kAcross; }
  __device__ static int row() { return threadIdx.x / kWarp % kDown * (kRows / kDown); }
  __device__ static int col() { return threadIdx.x / kWarp / kDown * (kCols / kAcross); }

  /// part += A · B over `kDepth`, where A's rows start at `first_row`.
  template <class T, int kDepth, Major kA, Major kB, class A, class B>
  __device__ __forceinline__ static void add_gemm(Part& part, const A& a, const B& b, int first_row = 0) {
    part.template add_gemm<T, kDepth>([&](int m, int k) { return a.template load_a<kA>(first_row + row() + m, k); },
                                      [&](int n, int k) { return b.template load_b<kB>(col() + n, k); });
  }
};

template <class T>
struct Inputs {
  Matrix<T> q, k, v, d_out;
};

template <class T, int kDim>
class Block {
 public:
  __device__ __forceinline__ Block(const Backward& op, const Inputs<T>& inputs, const BlockWork& work)
      : op_(op), inputs_(inputs), work_(work) {}

  __device__ __forceinline__ void run() {
    Cursor next(op_, work_);
    load_keys<Keys::kBlocks>(shared_.k, inputs_.k);
    load_keys<Keys::kBlocks>(shared_.v, inputs_.v);
    load_queries(next);
    typename OfKeys::Part d_k, d_v;
#pragma unroll 1
    while (next) {
      const QueryRange tile = next.tile();
      const int head = next.head();
      ++next;
      compute_scores(tile, head);
      OfKeys::template add_gemm<T, kQueries, Major::k, Major::mn>(d_v, scores().p, shared_.d_out);
      OfKeys::template add_gemm<T, kQueries, Major::k, Major::mn>(d_k, scores().d, shared_.q);
      __syncthreads();
      if (next) load_queries(next);
      add_dq(tile, head);
      if (kTiles.overlays_values && next) {
        __syncthreads();
        load_keys<1>(shared_.v, inputs_.v);
      }
    }
#pragma unroll
    for (int strip = 0; strip < OfKeys::Part::kM; ++strip) {
      work_.write<T>(op_, true, d_k.at[strip], OfKeys::row() + 16 * strip, OfKeys::col());
      work_.write<T>(op_, false, d_v.at[strip], OfKeys::row() + 16 * strip, OfKeys::col());
    }
  }

 private:
  static constexpr BackwardTiles kTiles = backward_tiles(kDim, kSharedLimit);
  static constexpr int kKeys = kTiles.keys, kQueries = kTiles.queries;
  static constexpr int kDqRows = kDim < 128 ? kDim : 128;  // dQ is computed in parts, to spare registers

  using Cursor = QueryCursor<kQueries>;
  using Keys = Tile<kKeys, kDim>;
  using OfScores = Share<kKeys, kQueries>;
  using OfKeys = Share<kKeys, kDim>;
  using OfQueries = Share<kDqRows, kQueries>;

  struct Scores {
    Tile<kKeys, kQueries> p, d;
  };
  struct Shared {
    Keys k, v;
    Tile<kQueries, kDim> q, d_out;
  };
  static_assert(kTiles.overlays_values ? sizeof(Scores) <= sizeof(Keys::chunks[0])
                                       : sizeof(Shared) + sizeof(Scores) == kTiles.shared_bytes(kDim));

  __device__ Scores& scores() const {
    return *static_cast<Scores*>(kTiles.overlays_values ? static_cast<void*>(&shared_.v) : &shared_ + 1);
  }

  template <int kBlocks>
  __device__ __forceinline__ void load_keys(Keys& to, const Matrix<T>& from) const {
    const int dim = op_.heads.dim;
    to.template fill<kThreads, kBlocks>([&](int key) { return from[work_.key_row + key] + work_.kv_head * dim; },
                                        work_.keys, dim);
  }

  __device__ __forceinline__ void load_queries(const Cursor& at) const {
    const int dim = op_.heads.dim;
    const QueryRange tile = at.tile();
    const auto load = [&](Tile<kQueries, kDim>& to, const Matrix<T>& from) {
      to.template fill<kThreads>([&](int query) { return from[tile.row + query] + at.head() * dim; }, tile.count, dim);
    };
    load(shared_.q, inputs_.q);
    load(shared_.d_out, inputs_.d_out);
  }

  /// Waits for the tile's inputs, and leaves P and dS in shared memory for all warps.
  __device__ __forceinline__ void compute_scores(const QueryRange& tile, int head) const {
    using Part = typename OfScores::Part;
    const bool has_work = OfScores::has_work();
    const int key = OfScores::row(), query = has_work ? OfScores::col() : 0;
    const BlockStats* stats = op_.stats_of(tile.block + query / kQueryBlock, head);
    Floats<2> lse[Part::kN], deltas[Part::kN];
#pragma unroll
    for (int n = 0; n < Part::kN; ++n)
      lse[n] = load<2>(&stats[n].lse[lane_col()]), deltas[n] = load<2>(&stats[n].deltas[lane_col()]);
    wait_for_copies();
    __syncthreads();

    Part p, d;
    if (has_work) {
      OfScores::template add_gemm<T, kDim, Major::k, Major::k>(p, shared_.k, shared_.q);
      OfScores::template add_gemm<T, kDim, Major::k, Major::k>(d, shared_.v, shared_.d_out);
    }
    if constexpr (kTiles.overlays_values) __syncthreads();
#pragma unroll
    for (int strip = 0; strip < Part::kM && has_work; ++strip) {
      auto &own_p = p.at[strip], &own_d = d.at[strip];
      for_elements(own_d, [&](float& value, int i) { value -= deltas[i / 4][i % 2]; });
      op_.scale.cap(own_p);
      if (op_.scale.has_cap()) for_elements(own_p, [&](float t, int i) { element(own_d, i) *= 1 - t * t; });
      for_elements(own_p, [&](float& x, int i) { x = fast_exp2(x * op_.scale.exponent - lse[i / 4][i % 2]); });
      work_.hide(op_, own_p, key + 16 * strip, tile, query, [&](int own) { return behind(own, tile, query); });
#pragma unroll
      for (int i = 0; i < 4 * Part::kN; i += 2) {
        const int row = key + 16 * strip + lane_row() + 8 * half_of(i), col = query + lane_col() + col_of(i);
        const float even = element(own_p, i), odd = element(own_p, i + 1);
        scores().p.pair(row, col) = pair_of<T>(even, odd);
        scores().d.pair(row, col) = pair_of<T>(even * element(own_d, i), odd * element(own_d, i + 1));
      }
    }
    __syncthreads();
  }

  /// `Segments::behind` of one of the block's keys, counted no further back than that query of the tile. If that query
  /// sees the key, as each does in a vision tower, no search is needed.
  __device__ __forceinline__ int behind(int key, const QueryRange& tile, int query) const {
    const Segments& segments = op_.division.segments;
    const int back = key - tile.lead - query;
    if (back <= segments.ahead(tile.row + min(query, tile.count - 1))) return max(back, 0);
    return segments.behind(work_.key_row + key, work_.segment);
  }

  /// Transposed, as K' · dS.
  __device__ __forceinline__ void add_dq(const QueryRange& tile, int head) const {
    using Part = typename OfQueries::Part;
    if (!OfQueries::has_work()) return;
#pragma unroll 1
    for (int first = 0; first < kDim; first += kDqRows) {
      Part part;
      OfQueries::template add_gemm<T, kKeys, Major::mn, Major::mn>(part, shared_.k, scores().d, first);
      const int slice = (first + OfQueries::row()) / 16;
#pragma unroll
      for (int n = 0; n < Part::kN; ++n) {
        const int query = OfQueries::col() + kQueryBlock * n;
        if (query >= tile.count) break;
        float* to = op_.d_q_of(tile.block + query / kQueryBlock, head, slice);
#pragma unroll
        for (int m = 0; m < Part::kM; ++m) {
          if (slice + m < op_.slices) Backward::add_to_slice(to + m * Backward::kSliceFloats, part.at[m][n]);
        }
      }
    }
  }

  const Backward& op_;
  const Inputs<T>& inputs_;
  const BlockWork& work_;
  Shared& shared_ = shared_as<Shared>();
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads)
    flash_backward(const __grid_constant__ Backward op, const __grid_constant__ Inputs<T> inputs) {
  pdl_wait();
  if constexpr (kIsCompiled<T>) {
    const BlockWork work(op);
    if (work.keys > 0) Block<T, kDim>(op, inputs, work).run();
  }
}

}  // namespace

void run_flash(const Context& context, const AttentionBackward& op) {
  const Attention& forward = op.forward;
  const int dim = padded_head_dim(forward.heads.dim);
  const BackwardTiles tiles = backward_tiles(dim, shared_memory_limit(context.build.capability));
  const Backward backward(context, op, tiles.keys, tiles.queries);
  with_padded_head(op.d_q.dtype, forward.heads, [&]<class T, int kDim>() {
    launch(context, flash_backward<T, kDim>,
           {backward.blocks(), kThreads, static_cast<size_t>(tiles.shared_bytes(dim))}, backward,
           Inputs<T>{forward.q, forward.k, forward.v, op.d_out});
  });
  backward.finish(context, op);
}

}  // namespace onefit::cuda
