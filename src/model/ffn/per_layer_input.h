// Gemma 4's per-layer embeddings: each token has a short vector for each layer, which the stream gates.
#pragma once

#include "cache/layout.h"
#include "model/table.h"
#include "nn/embedding.h"

namespace onefit {

class Model;
struct Branch;

/// Makes all the layers' inputs at once: the token's row of a second table, plus a normed projection of its embedding.
struct PerLayerEmbedding {
  /// `width` is that of one layer's input.
  static PerLayerEmbedding add(const TableWriter& writer, int64_t vocabulary, int64_t layers, int64_t width,
                               int32_t padding_token);

  /// [rows, layers x width]. In the backward pass each layer replaces its own columns with their gradient.
  Value& forward(const NnContext& context, const Model& model, const Tensor& tokens, Value& embedded) const;

  ModuleId table = 0;       ///< [vocabulary, layers x width]
  ModuleId projection = 0;  ///< [layers x width, hidden]
  ModuleId norm = 0;        ///< [1, width]
  EmbeddingSpec lookup;
};

/// out(f(gate(x)) * the layer's input). It is too narrow to be worth sharding.
struct PerLayerInput {
  static constexpr bool kIsRowWise = true;

  static PerLayerInput add(const TableWriter& writer, int64_t width, Activation activation);
  static void shard(ModuleTable& /*table*/, int /*shards*/) {}
  static StateSpec state() { return NoState{}; }
  Value& forward(const Branch& branch) const;

  ModuleId gate = 0;  ///< [width, hidden]
  ModuleId out = 0;   ///< [hidden, width]
  Activation activation = Activation::gelu_tanh;
};

}  // namespace onefit
