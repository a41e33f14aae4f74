// QK-norm with RoPE, for its own kernels and for decoding's attention. A group of lanes takes a head, and each lane
// keeps eight pairs in registers: pairs that rotate together or, after those, elements that pass through.
#pragma once

#include <bit>

#include "backends/cuda/attention/rope.cuh"

namespace onefit::cuda {

constexpr int kLanePairs = 8;

struct LanePairs {
  Floats<kLanePairs> x{}, y{};

  template <class Function>
  __device__ __forceinline__ LanePairs with(const LanePairs& other, const Function& function) const {
    LanePairs result;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      result.x[i] = function(x[i], other.x[i]), result.y[i] = function(y[i], other.y[i]);
    return result;
  }

  __device__ __forceinline__ LanePairs times(const LanePairs& factors) const {
    return with(factors, [](float value, float factor) { return factor * value; });
  }

  __device__ __forceinline__ LanePairs times(float factor) const {
    return with(*this, [factor](float value, float) { return factor * value; });
  }
};

/// What RoPE does to a lane's pairs in one row, whatever the head.
struct LaneAngles {
  Pack<Angle, kLanePairs> of_pairs;
  float temperature;  // of the queries
};

/// Heads are numbered as in the output. A group that has no head still takes part in the shuffles.
template <class T, int N>
struct HeadOp {
  Matrix<T> q, k, v;
  const T *query_weight, *key_weight;
  Rotation rotation;
  Heads heads;
  QueryTemperature temperature;
  int query_pitch, lanes;
  float epsilon, gain_offset;
  bool norms_values;

  explicit HeadOp(const NormRope& op)
      : q(op.rope.q),
        k(op.rope.k),
        v(op.rope.v),
        query_weight(op.query_weight.row<T>()),
        key_weight(op.key_weight.row<T>()),
        rotation(op.rope),
        heads(op.rope.heads),
        temperature(op.temperature),
        query_pitch(op.query_pitch()),
        lanes(narrow(std::bit_ceil(blocks_for(heads.dim / 2, kLanePairs)))),
        epsilon(op.epsilon),
        gain_offset(op.gain_offset),
        norms_values(op.norms_values) {}

  __device__ int first_pair() const { return (threadIdx.x & (lanes - 1)) * kLanePairs; }
  __device__ bool is_value(int head) const { return head >= heads.query + heads.kv; }
  __device__ bool is_normed(int head) const { return is_value(head) ? norms_values : weight(head) != nullptr; }
  __device__ const T* weight(int head) const {
    return head < heads.query ? query_weight : is_value(head) ? nullptr : key_weight;
  }

  __device__ T* input(int row, int head) const {
    if (head < heads.query) return q[row] + head * query_pitch;
    return is_value(head) ? v[row] + (head - heads.query - heads.kv) * heads.dim
                          : k[row] + (head - heads.query) * heads.dim;
  }

  /// Calls `body(index among the lane's pairs, their columns)` for each pack.
  template <class Body>
  __device__ __forceinline__ void for_own(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; i += N) {
      if (first_pair() + i < heads.dim / 2) body(i, rotation.pack_pair<1>(first_pair() + i, heads.dim));
    }
  }

  template <class Element>
  __device__ __forceinline__ LanePairs read(const Element* head) const {
    LanePairs pairs;
    for_own([&](int i, const PackPair& at) {
      const Floats<N> x = load<N>(head + at.first), y = load<N>(head + at.second);
      for (int j = 0; j < N; ++j) pairs.x[i + j] = x[j], pairs.y[i + j] = y[j];
    });
    return pairs;
  }

  template <class Element>
  __device__ __forceinline__ void write(Element* head, const LanePairs& pairs) const {
    for_own([&](int i, const PackPair& at) {
      Floats<N> x, y;
      for (int j = 0; j < N; ++j) x[j] = pairs.x[i + j], y[j] = pairs.y[i + j];
      store(head + at.first, x);
      store(head + at.second, y);
    });
  }

  /// Over the head.
  __device__ __forceinline__ float mean_product(const LanePairs& a, const LanePairs& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) sum += a.x[i] * b.x[i] + a.y[i] * b.y[i];
    for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullMask, sum, distance);
    return __fdividef(sum, heads.dim);
  }

  /// Likewise.
  __device__ __forceinline__ float largest_size(const LanePairs& pairs) const {
    float size = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) size = fmaxf(size, fmaxf(fabsf(pairs.x[i]), fabsf(pairs.y[i])));
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      size = fmaxf(size, __shfl_xor_sync(kFullMask, size, distance));
    return size;
  }

  __device__ __forceinline__ float inverse_rms(int head, const LanePairs& in) const {
    const float mean = mean_product(in, in);
    return is_normed(head) ? rsqrtf(mean + epsilon) : 1;
  }

  __device__ __forceinline__ LanePairs gains(int head) const {
    const bool has_weight = weight(head) != nullptr;
    const LanePairs weights = has_weight ? read(weight(head)) : LanePairs{};
    return weights.with(weights, [offset = has_weight ? gain_offset : 1](float gain, float) { return gain + offset; });
  }

  /// `direction` is -1 for the gradient.
  __device__ __forceinline__ LaneAngles angles(int row, float direction = 1) const {
    LaneAngles result{{}, temperature.beta == 0 ? 1 : temperature.factor(rotation.positions[row])};
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) result.of_pairs[i] = {1, 0};
    for_own([&](int i, const PackPair& at) {
      if (!at.rotates) return;
      const Floats<N> radians = rotation.radians<N>(row, at.first);
#pragma unroll
      for (int j = 0; j < N; ++j) result.of_pairs[i + j] = rotation.angle(direction * radians[j]);
    });
    return result;
  }

  __device__ __forceinline__ LanePairs rotated(int head, LanePairs pairs, const LaneAngles& angles) const {
    if (is_value(head)) return pairs;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) angles.of_pairs[i].rotate(pairs.x[i], pairs.y[i]);
    return head < heads.query && temperature.beta != 0 ? pairs.times(angles.temperature) : pairs;
  }

  /// All lanes of a warp call it together.
  __device__ __forceinline__ LanePairs forward(int head, const LanePairs& in, const LanePairs& gains,
                                               const LaneAngles& angles) const {
    return rotated(head, in.times(gains).times(inverse_rms(head, in)), angles);
  }

  /// Of the input, which matters only if it `is_normed`. `d_weight` gets this head's part of the weight's gradient.
  __device__ __forceinline__ LanePairs gradient(int head, const LanePairs& in, const LanePairs& d_out,
                                                const LanePairs& gains, const LaneAngles& angles,
                                                LanePairs& d_weight) const {
    const float factor = inverse_rms(head, in);
    const LanePairs normal = in.times(factor), d_normed = rotated(head, d_out, angles);
    d_weight = d_normed.times(normal);
    const LanePairs d_normal = d_normed.times(gains);
    const float mean = mean_product(d_normal, normal), slope = is_normed(head) ? mean : 0;
    return d_normal.with(normal, [=](float d, float x) { return factor * (d - x * slope); });
  }
};

inline bool is_in_packs(const NormRope& op, const Tensor& out) {
  const Rope& rope = op.rope;
  return in_packs(rope.heads.dim / 2 | rope.frequencies.cols, out, rope.q, rope.k, rope.v, rope.cache, op.query_weight,
                  op.key_weight);
}

}  // namespace onefit::cuda
