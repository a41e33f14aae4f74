// RoPE, for its own kernel and for all that fuse it.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

/// A cosine and a sine, times the amplitude.
struct Angle {
  float cosine, sine;

  __device__ __forceinline__ void rotate(float& x, float& y) const {
    const float rotated = x * cosine - y * sine;
    y = y * cosine + x * sine;
    x = rotated;
  }
};

/// A thread takes two packs of a head: two that rotate together or, after the rotary pairs, two that pass through. With
/// an odd number of packs, the last `second` lies past the head.
struct PackPair {
  int first, second;
  bool rotates;
};

/// The default one rotates nothing.
struct Rotation {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  int pairs = 0, axes = 1;
  float amplitude = 1, direction = 1;

  Rotation() = default;
  explicit Rotation(const Rope& op)
      : positions(op.positions.row<int32_t>()),
        frequencies(op.frequencies.row<float>()),
        pairs(narrow(op.frequencies.cols)),
        axes(narrow(op.positions.cols)),
        amplitude(op.amplitude),
        direction(op.inverse ? -1 : 1) {}

  /// The fast sine is within 2^-21 once the angle is reduced by multiples of 2 pi.
  __device__ __forceinline__ Angle angle(float radians) const {
    constexpr double kTwoPi = 6.283185307179586;
    constexpr float kHigh = kTwoPi, kLow = kTwoPi - kHigh;
    const float whole = rintf(radians * (1 / kHigh));
    const float rest = fmaf(-whole, kLow, fmaf(-whole, kHigh, radians));
    return {amplitude * __cosf(rest), amplitude * __sinf(rest)};
  }

  __device__ __forceinline__ Angle angle(int position, float frequency) const {
    return angle(__fmul_rn(direction * position, frequency));
  }

  /// Of N pairs from `first` on. This alone takes more than one axis.
  template <int N>
  __device__ __forceinline__ Floats<N> radians(int64_t row, int first) const {
    Floats<N> sum{};
    for (int axis = 0; axis < axes; ++axis) {
      const float position = direction * positions[row * axes + axis];
      const Floats<N> own = load<N>(frequencies + axis * pairs + first);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] = fmaf(position, own[i], sum[i]);
    }
    return sum;
  }

  __device__ __forceinline__ void apply(Floats<8>& x, Floats<8>& y, int position, const Floats<8>& own) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) angle(position, own[i]).rotate(x[i], y[i]);
  }

  /// The same for the packs `at` in that row.
  __device__ __forceinline__ void apply(Floats<8>& x, Floats<8>& y, int64_t row, const PackPair& at) const {
    if (!at.rotates) return;
    Floats<8> own;
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = frequencies[at.first + i];
    apply(x, y, positions[row], own);
  }

  /// How many pairs of packs of N a head has.
  template <int N>
  ONEFIT_SHARED static int pack_pairs(int dim) {
    return (dim + 2 * N - 1) / (2 * N);
  }

  template <int N>
  __device__ __forceinline__ PackPair pack_pair(int index, int dim) const {
    const int col = index * N;
    return col < pairs ? PackPair{col, pairs + col, true} : PackPair{pairs + col, pack_pairs<N>(dim) * N + col, false};
  }
};

/// Whether a kernel that works in packs of 8 can fuse it.
inline bool rotates_packs(const Rope& op) { return op.frequencies.cols % 8 == 0; }

}  // namespace onefit::cuda
