// FP8 E4M3 in pairs, the first in the low byte. From Ada on each conversion is one instruction.
#pragma once

#include "backends/cuda/device.cuh"
#include "base/e4m3.h"

namespace onefit::cuda {

/// As `round_to_e4m3`.
__device__ __forceinline__ uint16_t e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return static_cast<uint16_t>(round_to_e4m3(low) | round_to_e4m3(high) << 8);
#endif
}

/// The codes of `values` times `factor`, four to a word.
template <int N>
__device__ __forceinline__ Pack<uint32_t, N / 4> to_e4m3(const Floats<N>& values, float factor) {
  Pack<uint32_t, N / 4> codes;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    codes[i / 4] = e4m3_pair(values[i] * factor, values[i + 1] * factor) |
                   uint32_t{e4m3_pair(values[i + 2] * factor, values[i + 3] * factor)} << 16;
  }
  return codes;
}

/// Two codes as a pair of `T`, exactly. Before Ada a NaN becomes 480.
template <class T>
__device__ __forceinline__ uint32_t widen_e4m3_pair(uint16_t codes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t small = (spread & 0x80008000U) | (spread & 0x7F007F00U) >> 1;
  pair = same_bits<uint32_t>(__hmul2(same_bits<__half2>(small), __floats2half2_rn(256, 256)));
#endif
  if constexpr (std::is_same_v<T, Fp16>) {
    return pair;
  } else {
    const float2 wide = __half22float2(same_bits<__half2>(pair));
    return pair_of<T>(wide.x, wide.y);
  }
}

}  // namespace onefit::cuda
