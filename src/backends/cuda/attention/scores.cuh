// What attention kernels do to scores in the accumulator layout that `mma` and wgmma share. A strip is a warp's 16 rows
// of it: element i of a lane lies in row `lane_row() + 8 * half_of(i)` and column `lane_col() + col_of(i)`.
#pragma once

#include "backends/cuda/tile.cuh"

namespace onefit::cuda {

__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int col_of(int i) { return i / 4 * 8 + i % 2; }

template <int N>
__device__ __forceinline__ float& element(Floats<N>& strip, int i) {
  return strip[i];
}

template <int N>
__device__ __forceinline__ float& element(Floats<4> (&strip)[N], int i) {
  return strip[i / 4][i % 4];
}

/// Calls `body(value, i)` for this lane's elements.
template <class Strip, class Body>
__device__ __forceinline__ void for_elements(Strip& strip, const Body& body) {
#pragma unroll
  for (int i = 0; i < sizeof(Strip) / sizeof(float); ++i) body(element(strip, i), i);
}

/// Takes q · k to the base-2 logarithm of an unnormalised probability: `exponent * capped(q · k)`.
struct ScoreScale {
  float exponent;
  float inside_cap;  ///< Zero without a cap.

  explicit ScoreScale(const Heads& heads)
      : exponent(kLog2E * (heads.score_cap > 0 ? heads.score_cap : heads.scale())),
        inside_cap(heads.score_cap > 0 ? heads.scale() / heads.score_cap : 0) {}

  __device__ bool has_cap() const { return inside_cap != 0; }

  /// The fast tanh is off by less than a score's rounding to 16 bits.
  template <class Strip>
  __device__ __forceinline__ void cap(Strip& scores) const {
    if (!has_cap()) return;
    for_elements(scores, [this](float& score, int) {
      score *= inside_cap;
      asm("tanh.approx.f32 %0, %0;" : "+f"(score));
    });
  }
};

/// Columns from `first` to `last`, which may be none.
struct Interval {
  int first, last;
};

/// Sets each row to `hidden` outside the columns `visible(row)`.
template <class Strip, class Visible>
__device__ __forceinline__ void mask(Strip& strip, float hidden, const Visible& visible) {
  Interval own[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Interval all = visible(lane_row() + 8 * half);
    own[half] = {all.first - lane_col(), all.last - lane_col()};
  }
  for_elements(strip, [&](float& value, int i) {
    value = col_of(i) < own[half_of(i)].first || col_of(i) > own[half_of(i)].last ? hidden : value;
  });
}

/// A row maximum before any score. It is finite, so that a tile in which a row sees nothing gives zeros.
constexpr float kBeforeScores = -1e30F;

/// Of a lane's two rows of a strip.
struct OnlineSoftmax {
  /// The accumulator is rescaled to a new row maximum only if that is so many powers of two above the old one.
  static constexpr float kRescaleThreshold = 8;

  float row_max[2] = {kBeforeScores, kBeforeScores};  // to the base 2
  float row_sum[2] = {};                              // of this lane's columns

  __device__ void start_with_sink(float logit) {
    row_max[0] = row_max[1] = kLog2E * logit;
    row_sum[0] = row_sum[1] = lane_col() == 0 ? 1 : 0;
  }

  /// Turns scores into unnormalised probabilities.
  template <class Scores, class Out>
  __device__ __forceinline__ void update(Scores& scores, Out& out, float exponent) {
    float highs[2] = {element(scores, 0), element(scores, 2)};
    for_elements(scores, [&](float score, int i) { highs[half_of(i)] = fmaxf(highs[half_of(i)], score); });
    const auto is_far_above = [&](float high, int half) { return high * exponent - row_max[half] > kRescaleThreshold; };
    if (__any_sync(kFullMask, is_far_above(highs[0], 0) || is_far_above(highs[1], 1))) {
      float rescale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Each row decides for itself, so that its rounding does not depend on its neighbours.
        const float high = warp_reduce<4>(highs[half], Max());
        const float new_max = is_far_above(high, half) ? high * exponent : row_max[half];
        rescale[half] = fast_exp2(row_max[half] - new_max);
        row_sum[half] *= rescale[half];
        row_max[half] = new_max;
      }
      for_elements(out, [&](float& value, int i) { value *= rescale[half_of(i)]; });
    }
    for_elements(scores, [&](float& score, int i) {
      row_sum[half_of(i)] += score = fast_exp2(score * exponent - row_max[half_of(i)]);
    });
  }

  /// After the last tile. `row_sum` is then that of all columns.
  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& sum : row_sum) sum = warp_reduce<4>(sum);
  }
};

/// The four lanes of a row swap pairs: each gives one of each of four chunks, and gets a whole chunk.
__device__ __forceinline__ void transpose_in_row(Pairs& x) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kFullMask, is_upper ? x[i] : x[i + bit], bit);
      x[i] = is_upper ? received : x[i];
      x[i + bit] = is_upper ? x[i + bit] : received;
    }
  }
}

/// Writes the first `rows` and `cols` of a strip, rounded, in chunks of 16 bytes. `factors` are of the lane's two rows.
template <class T, class Strip>
__device__ __forceinline__ void store_strip(T* to, int64_t stride, int rows, int cols, Strip& strip,
                                            const Floats<2>& factors) {
  constexpr int kChunks = sizeof(Strip) / sizeof(Floats<4>);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
#pragma unroll
    for (int first = 0; first < kChunks; first += 4) {
      Pairs x{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (const int at = 4 * (first + i) + 2 * half; first + i < kChunks)
          x[i] = pair_of<T>(factors[half] * element(strip, at), factors[half] * element(strip, at + 1));
      }
      transpose_in_row(x);
      const int col = 8 * first + 4 * lane_col();
      if (row < rows && col < min(cols, 8 * kChunks)) store_pairs(to + row * stride + col, x);
    }
  }
}

}  // namespace onefit::cuda
