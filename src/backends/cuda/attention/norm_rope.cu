// QK-norm with RoPE and the write to the KV cache, and its backward pass.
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

}  // namespace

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
