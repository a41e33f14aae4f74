// From words of eight four-bit codes to the 16-bit pairs that tensor cores take, for each format.
//
// A warp takes a tile of 16 rows in steps of K. Of each half of a step, lane (g, t) has the 32 codes from 32 t on, of
// rows g and g + 8. A decoder's `Scales` walks along with it, and reads a step's scales long before they are needed:
//
//   seek(locate, size_k)     goes to a tile, whose row g + 8 i is `locate(i)`
//   fetch(first, k, size_k)  starts to read a step's scales; past K they are the last ones again
//   resolve(first)           gives the lane the word for `decode` of each half and row, at 2 half + i
//
// All of a module's slices must keep their scales as the `first` does.
#pragma once

#include "backends/cuda/device.cuh"
#include "ops/bnb4_codes.h"
#include "ops/int4_codes.h"

namespace onefit::cuda {

/// A step is a cache line of each row of codes.
constexpr int kStepK = kQuantizedStepK;
constexpr int kHalfK = kStepK / 2;

/// A row of one of a module's slices.
template <class View>
struct SliceRow {
  const View& slice;
  int row;
};

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return same_bits<uint32_t>(__hmul2(same_bits<PairOf<T>>(a), same_bits<PairOf<T>>(b)));
}

/// From a byte of codes to its two entries. Each lane has a column of its own, so look-ups have no bank conflicts.
class alignas(16) LookupTable {
 public:
  template <class T, int kThreads>
  __device__ __forceinline__ void fill(const float* codebook) {
#pragma unroll
    for (int first = 0; first < 256; first += kThreads / 8) {
      const int byte = first + threadIdx.x / 8;
      const uint32_t pair = pair_of<T>(codebook[byte / 16], codebook[byte % 16]);
      store_raw(&pairs_[byte][threadIdx.x % 8 * 4], Pairs{pair, pair, pair, pair});
    }
  }

  __device__ __forceinline__ Pairs look_up(uint32_t codes) const {
    const unsigned column = __cvta_generic_to_shared(&pairs_[0][threadIdx.x % kWarp]);
    Pairs entries;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      // One instruction picks the byte, multiplies it by the size of a row and adds the column.
      entries[byte] = *static_cast<const uint32_t*>(__cvta_shared_to_generic(__dp4a(codes, 128U << 8 * byte, column)));
    }
    return entries;
  }

 private:
  uint32_t pairs_[256][kWarp];
};

/// NF4 and FP4, by a table in shared memory. A block's threads `fill` it together, and then synchronise.
template <class T>
class Bnb4Decoder {
 public:
  using Element = T;
  using Source = Bnb4Matrix;
  using View = Bnb4View;

  /// Of blocks of 64 or more. Lanes 0 and 1 of a row read those of row g, and lanes 2 and 3 those of row g + 8.
  class Scales {
   public:
    template <class Locate>
    __device__ __forceinline__ void seek(const Locate& locate, int size_k) {
      const auto [slice, row] = locate(threadIdx.x / 2 % 2);
      codes_ = slice.scale_codes;
      factors_ = slice.nested_scales != nullptr ? slice.nested_scales : slice.scales;
      offset_ = slice.nested_scales != nullptr ? *slice.offset : 0;
      row_start_ = row * (size_k >> 6);
    }

    __device__ __forceinline__ void fetch(const View& first, int k, int size_k) {
      const bool is_nested = first.nested_scales != nullptr;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned within = min((k >> 6) + 2 * half + static_cast<int>(threadIdx.x % 2), (size_k >> 6) - 1);
        const unsigned block = (row_start_ + within) >> (first.block_shift - 6);
        stored_[half].factor = factors_[is_nested ? block / static_cast<unsigned>(kNestedBlock) : block];
        if (is_nested) stored_[half].code = codes_[block];
      }
    }

    __device__ __forceinline__ Pairs resolve(const View& first) const {
      Pairs scales;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto [factor, code] = stored_[half];
        const float scale = first.nested_scales != nullptr ? first.nested_codebook[code] * factor + offset_ : factor;
        for (int i = 0; i < 2; ++i)
          scales[2 * half + i] = __shfl_sync(kFullMask, pair_of<T>(scale, scale), 2 * i + threadIdx.x / 2 % 2, 4);
      }
      return scales;
    }

   private:
    const uint8_t* codes_;
    const float* factors_;
    float offset_;
    unsigned row_start_;  // in units of 64 weights
    Bnb4View::StoredScale stored_[2]{};
  };

  template <int kThreads>
  __device__ __forceinline__ void fill(const View& view) {
    table_.fill<T, kThreads>(view.codebook);
  }

  __device__ __forceinline__ Pairs decode(uint32_t codes, uint32_t scale) const {
    Pairs values = table_.look_up(codes);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = multiply_pairs<T>(values[i], scale);
    return values;
  }

 private:
  LookupTable table_;
};

/// Grouped integers, in registers: a code in the low bits of 128 in bf16, or of 1024 in fp16, is added to that number.
template <class T>
class Int4Decoder {
 public:
  using Element = T;
  using Source = Int4Matrix;

  /// Of a matrix whose groups are whole rows, or have a power of two of columns, from 32 on.
  struct View {
    const uint8_t* codes;
    const uint32_t* scales;
    int row_scales, group_shift;

    View() = default;
    explicit View(const Int4Matrix& matrix)
        : codes(matrix.codes.row<uint8_t>()),
          scales(matrix.scales.row<uint32_t>()),
          row_scales(narrow(matrix.scales.cols)),
          group_shift(row_scales == 1 ? 30 : __builtin_ctzll(matrix.group)) {}
  };

  class Scales {
   public:
    template <class Locate>
    __device__ __forceinline__ void seek(const Locate& locate, int /*size_k*/) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [slice, row] = locate(i);
        rows_[i] = slice.scales + row * slice.row_scales;
      }
    }

    __device__ __forceinline__ void fetch(const View& first, int k, int size_k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned col = min(k + half * kHalfK + static_cast<int>(threadIdx.x % 4) * 32, size_k - 32);
        for (int i = 0; i < 2; ++i) stored_[2 * half + i] = rows_[i][col >> first.group_shift];
      }
    }

    __device__ __forceinline__ Pairs resolve(const View& /*first*/) const { return stored_; }

   private:
    const uint32_t* rows_[2];
    Pairs stored_{};
  };

  template <int kThreads>
  __device__ __forceinline__ void fill(const View& /*view*/) {}

  /// `scale` is an entry of `Int4Matrix::scales`.
  __device__ __forceinline__ static Pairs decode(uint32_t codes, uint32_t scale) {
    constexpr uint32_t kBases = std::is_same_v<T, Bf16> ? 0x43004300 : 0x64006400;
    const auto zeros = same_bits<PairOf<T>>(Int4View::zero_of(scale) * 0x10001 + kBases);
    const uint32_t scales = pair_of<T>(Int4View::scale_of(scale), Int4View::scale_of(scale));
    Pairs values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pair;  // codes & mask | bases, which the compiler would make two instructions
      asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(pair) : "r"(codes >> 4 * i), "n"(0x000F000F), "n"(kBases));
      values[i] = multiply_pairs<T>(same_bits<uint32_t>(__hsub2(same_bits<PairOf<T>>(pair), zeros)), scales);
    }
    return values;
  }
};

}  // namespace onefit::cuda
