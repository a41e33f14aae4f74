// T and P of each chunk; see delta_chunks.cuh. A block has one key head, and a warp 16 tokens.
#include "backends/cuda/recurrent/delta_chunks.cuh"

namespace onefit::cuda::delta {
namespace {

constexpr int kThreads = kSquares * kWarp;

/// A gate is shut below e to this. The bound keeps differences of γ precise, and 1 / β finite.
constexpr float kLeastLog = -30;

/// Of one value head.
struct TokenGates {
  float cumulative[kChunk], beta[kChunk];
};

struct Shared {
  Tile<kChunk, kDim> q, k;
  Triangle system;  // fp16: the squares below the diagonal, and the inverses of those on it
  alignas(16) float diagonal[kSquares][16][16];
  TokenGates gates[kSquares];  // Each warp opens those of one head.
};

/// By one warp, two tokens a lane. Those that the chunk lacks neither decay nor write.
template <class In>
__device__ __forceinline__ void open_gates(TokenGates& shared, Decays& decays, Gates* kept,
                                           const DeltaNetInputs<In>& inputs, const Chunk& chunk, int head) {
  DeltaGates gates[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane() + i;
    gates[i] = token < chunk.tokens() ? inputs.gates(chunk.row() + token, head) : DeltaGates{};
    if (gates[i].log_decay < kLeastLog) gates[i].log_decay = kLeastLog, gates[i].a_slope = 0;
  }
  float sum = (gates[0].log_decay + gates[1].log_decay) * kLog2E;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float before = __shfl_up_sync(kFullMask, sum, distance);
    if (lane() >= distance) sum += before;
  }
  const float total = __shfl_sync(kFullMask, sum, kWarp - 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane() + i;
    const float cumulative = i == 0 ? sum - gates[1].log_decay * kLog2E : sum, beta = gates[i].beta;
    const float from_start = exp2f(cumulative), to_end = exp2f(total - cumulative);
    shared.cumulative[token] = cumulative;
    shared.beta[token] = beta;
    decays.from_start[token] = from_start;
    decays.to_end[token] = to_end;
    if (kept == nullptr) continue;
    kept->decays.from_start[token] = from_start;
    kept->decays.to_end[token] = to_end;
    kept->cumulative[token] = cumulative;
    kept->log_decay[token] = gates[i].log_decay;
    kept->a_slope[token] = gates[i].a_slope;
    kept->b_slope[token] = beta > expf(kLeastLog) ? (1 - beta) / beta : 0;
  }
}

/// Replaces a strictly lower triangular A by (I + A)⁻¹: forward substitution in fp32, with a lane for each column.
__device__ __forceinline__ void invert(float (&square)[16][16]) {
  const int col = lane() % 16;
  float x[16];
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    x[row] = row == col ? 1 : 0;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const Quad a = load<4>(&square[row][first]);
#pragma unroll
      for (int i = first; i < first + 4 && i < row; ++i) x[row] -= a[i - first] * x[i];
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    if (lane() < 16) square[row][col] = x[row];
  }
  __syncwarp();
}

/// The warp's rows of the whole inverse X, from the diagonal leftwards: X[w, j] = -(Σ X[w, m] A[m, j]) X[j, j] over
/// j < m <= w. Unlike a series in powers of A, this forms nothing large however alike the keys are.
__device__ __forceinline__ WarpTile<16, kChunk> inverse_rows(const Shared& shared) {
  WarpTile<16, kChunk> x;
#pragma unroll
  for (int j = kSquares - 1; j >= 0; --j) {
    if (j == warp()) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        x.at[0][2 * j + i / 4][i % 4] = shared.diagonal[j][lane_row() + i / 2 % 2 * 8][i / 4 * 8 + lane_col() + i % 2];
    } else if (j < warp()) {
      WarpTile<16, 16> sum;
#pragma unroll
      for (int m = j + 1; m < kSquares; ++m) {
        if (m <= warp()) add_square<Fp16>(sum, 0, x.as_a<Fp16>(0, 16 * m), shared.system.at(m, j).load_b<Major::mn>());
      }
      sum.for_each([](float& value, int, int) { value = -value; });
      add_square<Fp16>(x, j, sum.as_a<Fp16>(0, 0), shared.system.at(j, j).load_b<Major::mn>());
    }
  }
  return x;
}

/// For the value heads from `first_head` on, whose gates are in shared memory.
template <class T>
__device__ __forceinline__ void write_factors(Shared& shared, const Pass<T>& pass, int slot, int first_head,
                                              int heads) {
  const int w = warp();
  WarpTile<16, kChunk> qk, kk;
#pragma unroll
  for (int d = 0; d < kDim; d += 16) {
    const Pairs q = shared.q.load_a<Major::k>(16 * w, d), k = shared.k.load_a<Major::k>(16 * w, d);
#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      if (j > w) break;
      const Pairs keys = shared.k.load_b<Major::k>(16 * j, d);
      add_square<T>(qk, j, q, keys);
      add_square<T>(kk, j, k, keys);
    }
  }

#pragma unroll 1
  for (int member = 0; member < heads; ++member) {
    Factors& factors = pass.factors(slot, first_head + member);
    const TokenGates& gates = shared.gates[member];
    const auto decayed = [&](float value, int row, int col) {
      const float decay = fast_exp2(gates.cumulative[16 * w + row] - gates.cumulative[col]);
      return col <= 16 * w + row ? value * decay : 0;
    };
#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      if (j > w) break;
      factors.scores.at(w, j).store(map_square<T>(qk, j, decayed));
      const Pairs square = map_square<Fp16>(kk, j, [&](float value, int row, int col) {
        value = decayed(value, row, col) * gates.beta[16 * w + row];
        if (j == w) shared.diagonal[w][row][col % 16] = value;
        return value;
      });
      if (j < w) shared.system.at(w, j).store(square);
    }
    invert(shared.diagonal[w]);
    shared.system.at(w, w).store(
        map_square<Fp16>({}, 0, [&](float, int row, int col) { return shared.diagonal[w][row][col]; }));
    __syncthreads();
    const WarpTile<16, kChunk> x = inverse_rows(shared);
#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      if (j > w) break;
      factors.solve.at(w, j).store(
          map_square<T>(x, j, [&](float value, int, int col) { return value * gates.beta[col]; }));
    }
    __syncthreads();
  }
}

template <class In, class T>
__global__ void __launch_bounds__(kThreads, 4)
    delta_factors(const __grid_constant__ Pass<T> pass, const __grid_constant__ DeltaNetInputs<In> inputs,
                  bool keeps_gates) {
  if constexpr (kIsCompiled<In>) {
    auto& shared = shared_as<Shared>();
    const int slot = blockIdx.x / pass.key_heads, group = pass.heads.group();
    const int first_head = blockIdx.x % pass.key_heads * group, end = first_head + group;
    pdl_wait();
    const Chunk chunk = Chunk::in_slot(pass.segments, slot);
    if (chunk.tokens() <= 0) return;
    fill_rows<kThreads>(shared.q, pass.q(chunk.row(), first_head), pass.qkv.stride, chunk.tokens());
    fill_rows<kThreads>(shared.k, pass.k(chunk.row(), first_head), pass.qkv.stride, chunk.tokens());
    for (int first = first_head; first < end; first += kSquares) {
      if (const int head = first + warp(); head < end) {
        open_gates(shared.gates[warp()], pass.factors(slot, head).decays,
                   keeps_gates ? &pass.gates(slot, head) : nullptr, inputs, chunk, pass.first_head + head);
      }
      wait_for_copies();
      __syncthreads();
      write_factors(shared, pass, slot, first, min(kSquares, end - first));
    }
  }
}

}  // namespace

template <class T>
void compute_factors(const Context& context, const GatedDeltaNet& op, const Pass<T>& pass, bool keeps_gates) {
  const Grid grid{slots_of(op) * pass.key_heads, kThreads, sizeof(Shared)};
  if (op.in.dtype == DType::bf16)
    return launch(context, delta_factors<Bf16, T>, grid, pass, DeltaNetInputs<Bf16>(op), keeps_gates);
  launch(context, delta_factors<T, T>, grid, pass, DeltaNetInputs<T>(op), keeps_gates);
}

template void compute_factors(const Context&, const GatedDeltaNet&, const Pass<Fp16>&, bool);
template void compute_factors(const Context&, const GatedDeltaNet&, const Pass<Bf16>&, bool);

}  // namespace onefit::cuda::delta
