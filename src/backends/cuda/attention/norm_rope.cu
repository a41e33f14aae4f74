// QK-norm with RoPE and the write to the KV cache, and its backward pass.
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/kv_cache.cuh"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadsInTurn = 4;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) norm_rope(const __grid_constant__ HeadOp<T, N> op, Matrix<T> out,
                                                      KvCache<T> cache, const int32_t* slots, int rows) {
  if (!kIsCompiled<T>) return;
  const Heads& heads = op.heads;
  const unsigned count = heads.query + 2 * heads.kv;
  const unsigned item = blockIdx.x * (kThreads / op.lanes) + threadIdx.x / op.lanes;
  // From the last row, which the GEMM left in the L2 cache.
  const int row = rows - 1 - static_cast<int>(item / count), head = item % count;
  pdl_wait();
  const int slot = row >= 0 && cache && head >= heads.query ? slots[row] : -1;
  const LanePairs in = op.read(op.input(max(row, 0), head));
  const LanePairs result = op.forward(head, in, op.gains(head), op.angles(max(row, 0)));
  if (row >= 0) op.write(out[row] + head * heads.dim, result);
  cache.append(op, slot, head - heads.query, result);
}

/// A group of lanes takes `kHeadsInTurn` heads of a row, which have the same angles. With `kSums`, a block takes many
/// such runs, and each group keeps its sums for the two weights in shared memory.
template <class T, int N, bool kSums>
__global__ void __launch_bounds__(kThreads, 2)
    norm_rope_backward(const __grid_constant__ HeadOp<T, N> op, Matrix<T> d_out, float* d_query_weight,
                       float* d_key_weight, int rows) {
  extern __shared__ __align__(16) float all_sums[];  // [groups, 2, head size]
  if (!kIsCompiled<T>) return;
  const Heads& heads = op.heads;
  const bool has_one_source = heads.kv > 0 && op.v.data == op.k.data;
  const unsigned count = heads.query + (has_one_source ? 1 : 2) * heads.kv;
  const int groups = kThreads / op.lanes, group = threadIdx.x / op.lanes;
  float* sums = all_sums + 2 * group * heads.dim;
  if (kSums) op.write(sums, LanePairs{}), op.write(sums + heads.dim, LanePairs{});
  pdl_wait();
  const unsigned runs = (count + kHeadsInTurn - 1) / kHeadsInTurn;
  for (unsigned first = blockIdx.x * groups; first < rows * runs; first += gridDim.x * groups) {
    const int row = min((first + group) / runs, rows - 1), first_head = (first + group) % runs * kHeadsInTurn;
    const int own_heads = first + group < rows * runs ? min(kHeadsInTurn, count - first_head) : 0;
    for (int i = threadIdx.x % op.lanes; N == 8 && i < own_heads; i += op.lanes) {
      prefetch_l2(d_out[row] + (first_head + i) * heads.dim, heads.dim * sizeof(T));
      if (op.is_normed(first_head + i)) prefetch_l2(op.input(row, first_head + i), heads.dim * sizeof(T));
    }
    const LaneAngles angles = op.angles(row, -1);
#pragma unroll 1
    for (int i = 0; i < kHeadsInTurn; ++i) {
      const bool is_real = i < own_heads;
      const int head = is_real ? first_head + i : 0;
      const auto read_if = [&op](bool wanted, const T* from) { return wanted ? op.read(from) : LanePairs{}; };
      const auto add = [](float a, float b) { return a + b; };
      const LanePairs in = read_if(is_real && (op.is_normed(head) || has_one_source), op.input(row, head));
      LanePairs d_weight;
      LanePairs d_in =
          op.gradient(head, in, read_if(is_real, d_out[row] + head * heads.dim), op.gains(head), angles, d_weight);
      if (kSums && is_real && !op.is_value(head)) {
        float* own = head < heads.query ? sums : sums + heads.dim;
        op.write(own, op.read(own).with(d_weight, add));
      }
      if (has_one_source) {
        const int value = heads.query + heads.kv;
        const LanePairs d_value = read_if(is_real && head >= heads.query, d_out[row] + (head + heads.kv) * heads.dim);
        d_in = d_in.with(op.gradient(value, in, d_value, op.gains(value), angles, d_weight), add);
      }
      if (is_real) op.write(op.input(row, head), d_in);
    }
  }
  if (!kSums) return;
  __syncthreads();
  for (int col = threadIdx.x; col < 2 * heads.dim; col += kThreads) {
    float sum = 0;
    for (int each = 0; each < groups; ++each) sum += all_sums[2 * each * heads.dim + col];
    float* d_weight = col < heads.dim ? d_query_weight : d_key_weight;
    if (d_weight != nullptr) atomicAdd(d_weight + col % heads.dim, sum);
  }
}

/// The same in a third of the instructions, where the norms are frozen and a warp holds a head. A block takes part of a
/// row, whose angles it computes once, and a thread one pack.
template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    frozen_norm_rope_backward(const __grid_constant__ HeadOp<T, 8> op, Matrix<T> d_out, int first_head, int lane_bits) {
  if (!kIsCompiled<T>) return;
  __shared__ alignas(16) float cosines[kThreads], sines[kThreads];  // by column
  const Heads& heads = op.heads;
  const int row = gridDim.x - 1 - blockIdx.x, pairs = op.rotation.pairs;
  const int head = first_head + ((blockIdx.y * kThreads + threadIdx.x) >> lane_bits),
            col = (threadIdx.x & ((1 << lane_bits) - 1)) * 8;
  const bool is_real = head < heads.query + 2 * heads.kv && col < heads.dim, is_normed = is_real && op.is_normed(head);
  const bool has_gain = is_real && op.weight(head) != nullptr;
  pdl_wait();
  T* own = op.input(row, head) + col;
  const Pairs d_pairs = load_pairs_if(is_real, d_out[row] + head * heads.dim + col);
  const Pairs in_pairs = load_pairs_if(is_normed, own), gain_pairs = load_pairs_if(has_gain, op.weight(head) + col);
  if (threadIdx.x < pairs) {
    const Angle angle = op.rotation.angle(op.rotation.template radians<1>(row, threadIdx.x)[0]);
    cosines[threadIdx.x] = cosines[pairs + threadIdx.x] = angle.cosine;
    sines[threadIdx.x] = angle.sine, sines[pairs + threadIdx.x] = -angle.sine;
  }
  __syncthreads();
  Pairs partner;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    partner[i] = __shfl_sync(kFullMask, d_pairs[i], threadIdx.x + (col < pairs ? pairs : -pairs) / 8);
  Floats<8> d = unpair<T>(d_pairs);
  if (col < 2 * pairs && !op.is_value(head)) {
    const Floats<8> other = unpair<T>(partner), cosine = load_raw<8>(cosines + col), sine = load_raw<8>(sines + col);
#pragma unroll
    for (int i = 0; i < 8; ++i) d[i] = d[i] * cosine[i] + other[i] * sine[i];
  }
  const Floats<8> x = unpair<T>(in_pairs), gain = unpair<T>(gain_pairs);
  float squares = 0, dot = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    d[i] *= gain[i] + (has_gain ? op.gain_offset : 1);
    squares += x[i] * x[i], dot += d[i] * x[i];
  }
  for (int distance = 1 << lane_bits >> 1; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(kFullMask, squares, distance), dot += __shfl_xor_sync(kFullMask, dot, distance);
  const float share = __fdividef(1, heads.dim), factor = is_normed ? rsqrtf(squares * share + op.epsilon) : 1;
  const float slope = dot * share * factor * factor;
#pragma unroll
  for (int i = 0; i < 8; ++i) d[i] = factor * (d[i] - x[i] * slope);
  if (is_real) store_pairs(own, paired<T>(d));
}

bool suits_frozen_kernel(const NormRopeBackward& op) {
  const Rope& rope = op.forward.rope;
  const bool has_one_source = rope.heads.kv > 0 && rope.v.data == rope.k.data;
  return is_half_precision(op.d_out.dtype) && is_in_packs(op.forward, op.d_out) && !op.d_query_weight &&
         !op.d_key_weight && !has_one_source && rope.heads.dim <= 8 * kWarp && op.forward.temperature.beta == 0;
}

void run_frozen(const Context& context, const NormRopeBackward& op, int first_head) {
  const int dim = op.forward.rope.heads.dim, lane_bits = std::bit_width(dim / 8U - 1);
  const dim3 blocks(blocks_for(op.d_out.rows, 1),
                    blocks_for((op.d_out.cols / dim - first_head) << lane_bits, kThreads));
  with_16_bits(op.d_out.dtype, [&]<class T>() {
    launch(context, frozen_norm_rope_backward<T>, {blocks, kThreads}, HeadOp<T, 8>(op.forward), op.d_out, first_head,
           lane_bits);
  });
}

}  // namespace

bool fuses_query_norm(const AttentionBackward& op) {
  if (!op.norm_rope || !suits_frozen_kernel(*op.norm_rope)) return false;
  const NormRope& norm = op.norm_rope->forward;
  const Heads& heads = norm.rope.heads;
  return norm.query_weight && heads.kv > 0 && (heads.dim == 64 || heads.dim == 128) && norm.rope.positions.cols == 1;
}

void run_after_queries(const Context& context, const NormRopeBackward& op) {
  run_frozen(context, op, op.forward.rope.heads.query);
}

void run(const Context& context, const NormRope& op) {
  const Rope& rope = op.rope;
  with_packs(rope.q.dtype, is_in_packs(op, rope.out), [&]<class T, int N>() {
    const HeadOp<T, N> heads(op);
    const unsigned blocks = blocks_for(rope.out.count() / rope.heads.dim, kThreads / heads.lanes);
    launch(context, norm_rope<T, N>, {blocks, kThreads}, heads, rope.out, KvCache<T>(rope.cache, rope.heads),
           rope.slots.row<int32_t>(), rope.out.rows);
  });
}

void run(const Context& context, const NormRopeBackward& op) {
  if (suits_frozen_kernel(op)) return run_frozen(context, op, 0);
  with_packs(op.d_out.dtype, is_in_packs(op.forward, op.d_out), [&]<class T, int N>() {
    const HeadOp<T, N> heads(op.forward);
    const int dim = op.forward.rope.heads.dim, groups = kThreads / heads.lanes;
    const bool sums = op.d_query_weight || op.d_key_weight;
    Grid grid{blocks_for(op.d_out.rows * ceil_div(op.d_out.cols / dim, kHeadsInTurn), groups), kThreads,
              sums ? 2 * groups * dim * sizeof(float) : 0};
    if (sums) grid.blocks.x = std::min<unsigned>(grid.blocks.x, 2 * context.target.processors);
    launch(context, sums ? norm_rope_backward<T, N, true> : norm_rope_backward<T, N, false>, grid, heads, op.d_out,
           op.d_query_weight.row<float>(), op.d_key_weight.row<float>(), op.d_out.rows);
  });
}

}  // namespace onefit::cuda
