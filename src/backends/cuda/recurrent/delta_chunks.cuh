// The delta rule in chunks of 64 tokens, as GEMMs (Yang et al., "Gated Delta Networks"). For one value head, let γ be
// the sum of the log decays from the chunk's start, D[i, j] = exp(γ[i] - γ[j]) for j <= i, and S the state at its
// start:
//
//   T  = (I + strict lower triangle of diag(β) (K Kᵀ * D))⁻¹ diag(β)     `delta_factors`, for all chunks at once
//   P  = Q Kᵀ * D
//
//   U  = T (V - diag(exp γ) K S)                                         `delta_scan`, chunk after chunk
//   O  = diag(exp γ) Q S + P U
//   S' = exp(γ[last]) S + Kᵀ diag(exp(γ[last] - γ)) U
//
// No exponent is positive, and no element of T or P is above 1. The backward pass scans again to keep each S and U,
// scans back for each dS' and dV, and then `delta_gradients` gives the rest for all chunks at once.
#pragma once

#include "backends/cuda/recurrent/delta_net.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda::delta {

constexpr int kSquares = kChunk / 16;  // along a chunk

/// 16 x 16 numbers of 16 bits, as the four 8 x 8 matrices of `mma`'s A operand. It is written and read without bank
/// conflicts, and in whole lines of global memory.
struct alignas(128) Square {
  uint32_t words[4][kWarp];

  __device__ __forceinline__ void store(const Pairs& a) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i][lane()] = a[i];
  }

  /// As those of `Tile`.
  template <Major kMajor>
  __device__ __forceinline__ Pairs load_a() const {
    return kMajor == Major::k ? load<false, false>() : load<true, true>();
  }
  template <Major kMajor>
  __device__ __forceinline__ Pairs load_b() const {
    return kMajor == Major::k ? load<false, true>() : load<true, false>();
  }

 private:
  template <bool kTransposed, bool kSwapped>
  __device__ __forceinline__ Pairs load() const {
    const int quarter = kSwapped ? lane() / 16 + lane() / 8 % 2 * 2 : lane() / 8;
    return ldmatrix<kTransposed>(shared_address(&words[quarter][lane() % 8 * 4]));
  }
};

/// The lower triangle of [chunk, chunk].
struct Triangle {
  Square squares[kSquares * (kSquares + 1) / 2];

  __device__ Square& at(int row, int col) { return squares[row * (row + 1) / 2 + col]; }
  __device__ const Square& at(int row, int col) const { return squares[row * (row + 1) / 2 + col]; }
};

struct alignas(16) Decays {
  float from_start[kChunk];  ///< exp γ
  float to_end[kChunk];      ///< exp(γ[last] - γ)
};

/// What the scans need of a chunk and a value head.
struct Factors {
  Triangle solve;   ///< T
  Triangle scores;  ///< P
  Decays decays;
};

/// What the gradients need.
struct Gates {
  Decays decays;
  float cumulative[kChunk];  ///< γ / ln 2
  float log_decay[kChunk];
  float a_slope[kChunk];
  float b_slope[kChunk];  ///< (1 - β) / β
};

static_assert(sizeof(Factors) == ChunkedDeltaWorkspace::kFactorBytes);
static_assert(sizeof(Gates) == ChunkedDeltaWorkspace::kGateBytes);

/// Sᵀ or its gradient, [value size, key size].
struct SavedState {
  Square squares[kDim / 16][kDim / 16];
};

/// The key heads that go through the kernels together, and their part of the workspace. A `head` below counts the value
/// heads of the pass. `T` is the dtype of the GEMMs.
template <class T>
struct Pass {
  Pass(const Context& context, const GatedDeltaNet& op, const Tensor& qkv, const ChunkedDeltaWorkspace& layout,
       int first_key_head)
      : heads(op.heads),
        segments(op),
        qkv(qkv),
        first_key_head(first_key_head),
        key_heads(std::min(layout.pass_key_heads, heads.key - first_key_head)),
        first_head(first_key_head * heads.group()),
        value_heads(key_heads * heads.group()),
        layout(layout),
        workspace(context.workspace.data()) {}

  __device__ T* q(int row, int head) const { return qkv[row] + heads.q_col((first_head + head) / heads.group()); }
  __device__ T* k(int row, int head) const { return q(row, head) + heads.key_cols(); }
  __device__ T* v(int row, int head) const { return qkv[row] + heads.v_col(first_head + head); }
  __device__ T* updates(int row, int head) const { return &at<Pack<T, kDim>>(layout.updates, row, head)[0]; }

  __device__ Factors& factors(int slot, int head) const { return at<Factors>(layout.factors, slot, head); }
  __device__ Gates& gates(int slot, int head) const { return at<Gates>(layout.gates, slot, head); }
  __device__ SavedState& state(int slot, int head) const { return at<SavedState>(layout.states, slot, head); }
  __device__ SavedState& d_state(int slot, int head) const { return at<SavedState>(layout.d_states, slot, head); }

  /// A row of Sᵀ at a parent's end, or of its gradient. Between two parents lies a child.
  __device__ float* parent_row(bool gradient, int parent, int head, int row) const {
    return &at<Floats<kDim * kDim>>(gradient ? layout.d_parents : layout.parents, parent / 2, head)[row * kDim];
  }

  DeltaHeads heads;
  SegmentTable segments;
  Matrix<T> qkv;
  int first_key_head, key_heads, first_head, value_heads;
  ChunkedDeltaWorkspace layout;
  std::byte* workspace;

 private:
  template <class Record>
  __device__ Record& at(int64_t offset, int64_t index, int head) const {
    return reinterpret_cast<Record*>(workspace + offset)[index * value_heads + head];
  }
};

/// By all `kThreads` of a block, from global to shared memory.
template <int kThreads, class Record>
__device__ __forceinline__ void copy_record(Record& to, const void* from) {
  constexpr int kCount = sizeof(Record) / sizeof(Pairs);
#pragma unroll
  for (int first = 0; first < kCount; first += kThreads) {
    const int i = first + threadIdx.x;
    if (first + kThreads <= kCount || i < kCount)
      copy_async(reinterpret_cast<Pairs*>(&to)[i], static_cast<const Pairs*>(from) + i);
  }
}

/// A chunk's rows of a matrix, from `first` on, with zeros for the tokens that it lacks.
template <int kThreads, int kCols, class T>
__device__ __forceinline__ void fill_rows(Tile<kChunk, kCols>& tile, const T* first, int stride, int tokens) {
  tile.template fill<kThreads>([=](int row) { return first + row * stride; }, tokens, kCols);
}

/// Double buffering, where the card has the shared memory for it.
constexpr int pipeline_stages(int capability) { return capability >= 80 ? 2 : 1; }

template <class Stage, int kStages = pipeline_stages(kCapability)>
struct Pipeline {
  Stage stages[kStages];

  /// For each step in turn, by the whole block: the stage that `fetch(stage, step)` has filled. The last step's is
  /// lost.
  template <class Fetch>
  __device__ __forceinline__ Stage& advance(int step, int steps, const Fetch& fetch) {
    if (kStages == 1 && step > 0) __syncthreads();
    if (kStages == 1 || step == 0) fetch(stages[0], step);
    wait_for_copies();
    __syncthreads();
    if (kStages == 2 && step + 1 < steps) fetch(stages[(step + 1) % kStages], step + 1);
    return stages[step % kStages];
  }
};

/// The 16 columns of `acc` in its square `n` += a · b.
template <class T, int kCols>
__device__ __forceinline__ void add_square(WarpTile<16, kCols>& acc, int n, const Pairs& a, const Pairs& b) {
  mma<T>(acc.at[0][2 * n], a[0], a[1], a[2], a[3], b[0], b[1]);
  mma<T>(acc.at[0][2 * n + 1], a[0], a[1], a[2], a[3], b[2], b[3]);
}

template <class T>
__device__ __forceinline__ Floats<2> widen_pair(uint32_t pair) {
  return widen(same_bits<Pack<T, 2>>(pair));
}

/// Of a warp's rows of [chunk, chunk], the square `n`, with each element replaced by `map(value, row, col)`, rounded.
/// The row counts within the warp's, and the column within the chunk.
template <class T, class Map>
__device__ __forceinline__ Pairs map_square(const WarpTile<16, kChunk>& tile, int n, const Map& map) {
  Pairs square;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Floats<4>& acc = tile.at[0][2 * n + i / 2];
    const int row = lane_row() + i % 2 * 8, col = 16 * n + i / 2 * 8 + lane_col();
    square[i] = pair_of<T>(map(acc[i % 2 * 2], row, col), map(acc[i % 2 * 2 + 1], row, col + 1));
  }
  return square;
}

// The launches of a pass, for fp16 and bf16.

/// With `keeps_gates` for the backward pass.
template <class T>
void compute_factors(const Context& context, const GatedDeltaNet& op, const Pass<T>& pass, bool keeps_gates);

template <class T>
void compute_gradients(const Context& context, const GatedDeltaNetBackward& op, const Pass<T>& pass);

}  // namespace onefit::cuda::delta
