// Attention, over packed segments and over the KV cache.
#pragma once

#include <optional>

#include "ops/norm_rope.h"

namespace onefit {

/// The most that any batch of a run will hold. Workspaces depend on this, not on the batch.
struct SequenceLimits {
  int64_t sequences = 0;
  int64_t rows = 0;
  int64_t length = 0;  ///< With the parent's or the cached tokens.
};

/// Packed segments, by their cumulative lengths (cu_seqlens): segment i has the rows from starts[i] to starts[i + 1].
/// One with a parent continues it. Children follow their parent directly, and have none of their own.
struct Sequences {
  Tensor starts;   ///< i32 [segments + 1, 1]
  Tensor parents;  ///< i32 [segments, 1], optional: a segment, or -1
  SequenceLimits limits;

  int64_t count() const { return starts.rows - 1; }
};

/// Causal attention over packed segments. A child reads its parent's keys where they lie.
struct Attention {
  Tensor out;  ///< [tokens, query heads x head size]
  Tensor lse;  ///< fp32 [tokens, query heads]: the log-sum-exp, for the backward pass
  Tensor q;    ///< [tokens, query heads x head size]
  Tensor k;    ///< [tokens, KV heads x head size]
  Tensor v;    ///< [tokens, KV heads x head size]
  Sequences sequences;
  Heads heads;
  /// fp32 [1, query heads], optional: a logit that joins only the softmax's denominator.
  Tensor sinks{};
  /// i32 [tokens, 1], optional: how many later rows of its segment a row sees too, which makes non-causal spans. A row
  /// sees at least as far as the one before it.
  Tensor lookahead{};
};

/// Each gradient may be the very tensor that it is the gradient of.
struct AttentionBackward {
  Tensor d_q;    ///< [tokens, query heads x head size]
  Tensor d_k;    ///< [tokens, KV heads x head size]
  Tensor d_v;    ///< [tokens, KV heads x head size]
  Tensor d_out;  ///< [tokens, query heads x head size]
  Attention forward;
  /// What rotated q and k. `d_q` and `d_k` are then the gradients before it.
  std::optional<Rope> rope{};
  Tensor d_sinks{};  ///< fp32 [1, query heads], optional; added to
  /// In the place of `rope`, and likewise last. Its `d_out` is the three gradients side by side, which are left
  /// undefined, so that a back end may fuse it.
  std::optional<NormRopeBackward> norm_rope{};
};

/// Causal attention of prefill chunks, whose keys are all in the cache. Segment i has consecutive `positions`, and its
/// page table starts at `pages[page_starts[i]]`. Entries for pages behind the window are not read.
struct PagedPrefill {
  Tensor out;          ///< [tokens, query heads x head size]
  Tensor q;            ///< [tokens, query heads x head size]
  Tensor cache;        ///< [pages, page size]
  Tensor positions;    ///< i32 [tokens, 1]
  Tensor page_starts;  ///< i32 [segments, 1]
  Tensor pages;        ///< i32 [entries, 1]: the page tables, end to end
  Sequences sequences;
  Heads heads;
  Tensor sinks{};      ///< As in `Attention`.
  Tensor lookahead{};  ///< Likewise.
};

/// Says of a decoding row that it is one of `rows` consecutive ones whose page tables start with the same `pages`
/// entries, all of them full pages before their positions. A row that shares nothing has no pages.
struct SharedPrefix {
  int32_t first_row = 0;
  int32_t rows = 1;
  int32_t pages = 0;
};

/// One query a row, at `positions[i]`, against the page table that starts at `pages[page_starts[i]]`. Entries for pages
/// behind the window are not read. Several rows may be of one sequence, but then not with `rope`.
struct PagedAttention {
  Tensor out;          ///< [rows, query heads x head size]
  Tensor q;            ///< [rows, query heads x head size]
  Tensor cache;        ///< [pages, page size]
  Tensor positions;    ///< i32 [rows, 1]
  Tensor page_starts;  ///< i32 [rows, 1]
  Tensor pages;        ///< i32 [entries, 1]: the page tables, end to end
  Heads heads;
  int64_t max_length = 0;
  /// Runs first, on the same rows, and makes `q`. Its `out` is left undefined, so that a back end may fuse it.
  std::optional<NormRope> rope{};
  /// [rows] `SharedPrefix`, optional, and not with a window. A GPU then reads such pages once, in a launch of its own.
  Tensor shared{};
  Tensor sinks{};  ///< As in `Attention`.
};

OpInfo op_info(const Attention& op, const Target& target);
OpInfo op_info(const AttentionBackward& op, const Target& target);
OpInfo op_info(const PagedPrefill& op, const Target& target);
OpInfo op_info(const PagedAttention& op, const Target& target);

}  // namespace onefit
