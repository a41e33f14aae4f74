#pragma once

#include <map>

#include "model/batch.h"
#include "model/model.h"
#include "nn/linear.h"

namespace onefit {

/// An activation that a sublayer leaves for later ones, where there is no cache to hold it.
struct Export {
  Tensor data;  ///< [rows, `exported_cols`]
  Tensor grad;  ///< The same, if the tape records. It starts at zero, and the readers add to it.
};

/// What passes between layers beside the residual stream. It lies outside their blocks, so it outlasts recomputation.
struct SharedActivations {
  std::map<size_t, Export> exports;   ///< By the sublayer's index.
  Value* per_layer_inputs = nullptr;  ///< See `PerLayerEmbedding`.
  ExpertStream* expert_stream = nullptr;
};

/// One branch of the residual stream, as its kind of sublayer sees it. It lasts only for the forward pass; what it
/// refers to lasts for the backward pass too.
struct Branch {
  const NnContext& context;
  const Model& model;
  const Batch& batch;
  const SharedActivations& shared;
  const Sublayer& sublayer;
  Value& stream;
  bool ends_block;                    ///< Whether it is the last of those that are recomputed together.
  const Module* next_norm = nullptr;  ///< The norm that reads the stream after it, if that is known.

  NormedInput input() const {
    return {stream, sublayer.norm && sublayer.norm_first ? &model[*sublayer.norm] : nullptr};
  }

  /// The stream after the branch has added `out(x)` to it.
  Value& output(ModuleId out, Value& x) const;

  /// For a sublayer with an `out_norm`: the stream after the branch has added the norm of `x` to it.
  Value& add_normed(Value& x) const;

  /// See `CacheLayout::offset_of`.
  int64_t state_offset() const { return batch.cache->layout->offset_of(sublayer.index); }
};

}  // namespace onefit
