// What one forward pass reads: packed tokens, with no padding between sequences.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cache/layout.h"
#include "model/staging.h"
#include "nn/embedding.h"
#include "ops/routing.h"

namespace onefit {

/// What the routers of a mixture of experts read and leave. Each tensor is optional.
struct Routing {
  Tensor choices{};      ///< i32 [expert blocks x rows, top k]
  bool replays = false;  ///< A row keeps the choices that it finds there, unless they are negative.
  Tensor segments{};     ///< i32 [rows, 1]: each row's
  /// fp32 [expert blocks, 2 x segments x experts]: added to once, and not again by a recomputation.
  Tensor stats{};
  Tensor d_probabilities{};  ///< See `BalancingLoss`. It is read only in the backward pass.

  RoutingStats stats_of(int64_t block, int64_t experts) const {
    const Tensor own = stats.row_range(block, 1);
    const int64_t half = own.cols / 2;
    return {own.view(0, half / experts, experts), own.view(half, half / experts, experts)};
  }
};

/// What the vision tower has made of a batch's images.
struct ImageFeatures {
  /// [image tokens, (1 + DeepStack's layers) x hidden]: the embeddings, then what is added after each such layer. The
  /// backward pass replaces them with their gradient.
  Tensor values;
  Tensor sources;  ///< i32 [rows, 1]: each row's place in `values`, or -1.
  Tensor rows{};   ///< i32 [image tokens, 1]: the other way round. Absent if no gradient is wanted.
};

/// Index tensors are i32 [count, 1].
struct Batch {
  /// The most rows that a batch of this run has.
  int64_t capacity = 0;
  Tensor tokens, positions;  ///< [rows]
  Tensor wanted;             ///< The rows whose output is needed. Absent means all.
  Sequences sequences;       ///< The segments: all but the decoding rows.
  std::optional<CacheAccess> cache;
  Tensor dropout_keys, wanted_dropout_keys;  ///< [rows], [wanted]. Absent turns dropout off.
  Tensor adapters, wanted_adapters;          ///< [rows], [wanted]: a slot, or -1. Absent if the model has no slots.
  /// [page tables x wanted] and [wanted], optional: where each wanted row's page table starts, and its position. The
  /// last layers, if they keep no state, then run on those rows alone.
  Tensor wanted_starts{}, wanted_positions{};
  std::span<const Noise> noises{};
  Routing routing{};
  /// Gradient-ready hook: called in the backward pass once this layer and all later ones are done.
  std::function<void(int)> on_gradients{};
  Tensor rope_positions{};  ///< [rows, 1 or more axes], where images make them differ from `positions`.
  Tensor lookahead{};       ///< [rows], optional. See `Attention`.
  std::optional<ImageFeatures> images{};
  Tensor inputs{};        ///< [rows, cols], optional: goes through `project_in`, in place of the embeddings.
  Tensor final_hidden{};  ///< [rows, hidden], optional output: every row after the final norm.
};

/// How the rows of a batch form sequences. A segment is a run of rows: a whole sequence, a shared prompt, or the
/// continuation of one, which is its parent. Children follow their parent directly, and have none of their own.
struct Segments {
  static constexpr int32_t kNoParent = -1;

  std::vector<int32_t> starts{0};  ///< [segments + 1]
  std::vector<int32_t> parents;    ///< [segments]

  /// Returns its index.
  int32_t add(int64_t rows, int32_t parent = kNoParent);

  /// With the parents only if prompts may be `shared`.
  Sequences stage(StagingBuffer& staging, const SequenceLimits& limits, bool shared) const;
};

}  // namespace onefit
