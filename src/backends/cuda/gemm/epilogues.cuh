// What Hopper's persistent GEMMs share: the order of their tiles of 128 x 256, and the epilogues, which three warps run
// on each rounded tile in shared memory.
#pragma once

#include "backends/cuda/attention/rope.cuh"
#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {

constexpr int kTileRows = 128;
constexpr int kClusterRows = 2 * kTileRows;
static_assert(kClusterRows == kSm90aClusterRows);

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

template <Activation kFunction, bool kAdds = false, int kAtOnce = 3>
struct GluBackwardEpilogue {
  static constexpr bool kMnMajor = true;
  static constexpr int kHalfCols = kSm90aTileCols / 2;
  Matrix<Bf16> in;
  int rows, cols;
  Matrix<Bf16> addend = Tensor{};  // to the GEMM's output

  __device__ int first_col(int half, int panel) const { return half * kHalfCols + panel * kPanelCols; }

  /// Double-buffered: some passes' inputs are in flight while the passes before them are computed.
  __device__ void finish(Half& half, int first_row, int index) const {
    constexpr int kBatches = (Half::kPasses + 1) / kAtOnce;  // for each panel
    struct Inputs {
      Pairs gates[kAtOnce], ups[kAtOnce], addends[kAtOnce];
    };
    const int rows_left = min(rows - first_row, kTileRows), cols_left = min(cols - first_col(index, 0), kHalfCols);
    Bf16* corner = in[first_row] + first_col(index, 0);
    const Bf16* addend_corner = addend[first_row] + first_col(index, 0);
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
      for_passes(batch, [&](int i, int pass, int col, const Bf16* from, bool real) {
        if (kAdds)
          inputs.addends[i] =
              load_once_if(real, addend_corner + (Half::row(pass) * static_cast<int>(addend.stride) + col));
        inputs.gates[i] = load_once_if(real, from), inputs.ups[i] = load_once_if(real, from + cols);
      });
    };
    const auto compute = [&](int batch, const Inputs& inputs) {
      for_passes(batch, [&](int i, int pass, int col, Bf16* to, bool real) {
        if (!real) return;
        Floats<8> gate = unpair(inputs.gates[i]), up = unpair(inputs.ups[i]);
        Pairs d_out = half.load(pass, col);
        for (int j = 0; j < 4 && kAdds; ++j) d_out[j] = add_pairs<Bf16>(d_out[j], inputs.addends[i][j]);
        activation_backward<kFunction>(gate, up, unpair(d_out));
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
  const Bf16* bias = nullptr;

  __device__ void finish(Half& half, int first_row, int index) const {
    const int pair = Half::col() % (dim / 2), own = 2 * Half::col() - pair, col = first_col(index, 0) + own;
    const Floats<8> frequencies = load<8>(rotation.frequencies + pair);
    const bool has_bias = bias != nullptr && col < cols;
    const Pairs x_bias = load_pairs_if(has_bias, bias + col), y_bias = load_pairs_if(has_bias, bias + col + dim / 2);
#pragma unroll 2
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = first_row + Half::row(pass);
      if (row >= min(rows, first_row + kTileRows) || col >= cols) continue;
      Floats<8> x = unpair(half.load(pass, own)), y = unpair(half.load(pass, own + dim / 2));
      for (int i = 0; i < 8 && has_bias; ++i) x[i] += unpair(x_bias)[i], y[i] += unpair(y_bias)[i];
      if (col < rotary_cols) rotation.apply(x, y, rotation.positions[row], frequencies);
      store(out[row] + col, x);
      store(out[row] + col + dim / 2, y);
    }
  }
};

/// Calls `body.operator()<kFunction>()`, for a function with `has_fused_glu`.
template <class Body>
void with_fused_glu(Activation function, const Body& body) {
  if (function == Activation::silu) return body.template operator()<Activation::silu>();
  body.template operator()<Activation::gelu_tanh>();
}

/// QK-norm before that. `out`, if there is one, keeps the GEMM's own output for the backward pass.
struct NormRopeEpilogue : StoreEpilogue {
  Matrix<Bf16> rotated;
  Rotation rotation;
  int dim, query_cols, rotary_cols;
  const Bf16 *query_weight, *key_weight;
  float epsilon, gain_offset;

  __device__ void finish(Half& half, int first_row, int index) const {
    const int pair = Half::col() % (dim / 2), own = 2 * Half::col() - pair, col = first_col(index, 0) + own;
    const Floats<8> frequencies = load<8>(rotation.frequencies + pair);
    const Bf16* weight = (col < query_cols ? query_weight : key_weight) + pair;
    Floats<8> x_gain = load<8>(weight), y_gain = load<8>(weight + dim / 2);
    for (int i = 0; i < 8; ++i) x_gain[i] += gain_offset, y_gain[i] += gain_offset;
    const int end = col < cols ? min(rows, first_row + kTileRows) : 0;
    const bool rotates = col < rotary_cols, any_rotates = first_col(index, 0) < rotary_cols;
    const float inverse_dim = 1.F / dim;
    int next_position = rotation.positions[min(first_row + Half::row(0), rows - 1)];
#pragma unroll 1
    for (int pass = 0; pass < Half::kPasses; ++pass) {
      const int row = first_row + Half::row(pass), position = next_position;
      next_position = rotation.positions[min(first_row + Half::row(pass + 1), rows - 1)];
      Pairs first = row < end ? half.load(pass, own) : Pairs{},
            second = row < end ? half.load(pass, own + dim / 2) : Pairs{};
      if (out && row < end) store_once(out[row] + col, first), store_once(out[row] + col + dim / 2, second);
      if (any_rotates) {
        Floats<8> x = unpair(first), y = unpair(second);
        Floats<2> squares{};
        for (int i = 0; i < 8; ++i) squares[0] += x[i] * x[i], squares[1] += y[i] * y[i];
        const float of_four = warp_reduce<4>(squares[0] + squares[1]), other = __shfl_xor_sync(kFullMask, of_four, 4);
        const float factor = rsqrtf((dim > 64 ? of_four + other : of_four) * inverse_dim + epsilon);
        for (int i = 0; i < 8; ++i) x[i] *= factor * x_gain[i], y[i] *= factor * y_gain[i];
        rotation.apply(x, y, position, frequencies);
        if (rotates) first = paired(x), second = paired(y);
      }
      if (row < end) store_pairs(rotated[row] + col, first), store_pairs(rotated[row] + col + dim / 2, second);
    }
  }
};

}  // namespace onefit::cuda
