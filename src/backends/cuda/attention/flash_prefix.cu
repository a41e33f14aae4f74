// Attention to the pages that several decoding rows share (cascade attention). Their queries make one tile, so the
// pages are read once.
#include "backends/cuda/attention/decode.cuh"
#include "backends/cuda/attention/flash.cuh"

namespace onefit::cuda {
namespace {

template <class T, int kDim>
using Warp = FlashWarp<T, kDim, prefix_tiles(kDim)>;

template <class T, int kDim>
__device__ __forceinline__ void attend(const Decode<T>& op) {
  using Own = Warp<T, kDim>;
  auto& shared = shared_as<typename Own::Shared>();
  const Heads& heads = op.heads;
  const HeadSlice slice = op.head_slice();
  const PrefixChunk chunk = op.prefix_chunk(slice.row);
  const int split = blockIdx.y * chunk.rows + slice.row - chunk.first_row;
  if (split >= chunk.splits) return pdl_wait();
  const int from = chunk.pages * split / chunk.splits, count = chunk.pages * (split + 1) / chunk.splits - from;
  const int32_t* pages = op.pages + op.page_starts[slice.row] + from;
  op.prefetch(pages, count, slice.kv_head, gridDim.x * gridDim.y);
  for (int i = threadIdx.x; i < sizeof(shared.q) / sizeof(Pairs); i += Own::kThreads) (&shared.q.chunk(0, 0))[i] = {};
  __syncthreads();

  pdl_wait();
  const int queries = chunk.rows * slice.heads;
  const auto where = [&](int query) {
    return int2{chunk.first_row + query / slice.heads, slice.first_head + query % slice.heads};
  };
  op.read_heads(queries, where, [&](int query, int col, const Pairs& x) { shared.q.chunk(query, col / 8) = x; });

  const int keys = count * kPageTokens;
  const auto fill = [&](typename Own::Keys& to, int index, bool is_values) {
    op.cache.template fill<Own::kThreads>(to, pages + index * (Own::kKeys / kPageTokens),
                                          slice.kv_head + (is_values ? heads.kv : 0), keys - index * Own::kKeys);
  };
  const auto hide = [&](auto& scores, int index, int) {
    if (const int left = keys - index * Own::kKeys; left < Own::kKeys)
      mask(scores, kLowest, [left](int) { return Interval{0, left - 1}; });
  };
  Own own;
  own.attend(shared, (keys + Own::kKeys - 1) / Own::kKeys, op.scale, fill, hide);

  OnlineSoftmax& softmax = own.softmax[0];
  softmax.finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = own.first_query + lane_row() + 8 * half, col = own.first_col + lane_col();
    if (query >= queries) break;
    float* to = op.prefix_partial(where(query).x, where(query).y, split);
    if (col == 0) store_raw(to + heads.dim, Floats<2>{softmax.row_max[half], softmax.row_sum[half]});
#pragma unroll
    for (int n = 0; n < own.out.kN; ++n) {
      const Floats<4>& sums = own.out.at[0][n];
      if (col + 8 * n < heads.dim) store_raw(to + col + 8 * n, Floats<2>{sums[2 * half], sums[2 * half + 1]});
    }
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(Warp<T, kDim>::kThreads) flash_prefix(const __grid_constant__ Decode<T> op) {
  if constexpr (kIsCompiled<T>) attend<T, kDim>(op);
}

}  // namespace

void run_shared_prefixes(const Context& context, const PagedAttention& op) {
  const DecodeTiles tiles(context.target, op);
  const dim3 blocks(blocks_for(op.q.rows * op.heads.kv * tiles.slices, 1), tiles.splits);
  with_padded_head(op.q.dtype, op.heads, [&]<class T, int kDim>() {
    using Own = Warp<T, kDim>;
    launch(context, flash_prefix<T, kDim>, {blocks, Own::kThreads, sizeof(typename Own::Shared)},
           Decode<T>(context, op));
  });
}

}  // namespace onefit::cuda
