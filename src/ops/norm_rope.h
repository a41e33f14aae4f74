// QK-norm fused with RoPE and the write to the KV cache.
#pragma once

#include "ops/rope.h"

namespace onefit {

/// Llama 4's attention temperature, which sharpens attention far into a sequence.
struct QueryTemperature {
  float beta = 0;
  int32_t period = 1;

  /// What multiplies the query at a position.
  ONEFIT_SHARED float factor(int32_t position) const {
    const int32_t periods = beta == 0 ? 0 : position / period;
    return periods == 0 ? 1 : 1 + beta * logf(static_cast<float>(1 + periods));
  }
};

/// RMSNorm of each head, and then `rope`, with no rounding between them. Unlike in a `Rope` by itself, `q` may have
/// twice the columns, of which each head takes the first half of its share; and `v` may be `k`. In neither case may the
/// op work in place.
struct NormRope {
  Rope rope;
  Tensor query_weight{};  ///< [1, head size]. Without it the queries are not normalised.
  Tensor key_weight{};    ///< Likewise.
  float epsilon = 0;
  float gain_offset = 0;      ///< Added to each weight.
  bool norms_values = false;  ///< With no weight.
  QueryTemperature temperature{};

  /// From one head of `q` to the next.
  int query_pitch() const { return static_cast<int>(rope.q.cols / rope.heads.query); }
};

/// Replaces the heads of `q`, `k` and `v` with their gradients. If `v` is `k`, that gets the sum.
struct NormRopeBackward {
  Tensor d_query_weight;  ///< fp32 [1, head size], optional; added to
  Tensor d_key_weight;    ///< Likewise.
  Tensor d_out;           ///< [tokens, (query heads + 2 x KV heads) x head size]
  NormRope forward;
};

OpInfo op_info(const NormRope& op, const Target& target);
OpInfo op_info(const NormRopeBackward& op, const Target& target);

}  // namespace onefit
