// The heads of attention, their place in the KV cache, and RoPE.
#pragma once

#include <cmath>

#include "ops/op_info.h"

namespace onefit {

/// Tokens in a KV page. A cache tensor has one row a page, laid out [key or value][head][token][dim].
constexpr int kPageTokens = 16;
constexpr int kMaxHeadDim = 512;

struct Heads {
  int query = 0;
  int kv = 0;
  int dim = 0;
  int window = 0;         ///< Sliding window, with the token's own position. Zero is none.
  float query_scale = 0;  ///< Of the scores. Zero is 1 / sqrt(dim).
  float score_cap = 0;    ///< Scaled scores become cap * tanh(score / cap). Zero leaves them.

  int64_t query_cols() const { return int64_t{query} * dim; }
  int64_t kv_cols() const { return int64_t{kv} * dim; }
  int64_t page_size() const { return 2 * kv_cols() * kPageTokens; }
  /// In bytes, with the [scales](fp8_cache.h).
  int64_t fp8_page_size() const { return page_size() + int64_t{2} * kv * kPageTokens; }
  bool is_cache(const Tensor& t, DType dtype) const {
    return t.dtype == DType::e4m3 ? t.cols == fp8_page_size() : t.dtype == dtype && t.cols == page_size();
  }
  ONEFIT_SHARED int group() const { return query / kv; }
  ONEFIT_SHARED float scale() const { return query_scale > 0 ? query_scale : 1 / sqrtf(static_cast<float>(dim)); }
  ONEFIT_SHARED int first_visible(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  /// Where in a page a token's vector starts. Heads from `kv` on are the values.
  ONEFIT_SHARED int page_offset(int head, int token) const { return (head * kPageTokens + token % kPageTokens) * dim; }
};

/// out = [rotated q, rotated k, v], which may be in place. With n `frequencies`, the first 2n elements of each head are
/// rotated and multiplied by `amplitude`. With `cache`, k and v also go to token `slots[i]` of it, unless that is
/// negative. `inverse` gives the gradient. There may be no KV heads. With several axes (M-RoPE, axial RoPE) a pair's
/// angle is the sum over them of position times frequency.
struct Rope {
  Tensor out;          ///< [tokens, (query heads + 2 x KV heads) x head size]
  Tensor q;            ///< [tokens, query heads x head size]
  Tensor k;            ///< [tokens, KV heads x head size]
  Tensor v;            ///< [tokens, KV heads x head size]
  Tensor positions;    ///< i32 [tokens, axes]
  Tensor frequencies;  ///< fp32 [axes, n], optional
  Heads heads;
  bool inverse = false;
  Tensor cache{};  ///< [pages, page size], optional
  Tensor slots{};  ///< i32 [tokens, 1], with `cache`
  float amplitude = 1;
};

/// For a host, which can read the op's tensors.
inline float rope_angle(const Rope& op, int64_t row, int pair) {
  float angle = 0;
  for (int64_t axis = 0; axis < op.positions.cols; ++axis)
    angle += static_cast<float>(op.positions.row<int32_t>(row)[axis]) * op.frequencies.row<float>(axis)[pair];
  return angle;
}

/// The RoPE of `like` on `in` alone, which is [tokens, any heads x head size].
Rope rope_alone(const Rope& like, const Tensor& out, const Tensor& in, bool inverse);

OpInfo op_info(const Rope& op, const Target& target);

}  // namespace onefit
