// The KV cache as kernels see it: in `T`, or in FP8.
#pragma once

#include "backends/cuda/attention/norm_rope.cuh"
#include "backends/cuda/e4m3.cuh"
#include "backends/cuda/tile.cuh"
#include "ops/fp8_cache.h"

namespace onefit::cuda {

using EightCodes = Pack<uint32_t, 2>;

/// The scale of a cached vector, twice over.
template <class T>
__device__ __forceinline__ uint32_t scale_pair(uint8_t exponent) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return exponent * 0x00800080U;
  } else {
    return pair_of<T>(cache_scale(exponent), cache_scale(exponent));
  }
}

template <class T>
__device__ __forceinline__ Pairs widen_cached(const EightCodes& codes, uint32_t scales) {
  using Two = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = widen_e4m3_pair<T>(static_cast<uint16_t>(codes[i / 2] >> i % 2 * 16));
    pairs[i] = same_bits<uint32_t>(__hmul2(same_bits<Two>(pair), same_bits<Two>(scales)));
  }
  return pairs;
}

/// Heads from `Heads::kv` on are the values.
template <class T>
struct KvCache {
  uint8_t* data;
  int64_t page_bytes;
  Heads heads;
  bool is_fp8;

  KvCache(const Tensor& cache, const Heads& heads)
      : data(cache.row<uint8_t>()),
        page_bytes(cache.stride * size_of(cache.dtype)),
        heads(heads),
        is_fp8(cache.dtype == DType::e4m3) {}

  __device__ explicit operator bool() const { return data != nullptr; }

  /// `Element` is `T`, or a byte for FP8.
  template <class Element = T>
  __device__ __forceinline__ Element* vector(int page, int head, int token) const {
    return reinterpret_cast<Element*>(data + page * page_bytes) + heads.page_offset(head, token);
  }

  __device__ __forceinline__ uint8_t* exponent(int page, int head, int token) const {
    return data + page * page_bytes + exponent_offset(heads, head, token);
  }

  /// Of one head's part of a page.
  __device__ __forceinline__ void prefetch(int page, int head) const {
    if (!is_fp8) return prefetch_l2(vector(page, head, 0), kPageTokens * heads.dim * sizeof(T));
    prefetch_l2(vector<uint8_t>(page, head, 0), kPageTokens * heads.dim);
    prefetch_l2(exponent(page, head, 0), kPageTokens);
  }

  /// All lanes of a warp call it together. A negative slot is not written.
  template <int N>
  __device__ __forceinline__ void append(const HeadOp<T, N>& op, int slot, int head, const LanePairs& pairs) const {
    const int page = slot / kPageTokens;
    if (!is_fp8) {
      if (slot >= 0) op.write(vector(page, head, slot), pairs);
      return;
    }
    const uint8_t own = cache_exponent(op.largest_size(pairs));
    if (slot < 0) return;
    if (op.first_pair() == 0) *exponent(page, head, slot) = own;
    const LanePairs scaled = pairs.times(inverse_cache_scale(own));
    uint8_t* codes = vector<uint8_t>(page, head, slot);
    op.for_own([&](int i, const PackPair& at) {
      if constexpr (N == kLanePairs) {
        store_raw(reinterpret_cast<uint32_t*>(codes + at.first), to_e4m3(scaled.x, 1));
        store_raw(reinterpret_cast<uint32_t*>(codes + at.second), to_e4m3(scaled.y, 1));
      } else {
        codes[at.first] = round_to_e4m3(scaled.x[i]), codes[at.second] = round_to_e4m3(scaled.y[i]);
      }
    });
  }

  /// As `Tile::fill`, with `count` tokens from the start of the page that `pages` points to. Only 16-bit numbers are
  /// copied asynchronously.
  template <int kThreads, int kRows, int kCols>
  __device__ __forceinline__ void fill(Tile<kRows, kCols>& tile, const int32_t* pages, int head, int count) const {
    if (!is_fp8) {
      const auto source = [&](unsigned key) { return vector(pages[key / kPageTokens], head, key % kPageTokens); };
      return tile.template fill<kThreads>(source, count, heads.dim);
    }
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < kRows * kCols / 8; i += kThreads) {
      const int key = i / (kCols / 8), chunk = i % (kCols / 8), token = min(key, count - 1);
      const int page = pages[token / kPageTokens], col = min(8 * chunk, heads.dim - 8);
      const auto codes = *reinterpret_cast<const EightCodes*>(vector<uint8_t>(page, head, token) + col);
      const Pairs pairs = widen_cached<T>(codes, scale_pair<T>(*exponent(page, head, token)));
      tile.chunk(key, chunk) = key < count && 8 * chunk < heads.dim ? pairs : Pairs{};
    }
  }
};

}  // namespace onefit::cuda
