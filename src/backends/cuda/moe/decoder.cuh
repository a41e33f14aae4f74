// Turns the experts' codes into 16-bit numbers, eight at a time and in registers. Tables are looked up by `prmt`.
#pragma once

#include "backends/cuda/e4m3.cuh"
#include "backends/cuda/moe/moe.h"

namespace onefit::cuda {

/// The words that hold eight numbers.
template <ExpertFormat kFormat>
constexpr int kCodeWords = kFormat == ExpertFormat::dense ? 4
                           : kFormat == ExpertFormat::fp8 ? 2
                                                          : 1;

/// Calls `body.operator()<kFormat>()`, for any format but the dense one.
#pragma nv_exec_check_disable
template <class Body>
ONEFIT_SHARED void with_quantized_format(ExpertFormat format, const Body& body) {
  if (format == ExpertFormat::fp8) return body.template operator()<ExpertFormat::fp8>();
  if (format == ExpertFormat::bnb4) return body.template operator()<ExpertFormat::bnb4>();
  if (format == ExpertFormat::int4) return body.template operator()<ExpertFormat::int4>();
  body.template operator()<ExpertFormat::mxfp4>();
}

template <class T>
class ExpertDecoder {
 public:
  /// A block's scale, as `decode` takes it.
  struct Scale {
    uint32_t factor, zero;
  };

  /// `format` is that of `view`, which a kernel may have as a constant.
  __device__ __forceinline__ ExpertDecoder(const ExpertView& view, ExpertFormat format) : view_(view) {
    if (format != ExpertFormat::bnb4) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* four = view.codebook + 4 * i;
      const uint32_t first = pair_of<T>(four[0], four[1]), second = pair_of<T>(four[2], four[3]);
      low_[i] = __byte_perm(first, second, 0x6420);
      high_[i] = __byte_perm(first, second, 0x7531);
    }
  }

  __device__ __forceinline__ int block(ExpertView::RowBlocks row, int col) const {
    return row.first + __umulhi(row.skipped + col, view_.inverse_block_cols);
  }

  template <ExpertFormat kFormat>
  __device__ __forceinline__ uint32_t stored_scale(const ExpertBytes& expert, int block) const {
    if constexpr (kFormat == ExpertFormat::dense) return 0;
    if (kFormat == ExpertFormat::mxfp4 || (kFormat == ExpertFormat::bnb4 && view_.has_byte_scales))
      return __ldg(reinterpret_cast<const uint8_t*>(expert.scales) + static_cast<uint32_t>(block));
    return __ldg(reinterpret_cast<const uint32_t*>(expert.scales) + static_cast<uint32_t>(block));
  }

  template <ExpertFormat kFormat>
  __device__ __forceinline__ Scale scale(uint32_t stored, const ExpertBytes& expert, int block) const {
    if constexpr (kFormat == ExpertFormat::dense || kFormat == ExpertFormat::fp8) return {stored, 0};
    if constexpr (kFormat == ExpertFormat::mxfp4 && kIsBf16) return {stored * 0x00800080U, 0};
    const float factor = view_.scale(kFormat, stored, expert, block);
    return {pair_of<T>(factor, factor), kIntegers | (stored & 15) * 0x00010001U};
  }

  template <ExpertFormat kFormat>
  __device__ __forceinline__ Pairs decode(const uint32_t* words, Scale scale) const {
    Pairs pairs;
    if constexpr (kFormat == ExpertFormat::bnb4) pairs = look_up(words[0]);
    if constexpr (kFormat == ExpertFormat::mxfp4) pairs = widen_e2m1(words[0]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kFormat == ExpertFormat::dense) {
        pairs[i] = words[i];
      } else if constexpr (kFormat == ExpertFormat::fp8) {
        const float2 wide = __half22float2(same_bits<__half2>(widen_e4m3_pair<Fp16>(words[i / 2] >> i % 2 * 16)));
        pairs[i] = pair_of<T>(wide.x * __uint_as_float(scale.factor), wide.y * __uint_as_float(scale.factor));
      } else {
        if constexpr (kFormat == ExpertFormat::int4)
          pairs[i] = bits(__hsub2(pair((words[0] >> 4 * i & 0x000F000FU) | kIntegers), pair(scale.zero)));
        pairs[i] = bits(__hmul2(pair(pairs[i]), pair(scale.factor)));
      }
    }
    return pairs;
  }

 private:
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
  /// A pair of the power of two from which the last place is one.
  static constexpr uint32_t kIntegers = kIsBf16 ? 0x43004300U : 0x64006400U;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

  __device__ __forceinline__ static Pair pair(uint32_t word) { return same_bits<Pair>(word); }
  __device__ __forceinline__ static uint32_t bits(Pair both) { return same_bits<uint32_t>(both); }

  /// A code's lower three bits pick a byte in each half of the table, and the fourth picks between the two.
  __device__ __forceinline__ Pairs look_up(uint32_t word) const {
    const uint32_t within = word & 0x77777777U, between = (word >> 1 & 0x44444444U) | 0x32103210U;
    Pairs pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto bytes = [&](const Pairs& table) {
        return __byte_perm(__byte_perm(table[0], table[1], within >> 16 * half),
                           __byte_perm(table[2], table[3], within >> 16 * half), between >> 16 * half);
      };
      const uint32_t low = bytes(low_), high = bytes(high_);
      pairs[2 * half] = __byte_perm(low, high, 0x4051);
      pairs[2 * half + 1] = __byte_perm(low, high, 0x6273);
    }
    return pairs;
  }

  /// The constants are the low and the high bytes of the eight magnitudes.
  __device__ __forceinline__ static Pairs widen_e2m1(uint32_t word) {
    Pairs pairs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t sizes = (word & 0x77777777U) >> 16 * half;
      const uint32_t signs = __byte_perm(word << 4, word, half == 0 ? 0x5140 : 0x7362) & 0x80808080U;
      const uint32_t low = kIsBf16 ? __byte_perm(0xC0800000U, 0xC0804000U, sizes) : 0;
      const uint32_t high = signs | (kIsBf16 ? __byte_perm(0x3F3F3F00U, 0x40404040U, sizes)
                                             : __byte_perm(0x3E3C3800U, 0x46444240U, sizes));
      pairs[2 * half] = __byte_perm(low, high, 0x5140);
      pairs[2 * half + 1] = __byte_perm(low, high, 0x7362);
    }
    return pairs;
  }

  const ExpertView& view_;
  Pairs low_{}, high_{};  // The bytes of the codebook's entries.
};

}  // namespace onefit::cuda
