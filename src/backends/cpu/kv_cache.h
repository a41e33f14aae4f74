// Reading and writing one head's key or value in the KV cache. Heads from `Heads::kv` on are the values.
#pragma once

#include <array>

#include "backends/cpu/vector.h"
#include "ops/fp8_cache.h"

namespace onefit::cpu {

inline void write_cached(const Tensor& cache, const Heads& heads, int32_t slot, int head, const float* vector) {
  const int offset = heads.page_offset(head, slot);
  if (cache.dtype != DType::e4m3) {
    std::copy_n(vector, heads.dim, cache.row<float>(slot / kPageTokens) + offset);
    return;
  }
  auto* page = cache.row<uint8_t>(slot / kPageTokens);
  float amax = 0;
  for (int i = 0; i < heads.dim; ++i) amax = std::max(amax, std::abs(vector[i]));
  const uint8_t exponent = page[exponent_offset(heads, head, slot)] = cache_exponent(amax);
  for (int i = 0; i < heads.dim; ++i) page[offset + i] = round_to_e4m3(vector[i] * inverse_cache_scale(exponent));
}

/// One sequence's pages.
class CacheReader {
 public:
  CacheReader(const Tensor& cache, const Heads& heads, const int32_t* pages)
      : cache_(cache), heads_(heads), pages_(pages) {}

  /// It lasts until the next call.
  const float* vector(int head, int token) {
    const int32_t index = pages_[token / kPageTokens];
    if (cache_.dtype != DType::e4m3) return cache_.row<float>(index) + heads_.page_offset(head, token);
    const auto* page = cache_.row<uint8_t>(index);
    const uint8_t* codes = page + heads_.page_offset(head, token);
    const float scale = cache_scale(page[exponent_offset(heads_, head, token)]);
#pragma omp simd
    for (int i = 0; i < heads_.dim; ++i) widened_[i] = scale * widen_e4m3(codes[i]);
    return widened_.data();
  }

 private:
  Tensor cache_;
  Heads heads_;
  const int32_t* pages_;
  std::array<float, kMaxHeadDim> widened_{};
};

}  // namespace onefit::cpu
