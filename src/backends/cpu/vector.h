// Element types and arithmetic written so that the compiler turns loops over them into vector instructions.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/half.h"
#include "base/tensor.h"

/// Compiles a function for AVX-512, AVX2 and the baseline; the loader picks the best that the processor has.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

namespace onefit::cpu {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

ONEFIT_SHARED float widen(float x) { return x; }
ONEFIT_SHARED float widen(Bf16 x) { return same_bits<float>(static_cast<uint32_t>(x) << 16); }
ONEFIT_SHARED float widen(F16 x) { return widen_f16(static_cast<uint16_t>(x)); }

/// Each rounds to nearest, ties to even.
ONEFIT_SHARED void store(float& to, float x) { to = x; }

ONEFIT_SHARED void store(Bf16& to, float x) {
  const auto bits = same_bits<uint32_t>(x);
  to = static_cast<Bf16>(x != x ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1)) >> 16);
}

ONEFIT_SHARED void store(F16& to, float x) { to = static_cast<F16>(round_to_f16(x)); }

/// Calls `body` with a value of the element type.
template <class Body>
void with_element(DType dtype, const Body& body) {
  if (dtype == DType::bf16) return body(Bf16{});
  if (dtype == DType::f16) return body(F16{});
  expect(dtype == DType::f32, "a floating dtype");
  return body(float{});
}

/// e^x within two units in the last place; zero below about e^-87. The library's own does not vectorise.
ONEFIT_SHARED float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float bounded = x > 88 ? 88 : x;
  const float shifted = bounded * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;
  const float series =
      1 +
      r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)))))));
  return x < -87 ? 0 : series * same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
}

ONEFIT_SHARED float largest(const float* x, int64_t count) {
  float top = x[0];
#pragma omp simd reduction(max : top)
  for (int64_t i = 0; i < count; ++i) top = x[i] > top ? x[i] : top;
  return top;
}

ONEFIT_SHARED float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

/// to = scale * from, or += with `add`.
template <class To, class From>
VECTORISED void convert(To* to, const From* from, int64_t count, float scale = 1, bool add = false) {
  if (add) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) store(to[i], widen(to[i]) + scale * widen(from[i]));
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) store(to[i], scale * widen(from[i]));
  }
}

}  // namespace onefit::cpu
