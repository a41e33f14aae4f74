// The FP8 KV cache. Each token's key or value of one head is E4M3 codes times a power of two of its own. So it needs no
// calibration, nothing saturates, and a cached number is exact in 16 bits.
#pragma once

#include "base/e4m3.h"
#include "ops/rope.h"

namespace onefit {

/// The exponent field of the fp32 scale that brings `amax` to between 128 and 256. fp16 holds no smaller scale than
/// 2^-24.
ONEFIT_SHARED uint8_t cache_exponent(float amax) {
  const uint32_t exponent = same_bits<uint32_t>(amax) >> 23 & 0xFFU;
  return static_cast<uint8_t>(exponent > 110 ? exponent - 7 : 103);
}

ONEFIT_SHARED float cache_scale(uint8_t exponent) { return same_bits<float>(uint32_t{exponent} << 23); }
ONEFIT_SHARED float inverse_cache_scale(uint8_t exponent) { return same_bits<float>((254U - exponent) << 23); }

/// Where in a page that exponent lies. They follow the codes, in their order.
ONEFIT_SHARED int exponent_offset(const Heads& heads, int head, int token) {
  return (2 * heads.kv * heads.dim + head) * kPageTokens + token % kPageTokens;
}

}  // namespace onefit
