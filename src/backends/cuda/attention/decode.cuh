// What the two kernels of a decoding step's attention share.
#pragma once

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/kv_cache.cuh"
#include "backends/cuda/attention/scores.cuh"
#include "ops/attention_tiles.h"

namespace onefit::cuda {

/// One head's unnormalised result over some tokens. In memory it is its vector, and then these two, padded.
struct PartialStats {
  float row_max;  ///< To the base 2.
  float row_sum;
};

ONEFIT_SHARED int partial_floats(int dim) { return dim + 4; }

/// Some of the query heads of a KV head, for one row: what `blockIdx.x` names in both kernels, or its cluster.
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
  static constexpr int kPrefetchBytes = 24 * kMiB;  // in all; more would leave the L2 cache before it is read
  static constexpr int kLeastPrefixPages = 8;       // with fewer, another block does not repay its merging

  Matrix<T> out, q;
  KvCache<T> cache;
  const int32_t *positions, *page_starts, *pages;
  const int32_t* slots;  ///< With these, the main kernel appends to the cache.
  const SharedPrefix* shared;
  const float* sinks;
  bool is_fused;
  HeadOp<T, 8> rope;  ///< If it is fused.
  Heads heads;
  ScoreScale scale;
  DecodeTiles tiles;
  float* split_partials;   ///< [block][split][head of the slice]
  float* prefix_partials;  ///< [row][head][split]
  unsigned* counters;
  int page_bytes;  ///< Of one head's keys.

  /// The op has a `rope` only if that can be fused.
  Decode(const Context& context, const PagedAttention& op)
      : out(op.out),
        q(op.q),
        cache(op.cache, op.heads),
        positions(op.positions.row<int32_t>()),
        page_starts(op.page_starts.row<int32_t>()),
        pages(op.pages.row<int32_t>()),
        slots(op.rope && op.rope->rope.cache ? op.rope->rope.slots.row<int32_t>() : nullptr),
        shared(op.shared.row<SharedPrefix>()),
        sinks(op.sinks.row<float>()),
        is_fused(op.rope),
        rope(op.rope.value_or(NormRope{{.heads = op.heads}})),
        heads(op.heads),
        scale(op.heads),
        tiles(context.target, op),
        split_partials(context.scratch<float>()),
        prefix_partials(split_partials + tiles.split_partials * partial_floats(heads.dim)),
        counters(context.counters),
        page_bytes(narrow(kPageTokens * heads.dim * size_of(op.cache.dtype))) {}

  __device__ HeadSlice head_slice(unsigned index = blockIdx.x) const {
    const int slice = index % tiles.slices, pair = index / tiles.slices, kv_head = pair % heads.kv;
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

  /// Starts to fetch the norms' weights into the L2 cache, and the first of `count` pages. About so many `blocks` do
  /// this.
  __device__ __forceinline__ void prefetch(const int32_t* table, int count, int kv_head, int blocks) const {
    const T* weight = threadIdx.x == 0 ? rope.query_weight : rope.key_weight;
    if (blockIdx.x == 0 && threadIdx.x < 2 && weight != nullptr) prefetch_l2(weight, heads.dim * sizeof(T));
    if (threadIdx.x >= min(2 * count, kPrefetchBytes / page_bytes / blocks)) return;
    cache.prefetch(table[threadIdx.x / 2], kv_head + threadIdx.x % 2 * heads.kv);
  }

  /// By the whole block: calls `put(index, col, pairs)` for the chunks of `count` heads, after `rope`. `where(index)`
  /// is the row and the head, counted through q, k and v. Keys and values go to `slot` of the cache instead. If it
  /// `waits`, it calls `pdl_wait` as late as it can.
  template <class Where, class Put>
  __device__ __forceinline__ void read_heads(int count, const Where& where, const Put& put, int slot = -1,
                                             bool waits = false) const {
    if (waits && (!is_fused || threadIdx.x / kWarp * kWarp >= count * rope.lanes)) pdl_wait();
    if (!is_fused) {
      for (int i = 8 * threadIdx.x; i < count * heads.dim; i += 8 * blockDim.x) {
        const auto [row, head] = where(i / heads.dim);
        put(i / heads.dim, i % heads.dim, load_pairs(q[row] + head * heads.dim + i % heads.dim));
      }
      return;
    }
    for (int first = threadIdx.x / kWarp * kWarp; first < count * rope.lanes; first += blockDim.x) {
      const int index = (first + threadIdx.x % kWarp) / rope.lanes;
      const auto [row, head] = where(min(index, count - 1));
      const LanePairs gains = rope.gains(head);
      const LaneAngles angles = rope.angles(row);
      if (waits) pdl_wait();
      const LanePairs result = rope.forward(head, rope.read(rope.input(row, head)), gains, angles);
      if (slot >= 0) cache.append(rope, index < count && head >= heads.query ? slot : -1, head - heads.query, result);
      if (index >= count || head >= heads.query) continue;
      rope.for_own([&](int, const PackPair& at) {
        put(index, at.first, paired<T>(result.x));
        put(index, at.second, paired<T>(result.y));
      });
    }
  }
};

/// Leaves the partial results of the op's shared prefixes in the workspace.
void run_shared_prefixes(const Context& context, const PagedAttention& op);

}  // namespace onefit::cuda
