// Before and after the main kernel of attention's backward pass.
#include "backends/cuda/attention/backward.cuh"
#include "backends/cuda/attention/rope.cuh"

namespace onefit::cuda {
namespace {

/// A thread block for each block of queries, after one that schedules the work. A warp takes a head at a time, with
/// four lanes a query.
template <class T>
__global__ void preprocess(const __grid_constant__ Backward op, Matrix<T> out, Matrix<T> d_out, const float* lse,
                           const float* sinks, float* d_sinks) {
  pdl_wait();
  const Heads& heads = op.heads;
  if (blockIdx.x == 0) {
    if (threadIdx.x < kMaxTileBlocks) op.stats_of(0, heads.query)[threadIdx.x] = {};
    return op.scheduler.fill(op.division);
  }
  const int block = op.query_blocks - blockIdx.x;  // from the last, which is still in the L2 cache
  const auto [segment, first] = op.division.find(block, kQueryBlock);
  const int query = lane_row(), lane = threadIdx.x % kWarp;
  const bool real = first + query < op.division.segments.length(segment);
  const int64_t row = real ? op.division.segments.starts[segment] + first + query : 0;
  for (int head = threadIdx.x / kWarp; head < heads.query; head += blockDim.x / kWarp) {
    const float row_lse = lse[row * heads.query + head];
    float delta = 0;
#pragma unroll 4
    for (int col = head * heads.dim + 4 * lane_col(); col < (head + 1) * heads.dim; col += 32) {
      const Floats<8> x = load<8>(out[row] + col), d = load<8>(d_out[row] + col);
      for (int i = 0; i < 8; ++i) delta += x[i] * d[i];
    }
    if (d_sinks != nullptr) {
      const float sum = warp_reduce(real ? -expf(sinks[head] - row_lse) * delta : 0);
      if (lane == 0) atomicAdd(d_sinks + head, sum);
    }
    delta = warp_reduce<4>(delta);
    BlockStats& stats = *op.stats_of(block, head);
    if (lane_col() == 0) stats.lse[query] = row_lse * kLog2E, stats.deltas[query] = delta;
    for (int slice = 0; slice < op.slices; ++slice) store_raw(op.d_q_of(block, head, slice) + 4 * lane, Floats<4>{});
  }
}

/// A thread block for each block of queries. A thread takes two of them, in a pair of packs.
template <class T>
__global__ void convert_dq(const __grid_constant__ Backward op, Matrix<T> d_q, Rotation rotation) {
  pdl_wait();
  const Heads& heads = op.heads;
  const int block = op.query_blocks - 1 - blockIdx.x;
  const auto [segment, first] = op.division.find(block, kQueryBlock);
  const int left = op.division.segments.length(segment) - first - lane_col();
  const int64_t row = op.division.segments.starts[segment] + first + lane_col();
  const int per_head = Rotation::pack_pairs<8>(heads.dim);
  const float scale = heads.scale();
  for (int item = threadIdx.x / 4; item < heads.query * per_head && left > 0; item += blockDim.x / 4) {
    const int head = item / per_head;
    const PackPair at = rotation.pack_pair<8>(item % per_head, heads.dim);
    const auto read = [&](int col, Floats<8>(&to)[2]) {
      const auto* slice = static_cast<const float*>(__builtin_assume_aligned(op.d_q_of(block, head, col / 16), 16));
#pragma unroll
      for (int i = 0; i < 16; ++i)
        to[i % 2][i / 2] = scale * slice[Backward::place(i / 2 * 4 + threadIdx.x % 4, (col & 8) / 4 + i % 2)];
    };
    Floats<8> x[2], y[2];
    read(at.first, x);
    read(at.second, y);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= left) break;
      rotation.apply(x[i], y[i], row + i, at);
      T* to = d_q[row + i] + head * heads.dim;
      store(to + at.first, x[i]);
      if (at.second < heads.dim) store(to + at.second, y[i]);
    }
  }
}

}  // namespace

Backward::Backward(const Context& context, const AttentionBackward& op, int tile_keys, int tile_queries)
    : division{Segments(op.forward), tile_keys, tile_queries,
               op.forward.heads.window > 0 && op.forward.heads.window < op.forward.sequences.limits.length},
      scheduler(context, BackwardDivision::first_number(division.segments.count, narrow(op.d_k.rows), tile_keys),
                op.forward.heads.kv * backward_head_splits(context.target, op.forward)),
      heads(op.forward.heads),
      scale(heads),
      head_splits(backward_head_splits(context.target, op.forward)),
      query_blocks(BackwardDivision::first_number(division.segments.count, narrow(op.d_q.rows), kQueryBlock)),
      slices(narrow(ceil_div(heads.dim, 16))),
      d_q(reinterpret_cast<float*>(context.workspace.data() + scheduler.bytes())),
      stats(reinterpret_cast<BlockStats*>(d_q + int64_t{query_blocks} * heads.query * slices * kSliceFloats)),
      d_k(op.d_k),
      d_v(op.d_v) {
  if (head_splits > 1) {
    auto* after = reinterpret_cast<std::byte*>(stats + int64_t{heads.query} * query_blocks + kMaxTileBlocks);
    const Tensor sums{after, DType::f32, d_k.rows, 2 * d_k.cols, 2 * d_k.cols};
    run(context, Fill{sums});
    d_k = sums.col_range(0, d_k.cols), d_v = sums.col_range(d_v.cols, d_v.cols);
  }
  const Attention& forward = op.forward;
  with_16_bits(op.d_q.dtype, [&]<class T>() {
    launch(context, preprocess<T>, {blocks_for(query_blocks + 1, 1), 256}, *this, forward.out, op.d_out,
           forward.lse.row<float>(), forward.sinks.row<float>(), op.d_sinks.row<float>());
  });
}

void Backward::finish(const Context& context, const AttentionBackward& op) const {
  std::optional<Rope> inverse;
  if (op.rope) inverse = rope_alone(*op.rope, op.d_q, op.d_q, true);
  const bool fuses = inverse && rotates_packs(*inverse) && inverse->positions.cols == 1;
  with_16_bits(op.d_q.dtype, [&]<class T>() {
    launch(context, convert_dq<T>, {blocks_for(query_blocks, 1), 256}, *this, op.d_q,
           fuses ? Rotation(*inverse) : Rotation());
  });
  if (inverse && !fuses) run(context, *inverse);
  if (head_splits == 1) return;
  run(context, Copy{op.d_k, d_k});
  run(context, Copy{op.d_v, d_v});
}

}  // namespace onefit::cuda
