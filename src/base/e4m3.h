// FP8 E4M3 as bits, for host and device code alike. It has no infinities, and its two NaNs have every other bit set.
#pragma once

#include "base/half.h"

namespace onefit {

constexpr float kMaxE4m3 = 448;

ONEFIT_SHARED float widen_e4m3(uint8_t bits) {
  // Placed in an fp16's fields, the number is 2^8 too small, subnormals included.
  const uint32_t size = bits & 0x7FU;
  return 0x1p8F * widen_f16(static_cast<uint16_t>((size == 0x7FU ? 0x7E00U : size << 7) | (bits & 0x80U) << 8));
}

/// To nearest, ties to even. What is too large, infinity too, saturates.
ONEFIT_SHARED uint8_t round_to_e4m3(float x) {
  const auto bits = same_bits<uint32_t>(x);
  const uint32_t size = bits & 0x7FFFFFFFU;
  const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0x1p14F) - same_bits<uint32_t>(0x1p14F);
  const uint32_t normal = (size - (120U << 23) + 0x7FFFFU + ((size >> 20) & 1)) >> 20;
  const uint32_t finite = size < (121U << 23) ? subnormal : normal < 0x7EU ? normal : 0x7EU;
  return static_cast<uint8_t>((x != x ? 0x7FU : finite) | ((bits >> 24) & 0x80U));
}

/// The scale that makes `amax`, the largest size among some numbers, the largest code. Its inverse is finite.
ONEFIT_SHARED float e4m3_scale(float amax) { return (amax > 0x1p-100F ? amax : 0x1p-100F) * (1 / kMaxE4m3); }

}  // namespace onefit
