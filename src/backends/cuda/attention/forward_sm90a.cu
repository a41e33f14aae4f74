// Flash attention's forward pass on Hopper, for heads of 64, 128 and 256.
//
// A thread block takes some units of one KV head, in rounds. In a round each consumer warpgroup has one unit, and all
// go through the same keys. They never wait for each other: some have the tensor cores while others do their softmax. A
// further warpgroup, the producer, loads K and V by TMA, or widens them from an FP8 cache.
#include "backends/cuda/attention/forward.cuh"
#include "backends/cuda/attention/kv_cache.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kQueries = kPanelCols;

/// The most rounds in a block. More have fewer prologues to pay for, and leave a longer tail.
constexpr int kMaxRounds = 4;

template <int kDim>
struct Tiling {
  static constexpr int kConsumers = kDim == 64 ? 4 : kDim == 128 ? 3 : 2;
  static constexpr int kRegisters = kDim == 64 ? 112 : kDim == 128 ? 160 : 232;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kKeys = kDim == 128 ? 128 : 64;
  static constexpr int kStages = kDim == 64 ? 16 : 5;
  static constexpr int kAcross = kDim / kPanelCols, kDown = kKeys / kPanelCols;

  /// Whether registers can hold a tile's probabilities while the next one's scores are computed.
  static constexpr bool kOverlapsGemms = kDim == 64;

  /// A tile of keys or of values. Either way, panels follow each other along the N of their GEMM.
  struct Stage {
    Panel panels[kAcross * kDown];

    __device__ Panel& at(bool is_values, int down, int across) {
      return panels[is_values ? down * kAcross + across : across * kDown + down];
    }
  };

  struct Shared {
    Stage stages[kStages];
    Panel q[kConsumers][kAcross];
    Mbarrier is_full[kStages], is_empty[kStages];
  };
};

struct Arguments {
  CUtensorMap k, v;  ///< With `pages`, both are the cache.
  Matrix<Bf16> q;
  KvCache<Bf16> cache;
  const int32_t* pages;
  const ForwardWork* work_tiles;
  int window;
  ScoreScale scale;
  ForwardOutput<Bf16> output;
};

template <int kDim>
struct Units : ForwardWork {
  using Own = Tiling<kDim>;
  int group, kv_head, window;

  __device__ int first_query(int unit) const { return (first_unit + unit) / group * kQueries; }
  __device__ int head(int unit) const { return kv_head * group + (first_unit + unit) % group; }

  /// The tiles of keys that the units from `first` to `last` see.
  __device__ Interval tiles(int first, int last) const {
    return {tile_of(lead + first_query(first) - window + 1, Own::kKeys),
            tile_of(lead + first_query(last) + kQueries - 1, Own::kKeys)};
  }

  __device__ Interval tiles_of_round(int first) const { return tiles(first, min(first + Own::kConsumers, units) - 1); }
};

/// One warp. A lane loads one panel, or one page's share of it.
template <int kDim>
__device__ __forceinline__ void producer(typename Tiling<kDim>::Shared& shared, const Arguments& op,
                                         const Units<kDim>& work) {
  using Own = Tiling<kDim>;
  const int lane = threadIdx.x % kWarp, across = lane % Own::kAcross;
  const int key = lane / Own::kAcross * (op.pages != nullptr ? kPageTokens : kPanelCols);
  RingPosition<Own::kStages> at;
  for (int first = 0; first < work.units; first += Own::kConsumers) {
    const Interval tiles = work.tiles_of_round(first);
    for (int index = tiles.first; index <= tiles.last; ++index) {
      const KeyTile tile = work.key_tile(index, Own::kKeys);
      // A page that is out of bounds gives zeros.
      const bool has_page = op.pages != nullptr && key < min(tile.count, Own::kKeys);
      const int page = has_page ? op.pages[work.page_table + (tile.row + key) / kPageTokens] : -1;
#pragma unroll 1
      for (int is_values = 0; is_values < 2; ++is_values, ++at) {
        Mbarrier& barrier = shared.is_full[at.stage];
        shared.is_empty[at.stage].wait(at.phase - 1);
        if (lane == 0) barrier.arrive_expect_tx(sizeof(typename Own::Stage));
        __syncwarp();
        if (key >= Own::kKeys) continue;
        Panel& to = shared.stages[at.stage].at(is_values, key / kPanelCols, across);
        if (op.pages == nullptr) {
          to.tma_load(is_values ? op.v : op.k, tile.row + key, work.kv_head * kDim + across * kPanelCols, barrier);
        } else {
          const int head = work.kv_head + is_values * op.output.heads.kv;
          to.tma_load_rows(key % kPanelCols, op.k, page, head * kPageTokens, across * kPanelCols, barrier);
        }
      }
    }
  }
}

/// The whole warpgroup, for an FP8 cache. Each warp has a quarter of the keys, and a lane knows the page and the scale
/// of one. Codes are fetched into the first of the two chunks that they widen to, so they wait in no register.
template <int kDim>
__device__ __forceinline__ void widening_producer(typename Tiling<kDim>::Shared& shared, const Arguments& op,
                                                  const Units<kDim>& work) {
  using Own = Tiling<kDim>;
  constexpr int kWarpKeys = Own::kKeys / 4, kKeyLanes = kDim / 16;
  const unsigned lane = threadIdx.x % kWarp, first_key = threadIdx.x / kWarp % 4 * kWarpKeys;
  const unsigned col = lane % kKeyLanes * 16;
  RingPosition<Own::kStages> at;
  for (int first = 0; first < work.units; first += Own::kConsumers) {
    const Interval tiles = work.tiles_of_round(first);
#pragma unroll 1
    for (int step = 2 * tiles.first; step <= 2 * tiles.last + 1; ++step, ++at) {
      const KeyTile tile = work.key_tile(step / 2, Own::kKeys);
      const int own = first_key + lane % kWarpKeys, head = work.kv_head + step % 2 * op.cache.heads.kv;
      const int page = own < tile.count ? op.pages[work.page_table + (tile.row + own) / kPageTokens] : -1;
      const uint8_t exponent = page < 0 ? 0 : *op.cache.exponent(page, head, own);
      const auto for_chunks = [&](const auto& body) {
#pragma unroll 1
        for (unsigned i = lane / kKeyLanes; i < kWarpKeys; i += kWarp / kKeyLanes) {
          const unsigned key = first_key + i;
          Panel& panel = shared.stages[at.stage].at(step % 2, key / kPanelCols, col / kPanelCols);
          body(i, panel.chunk(key % kPanelCols, col % kPanelCols / 8),
               panel.chunk(key % kPanelCols, col % kPanelCols / 8 + 1));
        }
      };
      shared.is_empty[at.stage].wait(at.phase - 1);
      for_chunks([&](unsigned i, Pairs& low, Pairs&) {
        const int its = __shfl_sync(kFullMask, page, i);
        copy_async(low, op.cache.vector<uint8_t>(max(its, 0), head, i % kPageTokens) + col, its >= 0);
      });
      wait_for_copies();
      for_chunks([&](unsigned i, Pairs& low, Pairs& high) {
        const uint32_t scales = __shfl_sync(kFullMask, scale_pair<Bf16>(exponent), i);
        const Pairs codes = low;
        low = widen_cached<Bf16>({codes[0], codes[1]}, scales);
        high = widen_cached<Bf16>({codes[2], codes[3]}, scales);
      });
      fence_proxy_async();
      shared.is_full[at.stage].warp_arrives();
    }
  }
}

template <int kDim>
class Consumer {
 public:
  using Own = Tiling<kDim>;

  __device__ __forceinline__ Consumer(typename Own::Shared& shared, const Arguments& op, const Units<kDim>& work,
                                      int own)
      : shared_(shared), op_(op), work_(work), own_(own) {}

  __device__ __forceinline__ void run() {
    load_queries(own_);
    for (int unit = own_; unit - own_ < work_.units; unit += Own::kConsumers) {
      const Interval all = work_.tiles_of_round(unit - own_);
      const Interval seen = unit < work_.units ? work_.tiles(unit, unit) : Interval{all.first, all.first - 1};
      skip(seen.first - all.first);
      if (unit < work_.units) attend(unit, uniform(seen.first), uniform(seen.last));
      skip(all.last - seen.last);
    }
  }

 private:
  /// Each warp loads its own rows, which only it reads.
  __device__ __forceinline__ void load_queries(int unit) const {
    if (unit >= work_.units) return;
    const int first = work_.first_query(unit), chunk = threadIdx.x % 8;
    const int col = work_.head(unit) * kDim + 8 * chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_warp_row() + 4 * i + threadIdx.x % kWarp / 8;
      const Bf16* from = op_.q[work_.query_row + min(first + row, work_.queries - 1)] + col;
#pragma unroll
      for (int across = 0; across < Own::kAcross; ++across)
        copy_async(shared_.q[own_][across].chunk(row, chunk), from + across * kPanelCols);
    }
  }

  /// Tiles that only the other warpgroups see.
  __device__ __forceinline__ void skip(int tiles) {
#pragma unroll 1
    for (int left = uniform(2 * tiles); left > 0; --left, ++at_) {
      shared_.is_full[at_.stage].wait(at_.phase);
      shared_.is_empty[at_.stage].warp_arrives();
    }
  }

  __device__ __forceinline__ typename Own::Stage& await_stage() const {
    shared_.is_full[at_.stage].wait(at_.phase);
    return shared_.stages[at_.stage];
  }

  __device__ __forceinline__ void release_last() const { shared_.is_empty[at_.stage_before()].warp_arrives(); }

  /// The rest of a sequence's last page may hold NaN, which a probability of zero would not hide. Every warp writes
  /// all.
  __device__ __forceinline__ static void clear_rest_of_page(typename Own::Stage& values, int first) {
#pragma unroll 1
    for (int row = first + threadIdx.x % kWarp / 8; row < round_up(first, kPageTokens); row += 4) {
#pragma unroll
      for (int across = 0; across < Own::kAcross; ++across)
        values.at(true, row / kPanelCols, across).chunk(row % kPanelCols, threadIdx.x % 8) = {};
    }
    fence_proxy_async();
    __syncwarp();
  }

  __device__ __forceinline__ void attend(int unit, int first_tile, int last_tile) {
    const int query = uniform(work_.first_query(unit)) + first_warp_row();
    OnlineSoftmax softmax = op_.output.start(work_.head(unit));
    Accumulator<kDim> out{};
    wait_for_copies();
    fence_proxy_async();
    __syncwarp();
    for (int index = first_tile; index <= last_tile; ++index) {
      Accumulator<Own::kKeys> scores;
      typename Own::Stage& k = await_stage();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        wgmma<false>(scores, shared_.q[own_][step / 4].k_major(step % 4), k.at(false, 0, step / 4).k_major(step % 4),
                     step > 0);
      }
      wgmma_commit();
      wgmma_wait(scores, out);
      if (Own::kOverlapsGemms && index > first_tile) release_last();
      ++at_;
      release_last();
      if (index == last_tile) load_queries(unit + Own::kConsumers);

      const KeyTile tile = work_.key_tile(index, Own::kKeys);
      if constexpr (kDim == 256) op_.scale.cap(scores);
      if (tile.needs_mask(Own::kKeys, query, 16, op_.window))
        mask(scores, kLowest, [&](int row) { return tile.visible(query + row, 0, op_.window); });
      softmax.update(scores, out, op_.scale.exponent);
      Pairs p[Own::kKeys / 16];
#pragma unroll
      for (int step = 0; step < Own::kKeys / 16; ++step) p[step] = scores.rounded(step);

      typename Own::Stage& v = await_stage();
      if (op_.pages != nullptr && tile.count < Own::kKeys) clear_rest_of_page(v, tile.count);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Own::kKeys / 16; ++step)
        wgmma<true>(out, p[step], v.at(true, step / 4, 0).mn_major(step % 4), true);
      wgmma_commit();
      ++at_;
      if constexpr (!Own::kOverlapsGemms) wgmma_wait(out), release_last();
    }
    if constexpr (Own::kOverlapsGemms) wgmma_wait(out), release_last();
    op_.output.write(out, softmax, work_.query_row + query, work_.queries - query, work_.head(unit), 0);
  }

  typename Own::Shared& shared_;
  const Arguments& op_;
  const Units<kDim>& work_;
  const int own_;
  RingPosition<Own::kStages> at_;
};

template <int kDim>
__global__ void __launch_bounds__(Tiling<kDim>::kThreads, 1) attention_forward(const __grid_constant__ Arguments op) {
  using Own = Tiling<kDim>;
  auto& shared = shared_as<typename Own::Shared>();
  if (threadIdx.x < Own::kStages)
    shared.is_full[threadIdx.x].init(op.cache.is_fp8 ? 4 : 1), shared.is_empty[threadIdx.x].init(4 * Own::kConsumers);
  pdl_wait();
  const Heads& heads = op.output.heads;
  // In shared memory it takes no registers from the main loop.
  auto& work = *reinterpret_cast<Units<kDim>*>(&shared + 1);
  if (threadIdx.x == 0)
    work = {op.work_tiles[blockIdx.x / heads.kv], heads.group(), static_cast<int>(blockIdx.x % heads.kv), op.window};
  __syncthreads();
  if (work.units == 0) return;
  if (const int role = warpgroup(); role == Own::kConsumers) {
    setmaxnreg_dec<32>();
    if (op.cache.is_fp8) return widening_producer<kDim>(shared, op, work);
    if (threadIdx.x % kWarpgroupThreads < kWarp) producer<kDim>(shared, op, work);
  } else {
    setmaxnreg_inc<Own::kRegisters>();
    Consumer<kDim>(shared, op, work, role).run();
  }
}

template <int kDim>
void launch_forward(const Context& context, const Forward& op) {
  using Own = Tiling<kDim>;
  const Heads& heads = op.heads;
  const int64_t all_rounds = op.q.rows / kQueries * heads.query / Own::kConsumers;
  const int rounds = narrow(std::clamp<int64_t>(all_rounds / (4 * context.target.processors), 1, kMaxRounds));
  const ForwardDivision division(op, kQueries, Own::kKeys, heads.group(), rounds * Own::kConsumers);
  const KvCache<Bf16> cache(op.cache, heads);
  const CUtensorMap k = cache.is_fp8 ? CUtensorMap{}
                        : op.cache   ? tensor_map_of_rows(op.cache, kDim, kPageTokens)
                                     : tensor_map(op.k);
  const Arguments arguments{k,
                            op.cache ? k : tensor_map(op.v),
                            op.q,
                            cache,
                            op.pages.row<int32_t>(),
                            schedule(context, division, heads.kv),
                            division.segments.window,
                            ScoreScale(heads),
                            ForwardOutput<Bf16>(op)};
  launch(context, attention_forward<kDim>,
         {blocks_for(int64_t{division.count} * heads.kv, 1), Own::kThreads,
          sizeof(typename Own::Shared) + sizeof(Units<kDim>)},
         arguments);
}

}  // namespace

void run_sm90a(const Context& context, const Forward& op) {
  const int dim = op.heads.dim;
  (dim == 64 ? launch_forward<64> : dim == 128 ? launch_forward<128> : launch_forward<256>)(context, op);
}

}  // namespace onefit::cuda
