// Flash attention's forward pass on every card, over packed segments or the cache's pages. A thread block takes a tile
// of queries of one head.
#include "backends/cuda/attention/flash.cuh"
#include "backends/cuda/attention/forward.cuh"
#include "backends/cuda/attention/kv_cache.cuh"

namespace onefit::cuda {
namespace {

template <class T>
struct Arguments {
  Matrix<T> q, k, v;
  KvCache<T> cache;
  const int32_t* pages;
  const ForwardWork* work_tiles;
  Segments segments;
  ScoreScale scale;
  ForwardOutput<T> output;
};

template <class T, int kDim>
using Warp = FlashWarp<T, kDim, forward_tiles(kDim, kSharedLimit)>;

template <class T, int kDim>
__device__ __forceinline__ void attend(const Arguments<T>& op, const ForwardWork& work, int head) {
  using Own = Warp<T, kDim>;
  auto& shared = shared_as<typename Own::Shared>();
  const Heads& heads = op.output.heads;
  const int kv_head = head / heads.group(), window = op.segments.window;
  shared.q.template fill<Own::kThreads>([&](int row) { return op.q[work.query_row + row] + head * heads.dim; },
                                        work.queries, heads.dim);

  const auto fill = [&](typename Own::Keys& to, int index, bool is_values) {
    const KeyTile tile = work.key_tile(index, Own::kKeys);
    if (op.cache) {
      return op.cache.template fill<Own::kThreads>(to, op.pages + work.page_table + tile.row / kPageTokens,
                                                   kv_head + (is_values ? heads.kv : 0), tile.count);
    }
    const auto source = [&](int key) { return (is_values ? op.v : op.k)[tile.row + key] + kv_head * heads.dim; };
    to.template fill<Own::kThreads>(source, tile.count, heads.dim);
  };
  const auto hide = [&](auto& scores, int index, int query) {
    const KeyTile tile = work.key_tile(index, Own::kKeys);
    if (!tile.needs_mask(Own::kKeys, query, 16, window)) return;
    mask(scores, kLowest, [&](int row) {
      return tile.visible(query + row, op.segments.ahead(work.query_row + min(query + row, work.queries - 1)), window);
    });
  };

  Own own;
#pragma unroll
  for (OnlineSoftmax& softmax : own.softmax) softmax = op.output.start(head);
  own.attend(shared, work.key_tiles(Own::kKeys), op.scale, fill, hide);
#pragma unroll
  for (int strip = 0; strip < Own::kStrips; ++strip) {
    const int query = own.first_query + 16 * strip;
    op.output.write(own.out.at[strip], own.softmax[strip], work.query_row + query, work.queries - query, head,
                    own.first_col);
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(Warp<T, kDim>::kThreads) flash_forward(const __grid_constant__ Arguments<T> op) {
  pdl_wait();
  if constexpr (kIsCompiled<T>) {
    const ForwardWork work = op.work_tiles[blockIdx.x / op.output.heads.query];
    if (work.units > 0) attend<T, kDim>(op, work, blockIdx.x % op.output.heads.query);
  }
}

__global__ void schedule_tiles(TileScheduler<ForwardWork> scheduler, ForwardDivision division) {
  pdl_wait();
  scheduler.fill(division);
}

}  // namespace

const ForwardWork* schedule(const Context& context, const ForwardDivision& division, int blocks_each) {
  const TileScheduler<ForwardWork> scheduler(context, division.count, blocks_each);
  launch(context, schedule_tiles, {1, 512}, scheduler, division);
  return scheduler.work_tiles;
}

void run_flash(const Context& context, const Forward& op) {
  const int dim = padded_head_dim(op.heads.dim);
  const ForwardTiles tiles = forward_tiles(dim, shared_memory_limit(context.build.capability));
  const ForwardDivision division(op, tiles.queries, tiles.keys, 1, 1);
  const ForwardWork* work_tiles = schedule(context, division, op.heads.query);
  const Grid grid{blocks_for(int64_t{division.count} * op.heads.query, 1), blocks_for(tiles.warps(dim) * kWarp, 1),
                  static_cast<size_t>(tiles.shared_bytes(dim))};
  with_padded_head(op.q.dtype, op.heads, [&]<class T, int kDim>() {
    launch(context, flash_forward<T, kDim>, grid,
           Arguments<T>{op.q,
                        op.k,
                        op.v,
                        {op.cache, op.heads},
                        op.pages.row<int32_t>(),
                        work_tiles,
                        division.segments,
                        ScoreScale(op.heads),
                        ForwardOutput<T>(op)});
  });
}

}  // namespace onefit::cuda
