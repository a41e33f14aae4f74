// The scans over a segment's chunks; see delta_chunks.cuh. They work on transposes: a warp keeps 16 rows of Sᵀ in its
// accumulators, and each product is the A operand of the next. So warps exchange nothing, and only share Q, K, T and P.
#include "backends/cuda/recurrent/delta_chunks.cuh"

namespace onefit::cuda::delta {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kBlocksPerHead = kDim / 16 / kWarps;

using State = WarpTile<16, kDim>;    // [columns of the values, key size]
using Strip = WarpTile<16, kChunk>;  // [columns of the values, tokens]

struct Stage {
  Tile<kChunk, kDim> q, k;
  Factors factors;
};

static_assert(sizeof(Pipeline<Stage>) <= shared_memory_limit(kCapability));

/// Which of a warp's 16 columns of the values a lane has in the upper or lower `half` of its accumulators. In this
/// order a lane reads and writes four adjacent ones of a token, and so a warp whole sectors.
__device__ __forceinline__ int own_col(int half) { return lane_row() / 2 * 4 + 2 * half + lane_row() % 2; }

/// A warp's rows as A operands.
template <class T, int kCols>
struct Rounded {
  Pairs squares[kCols / 16];

  Rounded() = default;
  __device__ __forceinline__ explicit Rounded(const WarpTile<16, kCols>& x) {
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) squares[i] = x.template as_a<T>(0, 16 * i);
  }

  __device__ __forceinline__ Pairs operator()(int /*m*/, int k) const { return squares[k / 16]; }

  __device__ __forceinline__ WarpTile<16, kCols> widened() const {
    WarpTile<16, kCols> x;
    x.for_pairs([&](float& even, float& odd, int row, int col) {
      const Floats<2> pair = widen_pair<T>(squares[col / 16][col / 8 % 2 * 2 + row / 8]);
      even = pair[0], odd = pair[1];
    });
    return x;
  }
};

/// A strip on its way from a matrix of [tokens, columns].
template <class T>
struct FetchedStrip {
  Pack<uint32_t, 2> quads[kChunk / 8];

  /// The last token stands in for those that the chunk lacks, whose factors are zero.
  __device__ __forceinline__ void fetch(const T* first, int stride, int tokens) {
#pragma unroll
    for (int n = 0; n < kChunk / 8; ++n) {
      const int offset = min(8 * n + lane_row(), tokens - 1) * stride + 2 * lane_col();
      quads[n] = load_raw<2>(reinterpret_cast<const uint32_t*>(first + offset));
    }
  }

  __device__ __forceinline__ Rounded<T, kChunk> strip() const {
    Rounded<T, kChunk> x;
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) x.squares[i / 4][i % 4] = transposed(quads[i / 2][i % 2]);
    return x;
  }
};

template <class T>
__device__ __forceinline__ void store_strip(T* first, int stride, int tokens, const Rounded<T, kChunk>& x) {
  T* to = first + (lane_row() * stride + 2 * lane_col());
#pragma unroll
  for (int n = 0; n < kChunk / 8; ++n, to += 8 * stride) {
    const Pairs& square = x.squares[n / 2];
    const Pack<uint32_t, 2> quad{transposed(square[n % 2 * 2]), transposed(square[n % 2 * 2 + 1])};
    if (8 * n + lane_row() < tokens) store_raw(reinterpret_cast<uint32_t*>(to), quad);
  }
}

template <class T>
__device__ __forceinline__ void save_state(Square (&to)[kDim / 16], const Rounded<T, kDim>& state) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = own_col(i % 2);
#pragma unroll
    for (int n = 0; n < kDim / 16; ++n)
      to[n].words[row / 8 + i / 2 * 2][row % 8 * 4 + lane() % 4] = state.squares[n][i];
  }
}

/// Each token's column times its factor.
__device__ __forceinline__ Strip scaled(Strip x, const float* factors, float sign = 1) {
  x.for_pairs([&](float& even, float& odd, int, int col) {
    const Floats<2> pair = load<2>(factors + col + lane_col());
    even *= sign * pair[0], odd *= sign * pair[1];
  });
  return x;
}

/// x · tileᵀ
template <class T>
__device__ __forceinline__ Strip times_rows(const Rounded<T, kDim>& x, const Tile<kChunk, kDim>& tile) {
  Strip product;
  product.add_gemm<T, kDim>(x, [&](int n, int k) { return tile.load_b<Major::k>(n, k); });
  return product;
}

/// state += x · tile
template <class T>
__device__ __forceinline__ void add_outer(State& state, const Strip& x, const Tile<kChunk, kDim>& tile) {
  state.add_gemm<T, kChunk>(Rounded<T, kChunk>(x), [&](int n, int k) { return tile.load_b<Major::mn>(n, k); });
}

/// sum + x · triangleᵀ for `Major::k`, and sum + x · triangle for `Major::mn`.
template <Major kMajor, class T>
__device__ __forceinline__ Rounded<T, kChunk> add_triangle(Strip sum, const Rounded<T, kChunk>& x,
                                                           const Triangle& triangle) {
#pragma unroll
  for (int k = 0; k < kSquares; ++k) {
#pragma unroll
    for (int n = 0; n < kSquares; ++n) {
      if (kMajor == Major::k ? k > n : k < n) continue;
      add_square<T>(sum, n, x.squares[k], triangle.at(max(n, k), min(n, k)).template load_b<kMajor>());
    }
  }
  return Rounded<T, kChunk>(sum);
}

__device__ __forceinline__ void decay(State& state, const Decays& decays) {
  const float factor = decays.from_start[kChunk - 1];
  state.for_each([=](float& value, int, int) { value *= factor; });
}

/// A warp's part of a scan.
template <class T>
struct Scan {
  const Pass<T>& pass;
  Segment segment;
  int head, col;  // The first of its columns, within the head.
  int parent, chunks;
  int q_col;

  __device__ explicit Scan(const Pass<T>& pass)
      : pass(pass),
        segment(pass.segments[blockIdx.x / kBlocksPerHead / pass.value_heads]),
        head(blockIdx.x / kBlocksPerHead % pass.value_heads),
        col((blockIdx.x % kBlocksPerHead * kWarps + warp()) * 16),
        parent(pass.segments.parent_of(segment.index)),
        chunks((segment.length + kChunk - 1) / kChunk),
        q_col(pass.heads.q_col((pass.first_head + head) / pass.heads.group())) {}

  __device__ bool has_children() const { return pass.segments.parent_of(segment.index + 1) == segment.index; }
  __device__ int value_col() const { return (pass.first_head + head) * kDim + col; }
  __device__ Chunk chunk(int index) const { return {segment, index * kChunk}; }

  __device__ __forceinline__ void fetch(Stage& stage, const Chunk& chunk, bool with_queries) const {
    const T* q = pass.qkv[chunk.row()] + q_col;
    fill_rows<kThreads>(stage.k, q + pass.heads.key_cols(), pass.qkv.stride, chunk.tokens());
    copy_record<kThreads>(stage.factors, &pass.factors(chunk.slot(), head));
    if (with_queries) fill_rows<kThreads>(stage.q, q, pass.qkv.stride, chunk.tokens());
  }

  /// Calls `body(even, odd, address)` for a state in fp32, where `row_at(i)` is the row of the warp's column i.
  template <class RowAt, class Body>
  __device__ __forceinline__ static void for_state(State& state, const RowAt& row_at, const Body& body) {
    float* const rows[] = {row_at(own_col(0)) + lane_col(), row_at(own_col(1)) + lane_col()};
    state.for_pairs([&](float& even, float& odd, int row, int d) { body(even, odd, rows[row / 8] + d); });
  }

  template <class RowAt>
  __device__ __forceinline__ static void read(State& state, const RowAt& row_at) {
    for_state(state, row_at, [](float& even, float& odd, const float* from) {
      const Floats<2> pair = load<2>(from);
      even = pair[0], odd = pair[1];
    });
  }

  template <class RowAt>
  __device__ __forceinline__ static void write(State state, const RowAt& row_at) {
    for_state(state, row_at, [](float even, float odd, float* to) { store_raw(to, Floats<2>{even, odd}); });
  }

  __device__ auto parent_rows(bool gradient, int index) const {
    return [this, gradient, index](int i) { return pass.parent_row(gradient, index, head, col + i); };
  }
};

/// For the segments with a parent or those without, as `children` says. With `kSaves` it keeps S and U, and has no
/// readout.
template <class T, bool kSaves>
__global__ void __launch_bounds__(kThreads, 2)
    delta_scan(Matrix<T> readout, const __grid_constant__ Pass<T> pass, const __grid_constant__ DeltaStatePages pages,
               bool children) {
  if constexpr (kIsCompiled<T>) {
    auto& pipeline = shared_as<Pipeline<Stage>>();
    pdl_wait();
    const Scan<T> scan(pass);
    if ((scan.parent >= 0) != children) return;
    const auto page_rows = [&](bool written) {
      return [&, written](int i) { return pages.matrix(scan.segment, written, scan.value_col() + i, 0); };
    };
    State state;
    if (children) scan.read(state, scan.parent_rows(false, scan.parent));
    if (!kSaves && pages.is_read(scan.segment)) scan.read(state, page_rows(false));

    FetchedStrip<T> values;
    const auto fetch_values = [&](const Chunk& chunk) {
      values.fetch(pass.v(chunk.row(), scan.head) + scan.col, pass.qkv.stride, chunk.tokens());
    };
    if (scan.chunks > 0) fetch_values(scan.chunk(0));
    for (int index = 0; index < scan.chunks; ++index) {
      const Chunk chunk = scan.chunk(index);
      const Stage& stage =
          pipeline.advance(index, scan.chunks, [&](Stage& to, int step) { scan.fetch(to, scan.chunk(step), !kSaves); });
      const Decays& decays = stage.factors.decays;
      const Rounded<T, kDim> before(state);
      if constexpr (kSaves) save_state(pass.state(chunk.slot(), scan.head).squares[scan.col / 16], before);

      const Strip recalled = scaled(times_rows(before, stage.k), decays.from_start);
      Strip errors = values.strip().widened();
      fetch_values(scan.chunk(min(index + 1, scan.chunks - 1)));
      errors.for_pairs([&](float& even, float& odd, int row, int col) {
        even -= recalled.at[0][col / 8][row / 4], odd -= recalled.at[0][col / 8][row / 4 + 1];
      });
      const auto updates = add_triangle<Major::k>({}, Rounded<T, kChunk>(errors), stage.factors.solve);
      if constexpr (kSaves) {
        store_strip(pass.updates(chunk.row(), scan.head) + scan.col, pass.value_heads * kDim, chunk.tokens(), updates);
      } else {
        const Strip carried = scaled(times_rows(before, stage.q), decays.from_start);
        store_strip(readout[chunk.row()] + scan.value_col(), readout.stride, chunk.tokens(),
                    add_triangle<Major::k>(carried, updates, stage.factors.scores));
      }
      decay(state, decays);
      add_outer<T>(state, scaled(updates.widened(), decays.to_end), stage.k);
    }

    if (!kSaves && pages.is_written(scan.segment)) scan.write(state, page_rows(true));
    if (!scan.has_children()) return;
    scan.write(state, scan.parent_rows(false, scan.segment.index));
    if (kSaves) scan.write({}, scan.parent_rows(true, scan.segment.index));
  }
}

/// Keeps each dS', and writes dV over V:
///
///   dU = Pᵀ dO + diag(exp(γ[last] - γ)) K dS'
///   dV = Tᵀ dU
///   dS = exp(γ[last]) dS' + Qᵀ diag(exp γ) dO - Kᵀ diag(exp γ) dV
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    delta_scan_back(Matrix<T> d_readout, const __grid_constant__ Pass<T> pass, bool children) {
  if constexpr (kIsCompiled<T>) {
    auto& pipeline = shared_as<Pipeline<Stage>>();
    pdl_wait();
    const Scan<T> scan(pass);
    if ((scan.parent >= 0) != children || scan.chunks == 0) return;
    State d_state;
    if (scan.has_children()) scan.read(d_state, scan.parent_rows(true, scan.segment.index));

    const auto chunk_at = [&](int step) { return scan.chunk(scan.chunks - 1 - step); };
    FetchedStrip<T> fetched;
    const auto fetch_gradient = [&](const Chunk& chunk) {
      fetched.fetch(d_readout[chunk.row()] + scan.value_col(), d_readout.stride, chunk.tokens());
    };
    fetch_gradient(chunk_at(0));
    for (int step = 0; step < scan.chunks; ++step) {
      const Chunk chunk = chunk_at(step);
      const Stage& stage =
          pipeline.advance(step, scan.chunks, [&](Stage& to, int next) { scan.fetch(to, chunk_at(next), true); });
      const Decays& decays = stage.factors.decays;
      const Rounded<T, kDim> after(d_state);
      save_state(pass.d_state(chunk.slot(), scan.head).squares[scan.col / 16], after);

      const Strip carried = scaled(times_rows(after, stage.k), decays.to_end);
      const Rounded<T, kChunk> d_outputs = fetched.strip();
      fetch_gradient(chunk_at(min(step + 1, scan.chunks - 1)));
      const auto d_updates = add_triangle<Major::mn>(carried, d_outputs, stage.factors.scores);
      const auto d_values = add_triangle<Major::mn>({}, d_updates, stage.factors.solve);
      store_strip(pass.v(chunk.row(), scan.head) + scan.col, pass.qkv.stride, chunk.tokens(), d_values);
      decay(d_state, decays);
      add_outer<T>(d_state, scaled(d_outputs.widened(), decays.from_start), stage.q);
      add_outer<T>(d_state, scaled(d_values.widened(), decays.from_start, -1), stage.k);
    }

    if (!children) return;
    scan.for_state(d_state, scan.parent_rows(true, scan.parent), [](float even, float odd, float* to) {
      atomic_add(to, Floats<2>{even, odd});
    });
  }
}

template <class T>
Grid scan_grid(const Context& context, const Pass<T>& pass) {
  const unsigned blocks = pass.segments.count() * pass.value_heads * kBlocksPerHead;
  return {blocks, kThreads, pipeline_stages(context.build.capability) * sizeof(Stage)};
}

/// Parents first, since their children start from their end.
template <bool kSaves, class T>
void scan_forward(const Context& context, const GatedDeltaNet& op, const Pass<T>& pass) {
  compute_factors(context, op, pass, kSaves);
  for (const bool children : {false, true}) {
    if (children && !op.sequences.parents) break;
    launch(context, delta_scan<T, kSaves>, scan_grid(context, pass), op.readout, pass, DeltaStatePages(op), children);
  }
}

}  // namespace
}  // namespace onefit::cuda::delta

namespace onefit::cuda {

using namespace delta;

void chunked_delta_rule(const Context& context, const GatedDeltaNet& op, const Tensor& qkv) {
  const ChunkedDeltaWorkspace layout(op, false);
  for (int first = 0; first < op.heads.key; first += layout.pass_key_heads)
    scan_forward<false>(context, op, Pass<Fp16>(context, op, qkv, layout, first));
}

void chunked_delta_rule_backward(const Context& context, const GatedDeltaNetBackward& op, const Tensor& qkv) {
  const GatedDeltaNet& forward = op.forward;
  const ChunkedDeltaWorkspace layout(forward, true);
  with_16_bits(qkv.dtype, [&]<class T>() {
    for (int first = 0; first < forward.heads.key; first += layout.pass_key_heads) {
      const Pass<T> pass(context, forward, qkv, layout, first);
      scan_forward<true>(context, forward, pass);
      if (forward.sequences.parents)
        launch(context, delta_scan_back<T>, scan_grid(context, pass), op.d_out, pass, true);
      launch(context, delta_scan_back<T>, scan_grid(context, pass), op.d_out, pass, false);
      compute_gradients(context, op, pass);
    }
  });
}

}  // namespace onefit::cuda
