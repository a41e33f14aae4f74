// Look-ups on the tape: tokens, learned positions, and rows of an activation.
#pragma once

#include <span>

#include "nn/context.h"
#include "nn/module.h"

namespace onefit {

struct EmbeddingSpec {
  float scale = 1;
  int32_t padding_token = -1;  ///< Its row gets no gradient.
  float stream_scale = 1;      ///< Multiplies its output, noise included. See `Headroom`.
  float multiplier = 1;        ///< Likewise, for the family.
};

/// NEFTune: uniform noise on the embeddings of some rows, of up to `size` over the root of their width.
struct Noise {
  int64_t first_row = 0;
  int64_t rows = 0;
  uint64_t key = 0;
  float size = 0;
};

Value& embed_tokens(const NnContext& context, const Module& table, const EmbeddingSpec& spec, const Tensor& tokens,
                    std::span<const Noise> noises);

/// x += table[offset + positions], in place.
void add_positions(const NnContext& context, const Module& table, int64_t offset, const Tensor& positions, Value& x);

/// The rows of `x` at `indices`, none of them twice.
Value& select_rows(const NnContext& context, Value& x, const Tensor& indices);

}  // namespace onefit
