// What the two kernels of a decoding step's attention share.
#pragma once

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/rope.cuh"
#include "backends/cuda/attention/scores.cuh"
#include "ops/attention_tiles.h"

namespace onefit::cuda {

/// One head's unnormalised result over some tokens. In memory it is its vector, and then these two, padded.
struct PartialStats {
  float row_max;  ///< To the base 2.
  float row_sum;
};

ONEFIT_SHARED int partial_floats(int dim) { return dim + 4; }

/// Some of the query heads of a KV head, for one row: what `blockIdx.x` names in both kernels.
struct HeadSlice {
  int row, kv_head;
  int first_head, heads;
};

/// The rows for which a shared prefix is read together, and among how many blocks its pages are divided.
struct PrefixChunk {
  int first_row, rows;
  int pages;
  int splits;  ///< Zero without a prefix.
};

/// Page tables, positions and `shared` are uploaded, which no kernel overlaps, so they can be read before `pdl_wait`.
template <class T>
struct Decode {
  static constexpr int kLeastPrefixPages = 8;  // with fewer, another block does not repay its merging

  Matrix<T> out, q, k, v, cache;  ///< With `k`, the kernels also do RoPE and append to the cache.
  const int32_t *positions, *page_starts, *pages, *slots;
  const SharedPrefix* shared;
  const float* sinks;
  Rotation rotation;
  Heads heads;
  ScoreScale scale;
  DecodeTiles tiles;
  float* split_partials;   ///< [block][split][head of the slice]
  float* prefix_partials;  ///< [row][head][split]
  unsigned* counters;

  /// `rope` is empty unless it is fused.
  Decode(const Context& context, const PagedAttention& op, const Rope& rope)
      : out(op.out),
        q(op.q),
        k(rope.k),
        v(rope.v),
        cache(op.cache),
        positions(op.positions.row<int32_t>()),
        page_starts(op.page_starts.row<int32_t>()),
        pages(op.pages.row<int32_t>()),
        slots(rope.slots.row<int32_t>()),
        shared(op.shared.row<SharedPrefix>()),
        sinks(op.sinks.row<float>()),
        rotation(rope),
        heads(op.heads),
        scale(op.heads),
        tiles(context.target, op),
        split_partials(context.scratch<float>()),
        prefix_partials(split_partials + tiles.split_partials * partial_floats(heads.dim)),
        counters(context.counters) {}

  __device__ HeadSlice head_slice() const {
    const int slice = blockIdx.x % tiles.slices, pair = blockIdx.x / tiles.slices, kv_head = pair % heads.kv;
    const int first = slice * tiles.slice_heads;
    return {pair / heads.kv, kv_head, kv_head * heads.group() + first, min(tiles.slice_heads, heads.group() - first)};
  }

  /// Each row of a chunk brings `tiles.splits` blocks, so that few are launched in vain.
  __device__ PrefixChunk prefix_chunk(int row) const {
    const SharedPrefix prefix = shared == nullptr ? SharedPrefix{} : shared[row];
    if (prefix.pages == 0) return {};
    const int before = (row - prefix.first_row) / tiles.prefix_rows * tiles.prefix_rows;
    const int rows = min(tiles.prefix_rows, prefix.rows - before);
    const int splits = min(min(rows * tiles.splits, tiles.prefix_splits), max(1, prefix.pages / kLeastPrefixPages));
    return {prefix.first_row + before, rows, prefix.pages, splits};
  }

  __device__ float* prefix_partial(int row, int head, int split) const {
    return prefix_partials + ((row * heads.query + head) * tiles.prefix_splits + split) * partial_floats(heads.dim);
  }

  /// Starts to fetch the keys and values of `count` pages into the L2 cache.
  __device__ __forceinline__ void prefetch(const int32_t* table, int count, int kv_head) const {
    if (threadIdx.x >= 2 * count) return;
    prefetch_l2(cache[table[threadIdx.x / 2]] + heads.page_offset(kv_head + threadIdx.x % 2 * heads.kv, 0),
                kPageTokens * heads.dim * sizeof(T));
  }

  /// Calls `put(col, pairs)` for one pair of packs of a head in that row, rotated unless it is of a value.
  template <class Put>
  __device__ __forceinline__ void rotate(const T* vector, int row, int index, bool is_value, const Put& put) const {
    const PackPair at = rotation.pack_pair<8>(index, heads.dim);
    const bool has_second = at.second < heads.dim;
    Floats<8> x = load<8>(vector + at.first), y = load<8>(vector + (has_second ? at.second : at.first));
    if (!is_value) rotation.apply(x, y, row, at);
    put(at.first, paired<T>(x));
    if (has_second) put(at.second, paired<T>(y));
  }
};

/// Leaves the partial results of the op's shared prefixes in the workspace.
void run_shared_prefixes(const Context& context, const PagedAttention& op, const Rope& fused);

}  // namespace onefit::cuda
