// What the forward kernels share: how queries are divided among thread blocks, which keys they see, and the epilogue.
#pragma once

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/scores.cuh"
#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/attention/tile_scheduler.cuh"

namespace onefit::cuda {

struct KeyTile {
  int row;    ///< Of k and v or, in the cache, a position at the start of a page.
  int count;  ///< The keys from there on that belong to it. This may exceed the tile.
  int lead;   ///< The position of the work's first query less that of the tile's first key.

  /// Whether any of `queries` queries from `query` on misses any key of a tile of `size`.
  __device__ bool needs_mask(int size, int query, int queries, int window) const {
    return count < size || lead + query < size - 1 || lead + query + queries > window;
  }

  __device__ Interval visible(int query, int ahead, int window) const {
    return {lead + query - window + 1, min(lead + query + ahead, count - 1)};
  }
};

/// A thread block's queries, and the keys that they see: the end of their parent's, and then some of their own
/// segment's. A unit is one tile of queries for one head; heads count fastest.
struct ForwardWork {
  int query_row, queries;
  int first_unit, units;  ///< Counted from the first head of the first tile.
  int parent_row, parent_keys;
  int key_row, keys;
  int lead;        ///< The first query's position less that of the segment's key at `key_row`.
  int page_table;  ///< Where it starts.

  __device__ int parent_tiles(int size) const { return (parent_keys + size - 1) / size; }

  /// The tile that has a key, counted from `key_row`: the parent's are negative.
  __device__ int tile_of(int key, int size) const {
    return key >= 0 ? parent_tiles(size) + min(key, keys - 1) / size : max(0, parent_keys + key) / size;
  }

  __device__ int key_tiles(int size) const { return tile_of(keys, size) + 1; }

  __device__ KeyTile key_tile(int index, int size) const {
    const int own = (index - parent_tiles(size)) * size;
    if (own >= 0) return {key_row + own, keys - own, lead - own};
    const int left = parent_keys - index * size;
    return {parent_row + index * size, left, lead + left};
  }
};

/// Numbers the work tiles so that each segment starts a new one. Some numbers are then left out.
struct ForwardDivision {
  Segments segments;
  const int32_t *positions, *page_starts;  ///< With a cache.
  int tile_queries, tile_keys;
  int heads;  ///< For which a work tile has units.
  int units;  ///< The most in a work tile.
  int count;

  ForwardDivision(const Forward& op, int tile_queries, int tile_keys, int heads, int units)
      : segments(op),
        positions(op.positions.row<int32_t>()),
        page_starts(op.page_starts.row<int32_t>()),
        tile_queries(tile_queries),
        tile_keys(tile_keys),
        heads(heads),
        units(units),
        count(first_number(segments.count, narrow(op.q.rows))) {}

  ONEFIT_SHARED int first_number(int segment, int row) const {
    return (row / tile_queries + segment) * heads / units + segment;
  }

  __device__ ForwardWork work(int number) const {
    const auto first_of = [this](int segment) { return first_number(segment, segments.starts[segment]); };
    const int segment = last_at_most(segments.count, number, first_of);
    const int start = segments.starts[segment], length = segments.length(segment), parent = segments.parent(segment);
    const int unit = (number - first_of(segment)) * units;
    const int own_units = min(units, (length + tile_queries - 1) / tile_queries * heads - unit);
    if (own_units <= 0) return {};

    const int query = unit / heads * tile_queries;
    const int end = min(length, ((unit + own_units - 1) / heads + 1) * tile_queries);
    const int before = positions != nullptr ? positions[start] : parent < 0 ? 0 : segments.length(parent);
    int first_key = max(0, before + query - segments.window + 1);
    ForwardWork work{start + query, end - query, unit % heads, own_units};
    if (positions != nullptr) {
      work.key_row = first_key = first_key / kPageTokens * kPageTokens;
      work.page_table = page_starts[segment];
    } else if (first_key < before) {
      work.parent_row = segments.starts[parent] + first_key, work.parent_keys = before - first_key;
      work.key_row = start, first_key = before;
    } else {
      work.key_row = start + first_key - before;
    }
    work.keys = before + end + segments.ahead(start + end - 1) - first_key;
    work.lead = before + query - first_key;
    return work;
  }

  __device__ float cost(const ForwardWork& work) const {
    return work.units == 0 ? 0 : static_cast<float>(work.units) * work.key_tiles(tile_keys);
  }
};

/// Launches the tile scheduler, and says where it leaves the work tiles.
const ForwardWork* schedule(const Context& context, const ForwardDivision& division, int blocks_each);

/// Where a forward kernel's results go.
template <class T>
struct ForwardOutput {
  Matrix<T> out;
  float* lse;
  const float* sinks;
  Heads heads;

  explicit ForwardOutput(const Forward& op)
      : out(op.out), lse(op.lse.row<float>()), sinks(op.sinks.row<float>()), heads(op.heads) {}

  __device__ __forceinline__ OnlineSoftmax start(int head) const {
    OnlineSoftmax softmax;
    if (sinks != nullptr) softmax.start_with_sink(sinks[head]);
    return softmax;
  }

  /// Normalises a strip that starts at that row, and that column of the head, and writes its first `rows` rows.
  template <class Strip>
  __device__ __forceinline__ void write(Strip& strip, OnlineSoftmax& softmax, int64_t row, int rows, int head,
                                        int col) const {
    softmax.finish();
    Floats<2> shares;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = lane_row() + 8 * half;
      shares[half] = __fdividef(1, softmax.row_sum[half]);
      if (lse != nullptr && col + lane_col() == 0 && own < rows)
        lse[(row + own) * heads.query + head] = (softmax.row_max[half] + __log2f(softmax.row_sum[half])) * (1 / kLog2E);
    }
    store_strip(out[row] + head * heads.dim + col, out.stride, rows, heads.dim - col, strip, shares);
  }
};

}  // namespace onefit::cuda
