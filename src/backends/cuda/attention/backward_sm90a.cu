// Flash attention's backward pass on Hopper, for heads of 64, 128 and 256. Keys are rows here, and queries are columns.
// Heads of 72 to 96, as vision towers have them, are padded with zeros as they load, and may have non-causal spans.
//
// Two warpgroups compute dK and dV. Up to heads of 128 each has 64 keys of its own, and they never wait for each other:
// one has the tensor cores while the other does its softmax. With 256, one accumulator fills the registers, so the
// first computes P and dV of 64 keys, and hands P to the second for dS and dK. A third warpgroup turns dS into dQ, and
// a fourth, the producer, loads by TMA.
#include "backends/cuda/attention/backward.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kQueries = kPanelCols;
constexpr int kBlocks = kQueries / kQueryBlock;
constexpr int kThreads = 4 * kWarpgroupThreads;

using Scores = Accumulator<kQueries>;

constexpr int kPaddedDim = 96;

struct Inputs {
  CUtensorMap q, k, v, d_out;
};

/// A lane's share of one of a tile's statistics.
struct ColumnStats {
  Floats<2> of_block[kBlocks];

  __device__ __forceinline__ ColumnStats(const BlockStats* stats, Floats<kQueryBlock> BlockStats::*which) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) of_block[block] = load<2>(&(stats[block].*which)[lane_col()]);
  }

  __device__ float operator[](int element) const { return of_block[element / 4][element % 2]; }
};

/// Scores, rounded, as the A operand of a further GEMM.
struct Fragments {
  Pairs steps[4];

  __device__ __forceinline__ explicit Fragments(const Scores& scores) {
#pragma unroll
    for (int step = 0; step < 4; ++step) steps[step] = scores.rounded(step);
  }

  __device__ __forceinline__ void store(Panel& to) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) to.store(step, steps[step]);
  }
};

/// dK or dV. One wgmma may not have more registers than the kernel starts with, so it is in parts.
template <int kDim>
struct KeyGradient {
  static constexpr int kCols = kDim == 64 ? 64 : 128, kParts = (kDim + kCols - 1) / kCols;
  Accumulator<kCols> parts[kParts] = {};

  /// Starts += a · b, whose panels lie side by side.
  __device__ __forceinline__ void add(const Fragments& a, const Panel* b) {
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i)
      wgmma<true>(parts[i / 4], a.steps[i % 4], b[i / 4 * kCols / kPanelCols].mn_major(i % 4), true);
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& part : parts) part.pin();
  }

  __device__ __forceinline__ void write(const Backward& op, const BlockWork& work, bool is_d_k, int key) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) work.write<Bf16>(op, is_d_k, parts[i], key, i * kCols);
  }
};

template <int kDim>
class Block {
 public:
  static constexpr int kAcross = (kDim + kPanelCols - 1) / kPanelCols, kHalves = kDim == 256 ? 1 : 2;
  static constexpr int kStages = kDim == 64 ? 5 : kDim == 256 ? 2 : 3;
  static constexpr int kKeyRegisters = kDim == 64 ? 192 : 208;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kQueryRegisters = 512 - 2 * kKeyRegisters - kProducerRegisters;

  using Rows = Panel[kAcross];
  struct Stage {
    Rows q, d_out;
    Panel d_scores[kHalves];
  };

  struct Shared {
    Rows k[kHalves], v[kHalves];
    Stage stages[kStages];
    BlockStats stats[kStages][kBlocks];
    // What the producer loaded. dQ may still need it when the stage's next queries come, so there are two of each.
    QueryRange tiles[kStages][2];
    int heads[kStages][2];
    int behind[kHalves * kPanelCols];  // See `Segments`.
    Mbarrier has_keys;
    Mbarrier has_queries[kStages], queries_are_free[kStages];
    Mbarrier has_probabilities[kStages], has_scores[kStages], scores_are_free[kStages];

    __device__ void init(int stage) {
      if (stage == 0) has_keys.init(1);
      has_queries[stage].init(1), queries_are_free[stage].init(8);
      has_probabilities[stage].init(4), has_scores[stage].init(4 * kHalves), scores_are_free[stage].init(4);
    }
  };

  __device__ __forceinline__ Block(const Backward& op, const BlockWork& work) : op_(op), work_(work) {}

  /// By one thread.
  __device__ __forceinline__ void produce(const Inputs& inputs) const {
    shared_.has_keys.arrive_expect_tx(sizeof(shared_.k) + sizeof(shared_.v));
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      load(shared_.k[half], inputs.k, work_.key_row + half * kPanelCols, work_.kv_head, shared_.has_keys);
      load(shared_.v[half], inputs.v, work_.key_row + half * kPanelCols, work_.kv_head, shared_.has_keys);
    }
    Ring ring;
    for (QueryCursor<kQueries> at(op_, work_); at; ++at, ++ring) {
      Mbarrier& barrier = shared_.has_queries[ring.stage];
      shared_.queries_are_free[ring.stage].wait(ring.phase - 1);
      const QueryRange tile = tile_at(ring) = at.tile();
      shared_.heads[ring.stage][ring.phase % 2] = at.head();
      barrier.arrive_expect_tx(2 * sizeof(Rows) + sizeof(shared_.stats[0]));
      load(shared_.stages[ring.stage].q, inputs.q, tile.row, at.head(), barrier);
      load(shared_.stages[ring.stage].d_out, inputs.d_out, tile.row, at.head(), barrier);
      bulk_copy(shared_.stats[ring.stage], op_.stats_of(tile.block, at.head()), sizeof(shared_.stats[0]), barrier);
    }
  }

  /// With heads of 64, P is computed during the GEMM for dP. With 128 there are no registers for that: P is rounded
  /// first, and dS takes its place.
  __device__ __forceinline__ void compute_dk_dv(int half) const {
    const int key = half * kPanelCols + first_warp_row();
    if constexpr (kDim == kPaddedDim) {
      if (const int own = key + threadIdx.x % kWarp; own < min(key + 16, work_.keys))
        shared_.behind[own] = op_.division.segments.behind(work_.key_row + own, work_.segment);
      __syncwarp();
    }
    shared_.has_keys.wait(0);
    const Operand k(shared_.k[half]), v(shared_.v[half]);
    KeyGradient<kDim> d_k, d_v;
    Ring ring;
    for (int left = steps(); left > 0; --left, ++ring) {
      Stage& stage = await_queries(ring);
      Scores p, d;
      k.multiply(p, stage.q);
      wgmma_wait<1>();  // for the last tile's, whose operands hold the registers of `d`
      if (ring.has_moved()) shared_.queries_are_free[ring.stage_before()].warp_arrives();
      if constexpr (kDim == 64) v.multiply(d, stage.d_out);

      // Shared memory is busy, so it is read well ahead.
      const ColumnStats lse(shared_.stats[ring.stage], &BlockStats::lse);
      const QueryRange tile = tile_at(ring);
      wgmma_wait<kDim == 64 ? 1 : 0>(p);
      to_probabilities(p, lse, tile, key);
      if constexpr (kDim == 64) {
        const ColumnStats deltas(shared_.stats[ring.stage], &BlockStats::deltas);
        shared_.scores_are_free[ring.stage].wait(ring.phase - 1);
        wgmma_wait(d);
        for_elements(d, [&](float& value, int i) { value = p[i] * (value - deltas[i]); });
        const Fragments of_p(p), of_d(d);
        of_d.store(stage.d_scores[half]);
        wgmma_fence();
        d_v.add(of_p, stage.d_out);
        d_k.add(of_d, stage.q);
      } else {
        const Fragments of_p(p);
        v.multiply(d, stage.d_out);
        d_v.add(of_p, stage.d_out);
        wgmma_commit();
        shared_.scores_are_free[ring.stage].wait(ring.phase - 1);
        wgmma_wait(d);
        const ColumnStats deltas(shared_.stats[ring.stage], &BlockStats::deltas);
        const Fragments of_d = d_scores_from(d, deltas, [&](int step) { return of_p.steps[step]; });
        of_d.store(stage.d_scores[half]);
        wgmma_fence();
        d_k.add(of_d, stage.q);
      }
      wgmma_commit();
      fence_proxy_async();
      shared_.has_scores[ring.stage].warp_arrives();
    }
    wgmma_wait(d_k, d_v);
    d_k.write(op_, work_, true, key);
    d_v.write(op_, work_, false, key);
  }

  /// Leaves P, times the slope of the score cap, in the place of dS.
  __device__ __forceinline__ void compute_dv() const {
    shared_.has_keys.wait(0);
    const Operand k(shared_.k[0]);
    KeyGradient<kDim> d_v;
    Ring ring;
    for (int left = steps(); left > 0; --left, ++ring) {
      Stage& stage = await_queries(ring);
      Scores p;
      k.multiply(p, stage.q);
      shared_.scores_are_free[ring.stage].wait(ring.phase - 1);
      wgmma_wait(p);
      op_.scale.cap(p);
      const Fragments slopes = slopes_of_cap(p);
      to_probabilities(p, {shared_.stats[ring.stage], &BlockStats::lse}, tile_at(ring), first_warp_row());
      const Fragments of_p(p);
#pragma unroll
      for (int step = 0; step < 4; ++step) stage.d_scores[0].store(step, product(of_p.steps[step], slopes.steps[step]));
      shared_.has_probabilities[ring.stage].warp_arrives();
      accumulate(d_v, of_p, stage.d_out, ring);
    }
    d_v.write(op_, work_, false, first_warp_row());
  }

  __device__ __forceinline__ void compute_dk() const {
    shared_.has_keys.wait(0);
    const Operand v(shared_.v[0]);
    KeyGradient<kDim> d_k;
    Ring ring;
    for (int left = steps(); left > 0; --left, ++ring) {
      Stage& stage = await_queries(ring);
      Scores d;
      v.multiply(d, stage.d_out);
      const ColumnStats deltas(shared_.stats[ring.stage], &BlockStats::deltas);
      shared_.has_probabilities[ring.stage].wait(ring.phase);
      wgmma_wait(d);
      const Fragments of_d = d_scores_from(d, deltas, [&](int step) { return stage.d_scores[0].load(step); });
      of_d.store(stage.d_scores[0]);
      fence_proxy_async();
      shared_.has_scores[ring.stage].warp_arrives();
      accumulate(d_k, of_d, stage.q, ring);
    }
    d_k.write(op_, work_, true, first_warp_row());
  }

  /// Transposed, as K' · dS, a panel of the head at a time.
  __device__ __forceinline__ void compute_dq() const {
    shared_.has_keys.wait(0);
    Pairs k[8];
    if constexpr (kDim == 64) {
#pragma unroll
      for (int step = 0; step < 8; ++step) k[step] = shared_.k[step / 4][0].template load<true>(step % 4);
    }
    Ring ring;
    for (int left = steps(); left > 0; --left, ++ring) {
      shared_.has_scores[ring.stage].wait(ring.phase);
      const QueryRange tile = tile_at(ring);
      float* first = op_.d_q_of(tile.block, shared_.heads[ring.stage][ring.phase % 2], first_warp_row() / 16);
#pragma unroll 1
      for (int across = 0; across < kAcross; ++across) {
        Scores part;
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4 * kHalves; ++step) {
          const Descriptor d_scores = shared_.stages[ring.stage].d_scores[0].mn_major(step);
          if constexpr (kDim == 64) {
            wgmma<true>(part, k[step], d_scores, step > 0);
          } else {
            wgmma<true, true>(part, shared_.k[step / 4][across].mn_major(step % 4), d_scores, step > 0);
          }
        }
        wgmma_commit();
        wgmma_wait(part);
        if (across == kAcross - 1) shared_.scores_are_free[ring.stage].warp_arrives();
        const int cols = kDim == kPaddedDim ? 16 * op_.slices : kDim;
        if (kDim == kPaddedDim && across * kPanelCols + first_warp_row() >= cols) continue;
        float* to = first + across * kPanelCols * kQueryBlock;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block, to += op_.heads.query * cols * kQueryBlock) {
          if (block * kQueryBlock < tile.count) Backward::add_to_slice(to, load_raw<4>(&part[4 * block]));
        }
      }
    }
  }

 private:
  using Ring = RingPosition<kStages>;

  /// Keys or values as the A operand of the scores: in registers, if there are some to spare.
  struct Operand {
    Rows& rows;
    Pairs held[4];

    __device__ __forceinline__ explicit Operand(Rows& rows) : rows(rows) {
#pragma unroll
      for (int step = 0; step < 4 && kDim == 64; ++step) held[step] = rows[0].load(step);
    }

    /// Starts scores = this · `b`', as a group of its own.
    __device__ __forceinline__ void multiply(Scores& scores, const Rows& b) const {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        if constexpr (kDim == 64) {
          wgmma<false>(scores, held[step], b[0].k_major(step), step > 0);
        } else {
          wgmma<false>(scores, rows[step / 4].k_major(step % 4), b[step / 4].k_major(step % 4), step > 0);
        }
      }
      wgmma_commit();
    }
  };

  __device__ __forceinline__ static void load(Rows& to, const CUtensorMap& matrix, int row, int head,
                                              Mbarrier& barrier) {
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      if constexpr (kDim == kPaddedDim) {
        to[across].tma_load_rows(0, matrix, head, row, across * kPanelCols, barrier);
      } else {
        to[across].tma_load(matrix, row, head * kDim + across * kPanelCols, barrier);
      }
    }
  }

  __device__ int steps() const { return uniform(work_.query_tiles * (work_.end_head - work_.first_head)); }
  __device__ QueryRange& tile_at(const Ring& ring) const { return shared_.tiles[ring.stage][ring.phase % 2]; }

  __device__ __forceinline__ Stage& await_queries(const Ring& ring) const {
    shared_.has_queries[ring.stage].wait(ring.phase);
    return shared_.stages[ring.stage];
  }

  __device__ __forceinline__ void to_probabilities(Scores& scores, const ColumnStats& lse, const QueryRange& tile,
                                                   int key) const {
    for_elements(scores, [&](float& score, int i) { score = fast_exp2(score * op_.scale.exponent - lse[i]); });
    work_.hide(op_, scores, key, tile, 0, [this](int own) { return kDim == kPaddedDim ? shared_.behind[own] : 0; });
  }

  /// dS from dP, and from P as `rounded_p(step)` gives it.
  template <class RoundedP>
  __device__ __forceinline__ static Fragments d_scores_from(Scores& d, const ColumnStats& deltas,
                                                            const RoundedP& rounded_p) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const Floats<8> p = unpair(rounded_p(step));
#pragma unroll
      for (int i = 8 * step; i < 8 * step + 8; ++i) d[i] = p[i % 8] * (d[i] - deltas[i]);
    }
    return Fragments(d);
  }

  __device__ __forceinline__ Fragments slopes_of_cap(const Scores& capped) const {
    const float curve = op_.scale.has_cap() ? 1 : 0;
    Scores slopes;
    for_elements(slopes, [&](float& slope, int i) { slope = 1 - curve * capped[i] * capped[i]; });
    return Fragments(slopes);
  }

  __device__ __forceinline__ static Pairs product(Pairs a, const Pairs& b) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = same_bits<uint32_t>(__hmul2(same_bits<__nv_bfloat162>(a[i]), same_bits<__nv_bfloat162>(b[i])));
    return a;
  }

  /// It waits at once: with two stages, the next load cannot start later.
  __device__ __forceinline__ void accumulate(KeyGradient<kDim>& sums, const Fragments& a, const Rows& b,
                                             const Ring& ring) const {
    wgmma_fence();
    sums.add(a, b);
    wgmma_commit();
    wgmma_wait(sums);
    shared_.queries_are_free[ring.stage].warp_arrives();
  }

  const Backward& op_;
  const BlockWork& work_;
  Shared& shared_ = shared_as<Shared>();
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ Inputs inputs, const __grid_constant__ Backward op) {
  using Own = Block<kDim>;
  auto& shared = shared_as<typename Own::Shared>();
  if (threadIdx.x < Own::kStages) shared.init(threadIdx.x);
  pdl_wait();
  // In shared memory it takes no registers from the main loops.
  auto& work = *reinterpret_cast<BlockWork*>(&shared + 1);
  if (threadIdx.x == 0) work = BlockWork(op);
  __syncthreads();
  if (work.keys == 0) return;
  const Own block(op, work);
  if (const int role = warpgroup(); role == 3) {
    setmaxnreg_dec<Own::kProducerRegisters>();
    if (threadIdx.x % kWarpgroupThreads == 0) block.produce(inputs);
  } else if (role == 2) {
    setmaxnreg_dec<Own::kQueryRegisters>();
    block.compute_dq();
  } else {
    setmaxnreg_inc<Own::kKeyRegisters>();
    if constexpr (Own::kHalves == 2) {
      block.compute_dk_dv(role);
    } else {
      role == 0 ? block.compute_dv() : block.compute_dk();
    }
  }
}

template <int kDim>
void launch_backward(const Context& context, const AttentionBackward& op) {
  const Attention& forward = op.forward;
  const Backward backward(context, op, Block<kDim>::kHalves * kPanelCols, kQueries);
  const auto map = [dim = int64_t{forward.heads.dim}](const Tensor& t) {
    if (kDim != kPaddedDim) return tensor_map(t);
    return encode_tensor_map<3>(t.data, {dim, t.rows, t.cols / dim},
                                {t.stride * size_of(t.dtype), dim * size_of(t.dtype)}, kPanelCols);
  };
  launch(context, attention_backward<kDim>,
         {backward.blocks(), kThreads, sizeof(typename Block<kDim>::Shared) + sizeof(BlockWork)},
         Inputs{map(forward.q), map(forward.k), map(forward.v), map(op.d_out)}, backward);
  backward.finish(context, op);
}

}  // namespace

void run_sm90a(const Context& context, const AttentionBackward& op) {
  const int dim = op.forward.heads.dim;
  const auto launcher = dim == 64           ? launch_backward<64>
                        : dim <= kPaddedDim ? launch_backward<kPaddedDim>
                        : dim == 128        ? launch_backward<128>
                                            : launch_backward<256>;
  launcher(context, op);
}

}  // namespace onefit::cuda
