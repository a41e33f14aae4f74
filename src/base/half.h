// The 16-bit floats as bits, for host and device code alike.
#pragma once

#include <cmath>

#include "base/dtype.h"
#include "base/numeric.h"

namespace onefit {

ONEFIT_SHARED float widen_f16(uint16_t bits) {
  // Placed in an fp32's fields, the number is 2^112 too small, subnormals included.
  const uint32_t fields = (bits & 0x7FFFU) << 13;
  const uint32_t special = fields >= (0x7C00U << 13) ? 0x7F800000U : 0;
  return same_bits<float>(same_bits<uint32_t>(same_bits<float>(fields) * 0x1p112F) | special | (bits & 0x8000U) << 16);
}

/// To nearest, ties to even.
ONEFIT_SHARED uint16_t round_to_f16(float x) {
  const auto bits = same_bits<uint32_t>(x);
  const uint32_t size = bits & 0x7FFFFFFFU;
  const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - same_bits<uint32_t>(0.5F);
  const uint32_t normal = (size - (112U << 23) + 0xFFFU + ((size >> 13) & 1)) >> 13;
  const uint32_t finite = size < (113U << 23) ? subnormal : normal < 0x7C00U ? normal : 0x7C00U;
  return static_cast<uint16_t>((x != x ? 0x7E00U : finite) | ((bits >> 16) & 0x8000U));
}

/// An fp32 number as the nearest 16-bit one, and what that dropped. GEMMs read `high` alone; the optimiser reads both,
/// so it works on fp32 master weights for two extra bytes each.
///
/// Beside bf16, `low` is the other 16 bits. Beside fp16 it is the remainder, in steps of 2^-15 of the last place of
/// `high`. That is exact from 2^-16 up; a smaller number is first rounded to a multiple of 2^-39.
struct SplitFloat {
  uint16_t high;
  int16_t low;
};

/// The base-two logarithm of that step.
ONEFIT_SHARED int remainder_exponent(uint16_t high) {
  const int exponent = high >> 10 & 31;
  return (exponent > 0 ? exponent : 1) - 40;
}

ONEFIT_SHARED float power_of_two(int exponent) { return same_bits<float>((exponent + 127) << 23); }

ONEFIT_SHARED SplitFloat split_float(float value, DType dtype) {
  if (dtype == DType::bf16) {
    const auto bits = same_bits<uint32_t>(value);
    return {static_cast<uint16_t>((bits + 0x8000U) >> 16), static_cast<int16_t>(bits & 0xFFFFU)};
  }
  if (fabsf(value) < 0x1p-16F) value = rintf(value * 0x1p39F) * 0x1p-39F;
  const uint16_t high = round_to_f16(value + 0.F);  // one zero, as the sum in `join_float` gives
  if ((high & 0x7C00U) == 0x7C00U) return {high, 0};
  return {high, static_cast<int16_t>((value - widen_f16(high)) * power_of_two(-remainder_exponent(high)))};
}

ONEFIT_SHARED float join_float(SplitFloat value, DType dtype) {
  if (dtype == DType::bf16)
    return same_bits<float>((static_cast<uint32_t>(value.high) << 16) + static_cast<uint32_t>(int32_t{value.low}));
  return widen_f16(value.high) + static_cast<float>(value.low) * power_of_two(remainder_exponent(value.high));
}

}  // namespace onefit
