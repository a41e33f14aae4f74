// What the backward kernels on tensor cores share. A thread block keeps a tile of keys of one KV head, and goes through
// all the queries that see them, of the heads of its group and of its segment's children. So dK and dV accumulate in
// registers, while dQ is added atomically in fp32.
#pragma once

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/scores.cuh"
#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/attention/tile_scheduler.cuh"

namespace onefit::cuda {

/// What the softmax's gradient needs of a block of queries. Even those that are masked are finite.
struct BlockStats {
  Floats<kQueryBlock> lse;     ///< To the base 2.
  Floats<kQueryBlock> deltas;  ///< dO · O
};

/// The most blocks in a tile of queries.
constexpr int kMaxTileBlocks = 8;

struct BackwardWork {
  int key_row, keys;
  int segment, end_segment;  ///< The keys' own, and the one after its children that see them.
  int first_key;             ///< In its segment.
  int first_query;           ///< Likewise: the start of the first block that sees a key.
  int query_tiles;
};

/// Those queries of one segment that see a work tile's keys.
struct alignas(16) QueryRange {
  int row, count;
  int lead;   ///< The first one's position less the first key's.
  int block;  ///< Its number.
};

/// Tiles of keys and blocks of queries are numbered so that each segment starts a new one. Some numbers are then left
/// out.
struct BackwardDivision {
  Segments segments;
  int tile_keys, tile_queries;
  bool heads_are_slowest;

  ONEFIT_SHARED static int first_number(int segment, int row, int size) { return row / size + segment; }

  /// A number's segment, and its first row in that, which is past the end if the number is left out.
  __device__ int2 find(int number, int size) const {
    const auto first_of = [&](int segment) { return first_number(segment, segments.starts[segment], size); };
    const int segment = last_at_most(segments.count, number, first_of);
    return {segment, (number - first_of(segment)) * size};
  }

  __device__ BackwardWork work(int number) const {
    const auto [segment, key] = find(number, tile_keys);
    const int length = segments.length(segment), row = segments.starts[segment] + key;
    if (key >= length) return {};
    const int keys = min(tile_keys, length - key);
    const int end = length - (key + keys - 1) < segments.window ? segments.end_of_family(segment) : segment + 1;
    BackwardWork work{row, keys, segment, end, key, (key - segments.behind(row, segment)) / kQueryBlock * kQueryBlock};
    for (int each = segment; each < end; ++each)
      work.query_tiles += (queries(work, each).count + tile_queries - 1) / tile_queries;
    return work;
  }

  __device__ __forceinline__ QueryRange queries(const BackwardWork& work, int segment) const {
    const bool is_own = segment == work.segment;
    const int start = segments.starts[segment], first = is_own ? work.first_query : 0;
    const int lead = (is_own ? first : segments.length(work.segment)) - work.first_key;
    return {start + first, min(segments.length(segment) - first, work.keys - 1 + segments.window - lead), lead,
            first_number(segment, start, kQueryBlock) + first / kQueryBlock};
  }

  __device__ float cost(const BackwardWork& work) const { return static_cast<float>(work.query_tiles); }
};

/// The op, with its workspace.
struct Backward {
  BackwardDivision division;
  TileScheduler<BackwardWork> scheduler;
  Heads heads;
  ScoreScale scale;
  int head_splits;
  int query_blocks;
  int slices;         ///< Of 16 columns, in a head.
  float* d_q;         ///< [query block][head][slice], each a transposed 16 x 8 in the accumulator's layout
  BlockStats* stats;  ///< [head][query block], and a tile more
  Tensor d_k, d_v;    ///< The op's or, with several head splits, their sums in fp32.

  static constexpr int kSliceFloats = 16 * kQueryBlock;

  /// Divides the workspace and launches the kernel that fills it.
  Backward(const Context& context, const AttentionBackward& op, int tile_keys, int tile_queries);

  /// Rounds the sums into the op's gradients, after the main kernel.
  void finish(const Context& context, const AttentionBackward& op) const;

  unsigned blocks() const { return blocks_for(int64_t{scheduler.count} * heads.kv * head_splits, 1); }

  __device__ float* d_q_of(int block, int head, int slice) const {
    return d_q + ((int64_t{block} * heads.query + head) * slices + slice) * kSliceFloats;
  }
  __device__ BlockStats* stats_of(int block, int head) const { return stats + int64_t{head} * query_blocks + block; }

  /// Where in a slice a lane's element i lies, such that a warp's atomic adds are coalesced. They take four floats from
  /// Hopper on.
  __device__ static int place(int lane, int i) { return kCapability >= 90 ? 4 * lane + i : kWarp * i + lane; }

  __device__ __forceinline__ static void add_to_slice(float* slice, const Floats<4>& values) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (kCapability >= 90) {
      atomic_add(slice + place(lane, 0), values);
    } else {
      for (int i = 0; i < 4; ++i) atomicAdd(slice + place(lane, i), values[i]);
    }
  }
};

/// This thread block's share.
struct BlockWork : BackwardWork {
  int kv_head, first_head, end_head;

  __device__ explicit BlockWork(const Backward& op) {
    // The tiles of a run read the same queries, so they start together, for one head after another. The last tiles keep
    // the scheduler's order, in which they end together.
    constexpr int kRun = 8, kInOrder = 40;
    const int each = op.heads.kv * op.head_splits, first = blockIdx.x / (kRun * each) * kRun;
    const int run = first + kRun + kInOrder + op.division.segments.count <= op.scheduler.count ? kRun : 1;
    const int own = blockIdx.x / run % each;
    static_cast<BackwardWork&>(*this) = op.scheduler.work_tiles[blockIdx.x / (run * each) * run + blockIdx.x % run];
    kv_head = own / op.head_splits;
    const int group = op.heads.group(), split = own % op.head_splits;
    first_head = kv_head * group + group * split / op.head_splits;
    end_head = kv_head * group + group * (split + 1) / op.head_splits;
  }

  /// Zeroes what is hidden in a strip of probabilities, which starts at that key and that query of their tiles.
  /// `behind(key)` is as in `Segments`.
  template <class Strip, class Behind>
  __device__ __forceinline__ void hide(const Backward& op, Strip& strip, int key, const QueryRange& tile, int query,
                                       const Behind& behind) const {
    constexpr int kCols = sizeof(Strip) / sizeof(float) * 2;
    const int lead = tile.lead + query - key, end = tile.count - query, window = op.division.segments.window;
    const bool is_whole = lead + kCols <= window && end >= kCols && key + 16 <= keys;
    if (is_whole && (lead >= 15 || lead + behind(key + 15) >= 15)) return;
    mask(strip, 0, [&](int row) -> Interval {
      if (key + row >= keys) return {0, -1};
      return {row - lead - behind(key + row), min(end, row - lead + window) - 1};
    });
  }

  /// Writes a strip of dK or dV, which starts at that key of the tile and that column of the head.
  template <class T, class Strip>
  __device__ __forceinline__ void write(const Backward& op, bool is_d_k, Strip& strip, int key, int col) const {
    const Tensor& to = is_d_k ? op.d_k : op.d_v;
    const int64_t first = (key_row + key) * to.stride + kv_head * op.heads.dim + col;
    const float factor = is_d_k ? op.heads.scale() : 1;
    const int rows = keys - key, cols = op.heads.dim - col;
    if (op.head_splits == 1)
      return store_strip(reinterpret_cast<T*>(to.data) + first, to.stride, rows, cols, strip, {factor, factor});
    float* sums = reinterpret_cast<float*>(to.data) + first + lane_row() * to.stride + lane_col();
    for_elements(strip, [&](float value, int i) {
      if (lane_row() + 8 * half_of(i) < rows && col_of(i) < cols)
        atomicAdd(sums + 8 * half_of(i) * to.stride + col_of(i), factor * value);
    });
  }
};

/// Walks through the segments that see a block's keys; in each through the tiles of queries from the last, so that
/// blocks which start together read the same; and through the heads. Under a window each block has other queries, so
/// there the heads count slowest, and the L2 cache need hold only one of them.
template <int kQueries>
class QueryCursor {
 public:
  __device__ __forceinline__ QueryCursor(const Backward& op, const BlockWork& work)
      : division_(op.division), work_(work), segment_(work.segment - 1), head_(work.first_head) {
    next_segment();
  }

  __device__ explicit operator bool() const { return query_ >= 0; }
  __device__ int head() const { return head_; }

  /// The rest of the segment's queries, from the tile's first on.
  __device__ QueryRange tile() const {
    return {range_.row + query_, range_.count - query_, range_.lead + query_, range_.block + query_ / kQueryBlock};
  }

  __device__ __forceinline__ void operator++() {
    if (!division_.heads_are_slowest) {
      if (++head_ < work_.end_head) return;
      head_ = work_.first_head;
    }
    query_ -= kQueries;
    next_segment();
  }

 private:
  __device__ __forceinline__ void next_segment() {
    while (query_ < 0) {
      if (++segment_ == work_.end_segment) {
        if (!division_.heads_are_slowest || ++head_ == work_.end_head) return;
        segment_ = work_.segment;
      }
      range_ = division_.queries(work_, segment_);
      query_ = (range_.count + kQueries - 1) / kQueries * kQueries - kQueries;
    }
  }

  const BackwardDivision& division_;
  const BlockWork& work_;
  int segment_, head_;
  QueryRange range_;
  int query_ = -1;
};

}  // namespace onefit::cuda
