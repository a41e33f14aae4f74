// How the attention kernels divide their work. Workspaces follow from it, and tests hold it to each card's shared
// memory.
#pragma once

#include <algorithm>

#include "ops/attention.h"

namespace onefit {

/// The queries that a CPU thread scores at a time, and the cached keys that it gathers at a time.
constexpr int64_t kCpuQueryBlock = 64;
constexpr int64_t kCpuKeyBlock = 256;

/// The flash kernels pad a head with zeros to one of these sizes.
ONEFIT_SHARED constexpr int padded_head_dim(int dim) {
  return dim <= 64 ? 64 : dim <= 96 ? 96 : dim <= 128 ? 128 : dim <= 256 ? 256 : 512;
}

/// Of the portable forward kernel. A thread block holds a tile of queries, and one of keys and of values at a time.
struct ForwardTiles {
  int queries, keys;
  int warp_queries;  ///< A warp's rows,
  int warp_dim;      ///< and its columns of the output.

  constexpr int warps(int dim) const { return queries / warp_queries * (dim / warp_dim); }
  constexpr int64_t shared_bytes(int dim) const { return int64_t{2} * dim * (queries + 2 * keys); }
};

/// For a padded head size, and the shared memory that a block may have.
constexpr ForwardTiles forward_tiles(int dim, int64_t shared_limit) {
  const bool is_small = shared_limit < 96 * kKiB;
  const bool is_large = shared_limit >= 192 * kKiB;
  if (dim <= 128) return {128, 64, 32, dim};
  if (dim == 256) return is_large ? ForwardTiles{128, 64, 16, 256} : ForwardTiles{64, is_small ? 32 : 64, 16, 256};
  return is_large ? ForwardTiles{64, 64, 16, 256} : ForwardTiles{32, is_small ? 16 : 32, 16, 256};
}

/// Of the same main loop over a prefix that decoding rows share.
constexpr ForwardTiles prefix_tiles(int dim) {
  return {32, dim <= 128 ? 64 : dim == 256 ? 32 : 16, 16, std::min(dim, 256)};
}

/// Of the portable backward kernel. A thread block holds a tile of keys and of values, and one of queries and of dO at
/// a time, with their P and dS.
struct BackwardTiles {
  int keys, queries;
  bool overlays_values = false;  ///< Whether P and dS lie over the values' first columns, which are then loaded again.

  constexpr int64_t shared_bytes(int dim) const {
    return int64_t{4} * (dim * (keys + queries) + (overlays_values ? 0 : keys * queries));
  }
};

constexpr BackwardTiles backward_tiles(int dim, int64_t shared_limit) {
  if (shared_limit >= 200 * kKiB) return {dim <= 128 ? 128 : dim == 256 ? 64 : 32, 64};
  if (shared_limit >= 96 * kKiB) {
    if (dim <= 128) return {dim == 64 ? 128 : 64, 64};
    return dim == 256 ? BackwardTiles{64, 32, true} : BackwardTiles{32, 16, true};
  }
  if (dim <= 96) return {dim == 64 ? 128 : 64, dim == 64 ? 32 : 64};
  if (dim == 128) return {64, 32};
  return dim == 256 ? BackwardTiles{32, 32, true} : BackwardTiles{16, 16, true};
}

/// In the backward pass dQ is summed in fp32, with each segment padded to whole blocks of so many queries.
constexpr int kQueryBlock = 8;

/// The most that the tile scheduler keeps for a thread block's work.
constexpr int64_t kWorkTileBytes = 48;

/// The thread blocks among which the backward pass divides the query heads of a KV head. With one, dK and dV are summed
/// in registers; more are for batches with too few keys to fill the card.
inline int backward_head_splits(const Target& target, const Attention& op) {
  const int64_t keys = backward_tiles(padded_head_dim(op.heads.dim), kMiB).keys;
  const int64_t blocks = ceil_div(op.sequences.limits.rows, keys) * op.heads.kv;
  return static_cast<int>(std::min<int64_t>(ceil_div(7 * int64_t{target.processors}, 4 * blocks), op.heads.group()));
}

/// How the decoding kernel divides a step. A warp takes up to `kQueries` query vectors, the columns of one MMA.
struct DecodeTiles {
  static constexpr int kQueries = 8;
  static constexpr int kBlocksPerSm = 4;

  DecodeTiles(const Target& target, const PagedAttention& op)
      : slices(static_cast<int>(ceil_div(op.heads.group(), kQueries))),
        slice_heads(static_cast<int>(ceil_div(op.heads.group(), slices))),
        prefix_rows(prefix_tiles(kMaxHeadDim).queries / slice_heads),
        splits(fill(target, op, 1)),
        prefix_splits(fill(target, op, prefix_rows)),
        split_partials(int64_t{kBlocksPerSm} * target.processors * slice_heads) {}

  int slices;              ///< Of the query heads of a KV head. Each has thread blocks of its own.
  int slice_heads;         ///< The last slice may have fewer.
  int prefix_rows;         ///< The most rows for which a block reads a shared prefix.
  int splits;              ///< The most blocks among which a row's pages are divided (split-KV),
  int prefix_splits;       ///< and a shared prefix's.
  int64_t split_partials;  ///< The most partial results of rows' own pages, in a step of any size.

 private:
  int fill(const Target& target, const PagedAttention& op, int64_t rows_per_block) const {
    const int64_t blocks = kBlocksPerSm * int64_t{target.processors};
    return static_cast<int>(std::clamp<int64_t>(blocks * rows_per_block / (op.q.rows * op.heads.kv * slices), 1, 32));
  }
};

}  // namespace onefit
