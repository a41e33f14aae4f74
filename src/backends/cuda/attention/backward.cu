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

/// The RMSNorm of each head of the queries, before RoPE.
template <class T>
struct QueryNorm {
  const T* weight;
  float epsilon, gain_offset;

  /// From the gradient of a pair of packs after the norm to that before it. Every fourth lane has the head's next pair.
  __device__ __forceinline__ void backward(Floats<8>& d_x, Floats<8>& d_y, const Pairs (&in)[2],
                                           const Pairs (&gains)[2], int dim) const {
    const Floats<8> x = unpair<T>(in[0]), y = unpair<T>(in[1]), x_gain = unpair<T>(gains[0]),
                    y_gain = unpair<T>(gains[1]);
    float squares = 0, dot = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      d_x[i] *= x_gain[i] + gain_offset, d_y[i] *= y_gain[i] + gain_offset;
      squares += x[i] * x[i] + y[i] * y[i], dot += d_x[i] * x[i] + d_y[i] * y[i];
    }
    for (int distance = 4; distance < dim / 4; distance *= 2)
      squares += __shfl_xor_sync(kFullMask, squares, distance), dot += __shfl_xor_sync(kFullMask, dot, distance);
    const float factor = rsqrtf(__fdividef(squares, dim) + epsilon), slope = __fdividef(dot, dim) * factor * factor;
#pragma unroll
    for (int i = 0; i < 8; ++i) d_x[i] = factor * (d_x[i] - x[i] * slope), d_y[i] = factor * (d_y[i] - y[i] * slope);
  }
};

/// A thread block for each block of queries. A thread takes two of them, in a pair of packs. With `kNorms`, `d_q` holds
/// the queries before their norm until it is written. Its heads lie `pitch` apart.
template <class T, bool kNorms>
__global__ void __launch_bounds__(256, kNorms ? 2 : 3)
    convert_dq(const __grid_constant__ Backward op, Matrix<T> d_q, int pitch, Rotation rotation, QueryNorm<T> norm) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const Heads& heads = op.heads;
  const int block = op.query_blocks - 1 - blockIdx.x;
  const auto [segment, first] = op.division.find(block, kQueryBlock);
  const int left = op.division.segments.length(segment) - first - lane_col();
  const int64_t row = op.division.segments.starts[segment] + first + lane_col();
  const int per_head = Rotation::pack_pairs<8>(heads.dim);
  const float scale = heads.scale();
  if (left + lane_col() <= 0) return;
  for (int item = threadIdx.x / 4; item - lane_row() < heads.query * per_head; item += blockDim.x / 4) {
    const int head = min(item / per_head, heads.query - 1), rows = item / per_head == head ? left : 0;
    const PackPair at = rotation.pack_pair<8>(item % per_head, heads.dim);
    Pairs in[2][2], gains[2];
#pragma unroll
    for (int i = 0; i < 4 && kNorms; ++i) {
      const int col = i % 2 == 0 ? at.first : at.second;
      in[i / 2][i % 2] = load_pairs_if(i / 2 < rows, d_q[row + i / 2] + head * pitch + col);
      if (i < 2) gains[i] = load_pairs(norm.weight + col);
    }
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
      if (i < rows) rotation.apply(x[i], y[i], row + i, at);
      if (kNorms) norm.backward(x[i], y[i], in[i], gains, heads.dim);
      if (i >= rows) continue;
      T* to = d_q[row + i] + head * pitch;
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
    const Grid grid{blocks_for(query_blocks, 1), 256};
    if (!fuses_query_norm(op))
      return launch(context, convert_dq<T, false>, grid, *this, op.d_q, heads.dim,
                    fuses ? Rotation(*inverse) : Rotation(), QueryNorm<T>{});
    const NormRope& norm = op.norm_rope->forward;
    Rotation rotation(norm.rope);
    rotation.direction = -1;
    launch(context, convert_dq<T, true>, grid, *this, norm.rope.q, norm.query_pitch(), rotation,
           QueryNorm<T>{norm.query_weight.row<T>(), norm.epsilon, norm.gain_offset});
  });
  if (inverse && !fuses) run(context, *inverse);
  if (head_splits == 1) return;
  run(context, Copy{op.d_k, d_k});
  run(context, Copy{op.d_v, d_v});
}

}  // namespace onefit::cuda
