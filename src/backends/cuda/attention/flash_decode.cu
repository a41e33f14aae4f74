// Paged attention of a decoding step, on tensor cores. A block serves one KV head of one row for up to eight query
// heads, so the cache is read once; its warps take the pages in turn. Long sequences are split
// among blocks (split-KV). Those of a cluster merge their results in shared memory, and clusters in global memory.
#include "backends/cuda/attention/decode.cuh"
#include "backends/cuda/attention/page_stream.cuh"
#include "backends/cuda/sm90.cuh"

namespace onefit::cuda {
namespace {

constexpr int kMostCluster = 8;

/// A further block repays its merging only with four pages for each warp, or with one while there are idle SMs.
/// A further cluster takes longer to merge than a second page to read.
ONEFIT_SHARED int splits_for(int pages, int warps, int idle_splits, int cluster) {
  const int of_one = (pages - 1) / warps + 1;
  if (cluster > 1 && of_one <= 2 * cluster) return std::min(of_one, cluster);
  return std::max((of_one + 3) / 4, std::min(of_one, idle_splits));
}

/// A block's place among those that share a slice of heads. Clusters lie along x, and a slice has one for each y.
struct Split {
  int slice, rank, cluster;
  int count;  ///< Of the slice's blocks that have work.

  __device__ int index() const { return blockIdx.y * cluster + rank; }
  [[maybe_unused]] __device__ int members() const {
    return min(cluster, count - static_cast<int>(blockIdx.y) * cluster);
  }
  __device__ int clusters() const { return (count + cluster - 1) / cluster; }
};

/// Four columns of several partial results of one head, merged.
struct Merged {
  Floats<4> acc{};
  PartialStats stats{kBeforeScores, 0};

  __device__ __forceinline__ void add(const Floats<4>& other, const PartialStats& its) {
    const float new_max = fmaxf(stats.row_max, its.row_max);
    const float old_weight = fast_exp2(stats.row_max - new_max), weight = fast_exp2(its.row_max - new_max);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = old_weight * acc[i] + weight * other[i];
    stats = {new_max, old_weight * stats.row_sum + weight * its.row_sum};
  }

  /// Partial results that lie `stride` apart. Several are fetched at once, past L1 if they are in global memory.
  template <bool kIsGlobal>
  __device__ __forceinline__ void add_all(const float* first, int stride, int count, int col, int dim) {
    constexpr int kAtOnce = kIsGlobal ? 8 : 4;
    const auto read = [](const float* from) {
      const auto* four = reinterpret_cast<const float4*>(from);
      return kIsGlobal ? __ldcg(four) : *four;
    };
    for (int done = 0; done < count; done += kAtOnce) {
      float4 sums[kAtOnce], tails[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* partial = first + min(done + i, count - 1) * stride;
        sums[i] = read(partial + col), tails[i] = read(partial + dim);
      }
      // The largest maximum comes first, so that the weights do not wait for each other.
      float new_max = stats.row_max;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) new_max = fmaxf(new_max, tails[i].x);
      add({}, {new_max, 0});
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = done + i < count ? fast_exp2(tails[i].x - new_max) : 0;
        acc[0] += weight * sums[i].x, acc[1] += weight * sums[i].y;
        acc[2] += weight * sums[i].z, acc[3] += weight * sums[i].w;
        stats.row_sum += weight * tails[i].y;
      }
    }
  }
};

/// One warp's online softmax. Scores are [head, token], as the MMA with the values wants them; the accumulator is
/// [dimension, head].
template <class T, int kDim>
struct WarpAttention {
  const T* query;  ///< This lane's head, in shared memory.
  const int dim;
  const int g = lane_row(), t = threadIdx.x % 4;
  Floats<4> acc[kDim / 16] = {};
  float row_max = kBeforeScores, row_sum = 0;  // of head g

  /// Takes the stream's current page.
  template <class Stream>
  __device__ __forceinline__ void add(Stream& stream, const ScoreScale& scale) {
    constexpr int kSpan = Stream::kSpan;
    const auto& page = stream.page();
    typename Stream::Span span;
    Floats<4> qk[2] = {};
#pragma unroll
    for (int first = 0; first < kDim; first += kSpan) {
      span = stream.take(first / kSpan);
#pragma unroll
      for (int i = 0; i < kSpan / 16; ++i) {
        const Pairs own = load_pairs(query + first + i / 2 * 32 + 8 * t);
        mma<T>(qk[i % 2], own, Pairs{}, Stream::widen(span[i], page.key_exponents[i % 2]));
      }
    }
    Floats<4> scores{qk[0][0], qk[0][1], qk[1][0], qk[1][1]};
    scale.cap(scores);
    for_elements(scores,
                 [&](float& score, int i) { score = page.sees(value_token(i)) ? scale.exponent * score : kLowest; });
    const float new_max =
        fmaxf(row_max, warp_reduce<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), Max()));
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    for_elements(scores, [&](float& score, int) { row_sum += score = fast_exp2(score - row_max); });
    const uint32_t early = pair_of<T>(scores[0], scores[1]), late = pair_of<T>(scores[2], scores[3]);

    const float rescales[2] = {__shfl_sync(kFullMask, rescale, 8 * t), __shfl_sync(kFullMask, rescale, 8 * t + 4)};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const int in_span = i % (kSpan / 16);
      if (in_span == 0) span = stream.take((kDim + 16 * i) / kSpan);
      for_elements(acc[i], [&](float& sum, int j) { sum *= rescales[j % 2]; });
      // Each word has two dimensions of one token; the MMA wants two tokens of one dimension.
      const auto word = [&](int token) {
        return Stream::widen(span[in_span / 4 * 4 + token], page.value_exponents[token])[i % 4];
      };
      const auto pair = [&](int first, int pick) { return __byte_perm(word(first), word(first + 1), pick); };
      mma<T>(acc[i], pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632), early, late);
    }
  }

  /// A partial result for each head.
  __device__ __forceinline__ void write(float* partials, int heads) {
    row_sum = warp_reduce<4>(row_sum);
    if (g < heads && t == 0) store_raw(partials + g * partial_floats(dim) + dim, Floats<2>{row_max, row_sum});
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const int slice = i / 2, head = 2 * t + i % 2, col = slice / 4 * 64 + g * 8 + slice % 4 * 2;
      if (head < heads && col < dim)
        store_raw(partials + head * partial_floats(dim) + col, Floats<2>{acc[slice][i % 2], acc[slice][i % 2 + 2]});
    }
  }
};

/// Rows are padded against bank conflicts.
template <class T, int kDim>
using Queries = T[DecodeTiles::kQueries][kDim + 32];

/// Puts the slice's rotated queries in `queries`. With a `slot`, the new key and value go into the cache. Every slice
/// writes the same there, as each reads it.
template <class T, int kDim>
__device__ __forceinline__ void prepare(const Decode<T>& op, const HeadSlice& slice, int slot,
                                        Queries<T, kDim>& queries) {
  const Heads& heads = op.heads;
  const auto of_cache = [&](int index) { return slice.kv_head + (index - slice.heads) * heads.kv; };
  op.read_heads(
      slice.heads + (slot >= 0 ? 2 : 0),
      [&](int index) {
        return int2{slice.row, index < slice.heads ? slice.first_head + index : heads.query + of_cache(index)};
      },
      [&](int index, int col, const Pairs& x) { store_pairs(queries[index] + col, x); }, slot,
      // The prefixes' kernel lets this one start only once its own inputs are there, so the two run side by side.
      op.shared == nullptr);
}

/// Merges the warps' partial results, and in the last block of a row those of the other splits and of the prefix.
template <class T>
__device__ __forceinline__ void merge(const Decode<T>& op, const HeadSlice& slice, float* of_warps, const Split& split,
                                      int prefix_splits, [[maybe_unused]] Mbarrier& has_partials) {
  const int dim = op.heads.dim, each = partial_floats(dim), stride = op.tiles.slice_heads * each;
  const auto for_columns = [&](const auto& body) {
    for (int i = 4 * threadIdx.x; i < slice.heads * dim; i += 4 * blockDim.x) body(i / dim, i % dim);
  };
  int partials = blockDim.x / kWarp;
  const auto of_block = [&](int head, int col) {
    Merged merged;
    merged.add_all<false>(of_warps + head * each, stride, partials, col, dim);
    return merged;
  };
#if __CUDA_ARCH__ >= 900
  if (split.rank > 0) {
    return for_columns([&](int head, int col) {
      const Merged merged = of_block(head, col);
      float* to = of_warps + (partials + split.rank - 1) * stride + head * each;
      has_partials.send(0, reinterpret_cast<Floats<4>*>(to + col), merged.acc);
      if (col == 0) has_partials.send(0, reinterpret_cast<PartialStats*>(to + dim), merged.stats);
    });
  }
  if (split.members() > 1) has_partials.wait(0);
  partials += split.members() - 1;
#endif
  const int splits = split.clusters();
  float* of_splits = op.split_partials + split.slice * gridDim.y * stride;
  if (splits > 1) {
    for_columns([&](int head, int col) {
      const Merged merged = of_block(head, col);
      float* to = of_splits + blockIdx.y * stride + head * each;
      store_raw(to + col, merged.acc);
      if (col == 0) store_raw(to + dim, Floats<2>{merged.stats.row_max, merged.stats.row_sum});
    });
    if (!is_last_block(op.counters + split.slice, splits)) return;
  }
  for_columns([&](int own, int col) {
    const int head = slice.first_head + own;
    Merged merged = splits > 1 ? Merged() : of_block(own, col);
    if (splits > 1) merged.add_all<true>(of_splits + own * each, stride, splits, col, dim);
    merged.add_all<true>(op.prefix_partial(slice.row, head, 0), each, prefix_splits, col, dim);
    if (op.sinks != nullptr) merged.add({}, {kLog2E * op.sinks[head], 1});
    const float share = 1 / merged.stats.row_sum;
    T* to = op.out[slice.row] + head * dim + col;
    for_elements(merged.acc, [share](float& value, int) { value *= share; });
    store(to, merged.acc);
  });
}

template <class T, int kDim, bool kIsFp8>
__device__ __forceinline__ void attend(const Decode<T>& op, int idle_splits, int cluster, int partials_offset) {
  __shared__ Mbarrier has_partials;
  __shared__ alignas(16) Queries<T, kDim> queries;
  extern __shared__ __align__(16) std::byte rings[];
  using Stream = PageStream<T, kDim, kIsFp8>;
  if (op.shared == nullptr) pdl_launch_dependents();
  const Heads& heads = op.heads;
  const HeadSlice slice = op.head_slice(blockIdx.x / cluster);
  const PrefixChunk prefix = op.prefix_chunk(slice.row);
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;

  const int end = op.positions[slice.row] + 1, begin = max(heads.first_visible(end - 1), prefix.pages * kPageTokens);
  const int32_t* pages = op.pages + op.page_starts[slice.row];
  const int first_page = begin / kPageTokens, page_count = (end - 1) / kPageTokens + 1 - first_page;
  const int splits = min(static_cast<int>(gridDim.y) * cluster, splits_for(page_count, warps, idle_splits, cluster));
  const Split split{static_cast<int>(blockIdx.x) / cluster, static_cast<int>(blockIdx.x) % cluster, cluster, splits};
  const int index = split.index();
#if __CUDA_ARCH__ >= 900
  if (split.members() > 1) {
    if (threadIdx.x == 0 && split.rank == 0) {
      has_partials.init(1);
      has_partials.arrive_expect_tx((split.members() - 1) * slice.heads *
                                    (heads.dim * sizeof(float) + sizeof(PartialStats)));
    }
    __syncwarp();
    cluster_arrive();
    if (index >= splits) cluster_wait();
  }
#endif
  if (index >= splits) return;
  const int from = first_page + page_count * index / splits, to = first_page + page_count * (index + 1) / splits;
  op.prefetch(pages + from, to - from, slice.kv_head, gridDim.x / cluster * splits);
  // The first warps rotate the queries, so they get the fewest pages.
  const int own_first = from + warps - 1 - warp;
  Stream stream(op.cache, slice.kv_head, {pages, own_first, to, warps, begin, end},
                reinterpret_cast<typename Stream::Ring*>(rings)[warp]);
  const int slot = op.slots != nullptr && index == splits - 1 ? op.slots[slice.row] : -1;
  for (int i = threadIdx.x; i < sizeof(queries) / sizeof(Pairs); i += blockDim.x)
    reinterpret_cast<Pairs*>(queries)[i] = {};
  __syncthreads();

#if __CUDA_ARCH__ >= 900
  if (split.members() > 1) cluster_wait();
#endif
  prepare<T, kDim>(op, slice, slot, queries);
  const bool starts_with_new_token = slot >= 0 && own_first == to - 1;
  if (!starts_with_new_token) stream.start();
  __syncthreads();
  if (starts_with_new_token) stream.start();
  WarpAttention<T, kDim> mine{queries[lane_row()], heads.dim};
  while (stream.advance()) mine.add(stream, op.scale);
  __syncthreads();
  auto* of_warps = reinterpret_cast<float*>(rings + partials_offset);
  mine.write(of_warps + warp * op.tiles.slice_heads * partial_floats(heads.dim), slice.heads);
  __syncthreads();
  if (op.shared != nullptr) pdl_wait();
  merge(op, slice, of_warps, split, prefix.splits, has_partials);
}

template <class T, int kDim, bool kIsFp8>
__global__ void __launch_bounds__(256, kDim > 128 ? 1 : 2)
    flash_decode(const __grid_constant__ Decode<T> op, int idle_splits, int cluster, int partials_offset) {
  if constexpr (kIsCompiled<T>) attend<T, kDim, kIsFp8>(op, idle_splits, cluster, partials_offset);
}

template <class T, int kDim>
void launch_decode(const Context& context, const PagedAttention& op) {
  const Decode<T> decode(context, op);
  const int64_t blocks = op.q.rows * op.heads.kv * decode.tiles.slices;
  const int64_t warp_bytes = decode.tiles.slice_heads * partial_floats(op.heads.dim) * int64_t{sizeof(float)};
  const int64_t room =
      shared_memory_limit(context.build.capability) - int64_t{sizeof(Queries<T, kDim>) + sizeof(Pairs)};
  const bool has_pdl = has_sm90(context.target, context.build);
  // The warps' partial results take the place of their rings. Those that other blocks send lie behind them.
  const int64_t ring_bytes = decode.cache.is_fp8 ? sizeof(typename PageStream<T, kDim, true>::Ring)
                                                 : sizeof(typename PageStream<T, kDim, false>::Ring);
  const int64_t own_bytes = std::max(ring_bytes, warp_bytes);
  // Where clusters make up for them, small blocks fit beside the linear modules before and after this kernel.
  const bool is_few = has_pdl && 4 * blocks <= context.target.processors;
  const int wide_per_sm = 2 * 8 * own_bytes <= room ? 2 : 1;
  const bool is_narrow = is_few || blocks > wide_per_sm * context.target.processors;
  const int64_t warps = std::min<int64_t>(is_narrow ? 4 : 8, room / own_bytes);
  const auto shared_bytes = [&](int cluster) { return warps * own_bytes + (cluster - 1) * warp_bytes; };
  const int idle_splits = narrow(context.target.processors / blocks);
  const int pages = narrow(ceil_div(op.max_length, kPageTokens));
  const int most = std::min(decode.tiles.splits, splits_for(pages, narrow(warps), idle_splits, 1));
  int cluster = has_pdl ? kMostCluster : 1;
  while (cluster > 1 && (cluster > std::min(most, idle_splits) || shared_bytes(cluster) > room)) cluster /= 2;
  const auto kernel = decode.cache.is_fp8 ? flash_decode<T, kDim, true> : flash_decode<T, kDim, false>;
  if (has_pdl) leave_room_for_dependents(kernel);
  launch(context, kernel,
         {{blocks_for(blocks * cluster, 1), blocks_for(most, cluster)},
          blocks_for(warps * kWarp, 1),
          static_cast<size_t>(shared_bytes(cluster)),
          static_cast<unsigned>(cluster)},
         decode, idle_splits, cluster, warps * (own_bytes - warp_bytes));
}

}  // namespace

void run_flash(const Context& context, const PagedAttention& op) {
  const int dim = op.heads.dim;
  if (op.rope && !is_in_packs(*op.rope, op.q)) {
    run(context, *op.rope);
    PagedAttention rest = op;
    rest.rope.reset();
    return run_flash(context, rest);
  }
  if (op.shared) run_shared_prefixes(context, op);
  with_16_bits(op.q.dtype, [&]<class T>() {
    const auto launcher = dim <= 64    ? launch_decode<T, 64>
                          : dim <= 128 ? launch_decode<T, 128>
                          : dim <= 256 ? launch_decode<T, 256>
                                       : launch_decode<T, 512>;
    launcher(context, op);
  });
}

}  // namespace onefit::cuda
