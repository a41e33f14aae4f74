// Reading a row of logits with a whole block.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

/// Calls `body(first token, logits)` for the block's share of packs from `begin`, a multiple of N, to `end`. Logits
/// from `end` on are given as the lowest.
template <int N, class T, class Body>
__device__ __forceinline__ void for_logits(const T* row, int begin, int end, const Body& body) {
  const int whole = begin + (end - begin) / N * N;
#pragma unroll 4
  for (int token = begin + threadIdx.x * N; token < whole; token += blockDim.x * N) body(token, load<N>(row + token));
  if (whole < end && threadIdx.x == blockDim.x - 1) {
    Floats<N> rest;
    for (int i = 0; i < N; ++i) rest[i] = whole + i < end ? static_cast<float>(row[whole + i]) : kLowest;
    body(whole, rest);
  }
}

template <int N>
__device__ __forceinline__ float largest(const Floats<N>& values) {
  float top = values[0];
  for (int i = 1; i < N; ++i) top = fmaxf(top, values[i]);
  return top;
}

/// Online softmax in one pass, which also shows each pack to `visit`.
template <int N, class T, class Visit>
__device__ __forceinline__ Softmax online_softmax(const T* row, int count, float inverse, const Visit& visit) {
  constexpr float kFloor = -1e30F;  // finite, so that nothing times it is NaN
  const float scale = inverse * kLog2E;
  float row_max = kFloor, sum = 0, weighted = 0;
  const auto raise = [&](float new_max) {
    const float shift = fmaxf((row_max - new_max) * scale, kFloor);
    const float rescale = fast_exp2(shift);
    weighted = rescale * weighted + rescale * shift * sum;
    sum *= rescale;
    row_max = new_max;
  };
  for_logits<N>(row, 0, count, [&](int token, const Floats<N>& logits) {
    visit(token, logits);
    if (const float high = largest(logits); high > row_max) raise(high);
    for (int i = 0; i < N; ++i) {
      const float z = (logits[i] - row_max) * scale;
      const float mass = fast_exp2(z);
      sum += mass;
      weighted += mass * fmaxf(z, kFloor);
    }
  });
  raise(block_reduce(row_max, Max()));
  sum = block_reduce(sum);
  return {row_max, logf(sum), logf(sum) - block_reduce(weighted) / (sum * kLog2E)};
}

/// An unsigned number that orders as the float does. Both zeros give the same.
__device__ __forceinline__ uint32_t order_of(float x) {
  const auto bits = same_bits<uint32_t>(x + 0.F);
  return bits ^ (bits >> 31 != 0 ? 0xFFFFFFFFU : 0x80000000U);
}

__device__ __forceinline__ float value_of(uint32_t order) {
  return same_bits<float>(order ^ (order >> 31 != 0 ? 0x80000000U : 0xFFFFFFFFU));
}

/// A score and its token as one number: the higher score is larger, and among equals the lower token.
using Ranked = unsigned long long;  // the type that shuffles take

__device__ __forceinline__ Ranked ranked(float score, int token) {
  return Ranked{order_of(score)} << 32 | ~uint32_t(token);
}
__device__ __forceinline__ int token_of(Ranked entry) { return ~static_cast<uint32_t>(entry); }

}  // namespace onefit::cuda
