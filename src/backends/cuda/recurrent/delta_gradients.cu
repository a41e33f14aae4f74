// The gradients of a chunk's Q, K, a and b; see delta_chunks.cuh. With G = dO Uᵀ * D, and W the strict lower triangle
// of -dV Uᵀ * D:
//
//   dQ = diag(exp γ) dO Sᵀ + G K
//   dK = (W K - diag(exp γ) dV Sᵀ) + (Gᵀ Q + Wᵀ K + diag(exp(γ[last] - γ)) U dS'ᵀ)
//
// The first part of dK is that of the keys as readers, whose terms grow with their γ as a query's do. The second is
// that of the keys as writers, whose terms fall with it. So dγ = q · dQ + k · (first part - second part), in which what
// cancels does so in fp32, as both sides come from the same rounded G and W.
//
// A block has one key head, and sums over the value heads of its group. A warp has 16 tokens and half of the key size.
#include "backends/cuda/recurrent/delta_chunks.cuh"

namespace onefit::cuda::delta {
namespace {

constexpr int kWarps = 2 * kSquares, kThreads = kWarps * kWarp;
constexpr int kHalf = kDim / 2;

using Part = WarpTile<16, kHalf>;

/// So many columns of the values.
template <int kCols>
struct Slice {
  Tile<kChunk, kCols> d_outputs, d_values, updates;
  Square state[kCols / 16][kDim / 16], d_state[kCols / 16][kDim / 16];
};

/// What the warps exchange once a head's last slice is spent.
struct Exchange {
  Triangle g, w;
  float d_cumulative[2][kChunk];  // from each half of the key size
  float d_total[kWarps];          // of γ[last]
  float d_beta[kChunk];           // times β²
};

template <int kCols>
struct Stage {
  union {
    Slice<kCols> slice;
    Exchange exchange;
  };
  Gates gates;  // with a head's last slice
};

constexpr int slice_cols(int capability) { return shared_memory_limit(capability) >= 160 * kKiB ? 64 : 32; }
constexpr int kSliceCols = slice_cols(kCapability), kSlices = kDim / kSliceCols;

struct Shared {
  Tile<kChunk, kDim> q, k;
  Pipeline<Stage<kSliceCols>> pipeline;
};

constexpr size_t shared_bytes(int capability) {
  const size_t stage = slice_cols(capability) == 64 ? sizeof(Stage<64>) : sizeof(Stage<32>);
  return 2 * sizeof(Tile<kChunk, kDim>) + pipeline_stages(capability) * stage;
}

static_assert(sizeof(Shared) == shared_bytes(kCapability) && sizeof(Shared) <= shared_memory_limit(kCapability));

template <class T>
struct Outputs {
  Matrix<T> d_in;
  float *d_a_log, *d_dt_bias;
};

/// A warp's sums for one value head. The two warps of a scheduler have as many squares of a triangle as any other two.
template <class T>
struct HeadSums {
  const int half = warp() / kSquares;
  const int square = half == 0 ? warp() : kWarps - 1 - warp();  // of the tokens
  Part d_q, d_reader, d_writer;
  WarpTile<16, kChunk> products;  // dO Uᵀ in the first half's warps, dV Uᵀ in the second's
  float states_dot = 0;           // S · dS'

  __device__ __forceinline__ void add(const Slice<kSliceCols>& slice) {
#pragma unroll
    for (int k = 0; k < kSliceCols; k += 16) {
      const Pairs d_outputs = slice.d_outputs.load_a<Major::k>(16 * square, k);
      const Pairs d_values = slice.d_values.load_a<Major::k>(16 * square, k);
      const Pairs updates = slice.updates.load_a<Major::k>(16 * square, k);
#pragma unroll
      for (int n = 0; n < kHalf / 16; ++n) {
        const Pairs state = slice.state[k / 16][half * kHalf / 16 + n].load_b<Major::mn>();
        const Pairs d_state = slice.d_state[k / 16][half * kHalf / 16 + n].load_b<Major::mn>();
        add_square<T>(d_q, n, d_outputs, state);
        add_square<T>(d_reader, n, d_values, state);
        add_square<T>(d_writer, n, updates, d_state);
      }
      const Floats<8> state = unpair<T>(load_pairs(&slice.state[k / 16][warp()].words[0][0] + 4 * lane()));
      const Floats<8> d_state = unpair<T>(load_pairs(&slice.d_state[k / 16][warp()].words[0][0] + 4 * lane()));
#pragma unroll
      for (int i = 0; i < 8; ++i) states_dot += state[i] * d_state[i];
      const Pairs left = half == 0 ? d_outputs : d_values;
#pragma unroll
      for (int n = 0; n < kSquares; ++n) {
        if (n <= square) add_square<T>(products, n, left, slice.updates.load_b<Major::k>(16 * n, k));
      }
    }
  }

  /// This lane's terms of the dot products of its two rows with those of a tile.
  __device__ __forceinline__ Floats<2> dots(const Part& part, const Tile<kChunk, kDim>& tile) const {
    Floats<2> sums{};
#pragma unroll
    for (int n = 0; n < kHalf / 16; ++n) {
      const Floats<8> x = unpair<T>(tile.load_a<Major::k>(16 * square, half * kHalf + 16 * n));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 2 % 2] += x[i] * part.at[0][2 * n + i / 4][i % 4];
    }
    return sums;
  }

  /// Applies the decays to what came through the states, and shares G and W.
  __device__ __forceinline__ void share(Exchange& exchange, const Gates& gates, const Shared& shared) {
    const int first = 16 * square;
    const Decays& decays = gates.decays;
    d_q.for_each([&](float& value, int row, int) { value *= decays.from_start[first + lane_row() + row]; });
    d_reader.for_each([&](float& value, int row, int) { value *= -decays.from_start[first + lane_row() + row]; });
    d_writer.for_each([&](float& value, int row, int) { value *= decays.to_end[first + lane_row() + row]; });
    const Floats<2> written = dots(d_writer, shared.k);
    const float d_total = warp_reduce(written[0] + written[1] + decays.from_start[kChunk - 1] * states_dot);
    Triangle& triangle = half == 0 ? exchange.g : exchange.w;
    Pairs squares[kSquares];
    float diagonal[2] = {};
#pragma unroll
    for (int n = 0; n < kSquares; ++n) {
      if (n > square) break;
      squares[n] = map_square<T>(products, n, [&](float value, int row, int col) {
        if (col == first + row) diagonal[row >= 8 ? 1 : 0] = value;
        const float decayed = value * fast_exp2(gates.cumulative[first + row] - gates.cumulative[col]);
        return col > first + row - half ? 0 : half == 0 ? decayed : -decayed;
      });
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSquares; ++n) {
      if (n <= square) triangle.at(square, n).store(squares[n]);
    }
    if (lane() == 0) exchange.d_total[warp()] = d_total;
    if (half == 1 && lane_col() == lane_row() / 2 * 2) {
      exchange.d_beta[first + lane_row()] = diagonal[0];
      exchange.d_beta[first + lane_row() + 8] = diagonal[1];
    }
    __syncthreads();
  }

  /// Adds what came through the chunk's own tokens.
  __device__ __forceinline__ void finish(Exchange& exchange, const Shared& shared) {
#pragma unroll 1
    for (int other = 0; other < kSquares; ++other) {
      const auto rows_of = [&](const Tile<kChunk, kDim>& tile, int n) {
        return tile.load_b<Major::mn>(half * kHalf + 16 * n, 16 * other);
      };
      if (other <= square) {
        const Pairs g = exchange.g.at(square, other).load_a<Major::k>();
        const Pairs w = exchange.w.at(square, other).load_a<Major::k>();
#pragma unroll
        for (int n = 0; n < kHalf / 16; ++n) {
          const Pairs keys = rows_of(shared.k, n);
          add_square<T>(d_q, n, g, keys);
          add_square<T>(d_reader, n, w, keys);
        }
      }
      if (other >= square) {
        const Pairs g = exchange.g.at(other, square).load_a<Major::mn>();
        const Pairs w = exchange.w.at(other, square).load_a<Major::mn>();
#pragma unroll
        for (int n = 0; n < kHalf / 16; ++n) add_square<T>(d_writer, n, g, rows_of(shared.q, n));
#pragma unroll
        for (int n = 0; n < kHalf / 16; ++n) add_square<T>(d_writer, n, w, rows_of(shared.k, n));
      }
    }
    const Floats<2> queried = dots(d_q, shared.q), read = dots(d_reader, shared.k), written = dots(d_writer, shared.k);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = warp_reduce<4>(queried[i] + read[i] - written[i]);
      if (lane_col() == 0) exchange.d_cumulative[half][16 * square + lane_row() + 8 * i] = sum;
    }
    __syncthreads();
  }
};

/// By one warp, two tokens a lane. A token's log decay is a term of γ from there on.
template <class T>
__device__ __forceinline__ void write_gate_gradients(const Outputs<T>& outputs, const Exchange& exchange,
                                                     const Gates& gates, const DeltaHeads& heads, const Chunk& chunk,
                                                     int head) {
  const auto d_cumulative = [&](int token) {
    return exchange.d_cumulative[0][token] + exchange.d_cumulative[1][token];
  };
  float sum = d_cumulative(2 * lane()) + d_cumulative(2 * lane() + 1);
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float after = __shfl_down_sync(kFullMask, sum, distance);
    if (lane() + distance < kWarp) sum += after;
  }
  for (const float part : exchange.d_total) sum += part;
  float d_a_log = 0, d_dt_bias = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane() + i;
    const float d_log_decay = i == 0 ? sum : sum - d_cumulative(token - 1), d_a = d_log_decay * gates.a_slope[token];
    d_a_log += d_log_decay * gates.log_decay[token];
    d_dt_bias += d_a;
    if (token >= chunk.tokens()) continue;
    T* row = outputs.d_in[chunk.row() + token];
    row[heads.a_col(head)] = static_cast<T>(d_a);
    row[heads.b_col(head)] = static_cast<T>(exchange.d_beta[token] * gates.b_slope[token]);
  }
  d_a_log = warp_reduce(d_a_log), d_dt_bias = warp_reduce(d_dt_bias);
  if (lane() == 0 && outputs.d_a_log != nullptr) atomicAdd(outputs.d_a_log + head, d_a_log);
  if (lane() == 0 && outputs.d_dt_bias != nullptr) atomicAdd(outputs.d_dt_bias + head, d_dt_bias);
}

/// Through the warp's own part of a tile, so that it writes whole lines.
template <class T>
__device__ __forceinline__ void store_part(T* first, int stride, int tokens, Part& part, Tile<kChunk, kDim>& tile,
                                           int first_token, int first_col) {
  part.for_pairs([&](float even, float odd, int row, int col) {
    tile.pair(first_token + lane_row() + row, first_col + lane_col() + col) = pair_of<T>(even, odd);
  });
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = first_token + 4 * i + lane() / 8, col = first_col + lane() % 8 * 8;
    if (token < tokens) store_pairs(first + token * stride + col, tile.chunk(token, col / 8));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    delta_gradients(const __grid_constant__ Outputs<T> outputs, Matrix<T> d_readout,
                    const __grid_constant__ Pass<T> pass) {
  if constexpr (kIsCompiled<T>) {
    auto& shared = shared_as<Shared>();
    const int slot = blockIdx.x / pass.key_heads, group = pass.heads.group();
    const int first_head = blockIdx.x % pass.key_heads * group;
    pdl_wait();
    const Chunk chunk = Chunk::in_slot(pass.segments, slot);
    const int row = chunk.row(), tokens = chunk.tokens();
    if (tokens <= 0) return;
    fill_rows<kThreads>(shared.q, pass.q(row, first_head), pass.qkv.stride, tokens);
    fill_rows<kThreads>(shared.k, pass.k(row, first_head), pass.qkv.stride, tokens);
    const auto fetch = [&](Stage<kSliceCols>& stage, int step) {
      const int head = first_head + step / kSlices, col = step % kSlices * kSliceCols;
      Slice<kSliceCols>& slice = stage.slice;
      fill_rows<kThreads>(slice.d_outputs, d_readout[row] + (pass.first_head + head) * kDim + col, d_readout.stride,
                          tokens);
      fill_rows<kThreads>(slice.d_values, pass.v(row, head) + col, pass.qkv.stride, tokens);
      fill_rows<kThreads>(slice.updates, pass.updates(row, head) + col, pass.value_heads * kDim, tokens);
      copy_record<kThreads>(slice.state, pass.state(slot, head).squares[col / 16]);
      copy_record<kThreads>(slice.d_state, pass.d_state(slot, head).squares[col / 16]);
      if (step % kSlices == kSlices - 1) copy_record<kThreads>(stage.gates, &pass.gates(slot, head));
    };

    Part d_q, d_k;
    for (int member = 0; member < group; ++member) {
      HeadSums<T> sums;
      Stage<kSliceCols>* stage = nullptr;
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        stage = &shared.pipeline.advance(member * kSlices + slice, group * kSlices, fetch);
        sums.add(stage->slice);
      }
      sums.share(stage->exchange, stage->gates, shared);
      sums.finish(stage->exchange, shared);
      if (warp() == 0) {
        write_gate_gradients(outputs, stage->exchange, stage->gates, pass.heads, chunk,
                             pass.first_head + first_head + member);
      }
#pragma unroll
      for (int i = 0; i < kHalf / 2; ++i) {
        d_q.at[0][i / 4][i % 4] += sums.d_q.at[0][i / 4][i % 4];
        d_k.at[0][i / 4][i % 4] += sums.d_reader.at[0][i / 4][i % 4] + sums.d_writer.at[0][i / 4][i % 4];
      }
      if (member + 1 < group) continue;
      store_part(pass.q(row, first_head), pass.qkv.stride, tokens, d_q, shared.q, 16 * sums.square, sums.half * kHalf);
      store_part(pass.k(row, first_head), pass.qkv.stride, tokens, d_k, shared.k, 16 * sums.square, sums.half * kHalf);
    }
  }
}

}  // namespace

template <class T>
void compute_gradients(const Context& context, const GatedDeltaNetBackward& op, const Pass<T>& pass) {
  const Grid grid{slots_of(op.forward) * pass.key_heads, kThreads, shared_bytes(context.build.capability)};
  const Outputs<T> outputs{op.d_in, op.d_weights.a_log.row<float>(), op.d_weights.dt_bias.row<float>()};
  launch(context, delta_gradients<T>, grid, outputs, op.d_out, pass);
}

template void compute_gradients(const Context&, const GatedDeltaNetBackward&, const Pass<Fp16>&);
template void compute_gradients(const Context&, const GatedDeltaNetBackward&, const Pass<Bf16>&);

}  // namespace onefit::cuda::delta
