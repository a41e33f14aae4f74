// Between tokens and rows: the sort by expert, and sums over a token's rows or an expert's.
#include "backends/cuda/moe/grouped.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kCombineThreads = 128;

/// A block for each expert, and a run of the choices for each warp. The sort is stable, so it repeats.
__global__ void __launch_bounds__(kWarp* kWarp) sort_by_expert(Permutation order) {
  constexpr int kAtOnce = 8;
  __shared__ int lower[kWarp], own[kWarp];
  const int expert = blockIdx.x, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int run = (order.count + blockDim.x - 1) / blockDim.x * kWarp, end = min((warp + 1) * run, order.count);
  const auto for_pairs = [&](const auto& body) {
    for (int first = warp * run; first < end; first += kAtOnce * kWarp) {
      int found[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) found[i] = order.expert_of(min(first + i * kWarp + lane, end - 1));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) body(first + i * kWarp + lane, first + i * kWarp + lane < end ? found[i] : -1);
    }
  };
  pdl_wait();
  int before = 0, same = 0;
  for_pairs([&](int /*pair*/, int other) { before += other >= 0 && other < expert, same += other == expert; });
  before = warp_reduce(before), same = warp_reduce(same);
  if (lane == 0) lower[warp] = before, own[warp] = same;
  __syncthreads();
  int next = warp_reduce(lane < warps ? lower[lane] + (lane < warp ? own[lane] : 0) : 0);
  if (threadIdx.x == 0) order.offsets[expert] = next;
  if (threadIdx.x == blockDim.x - 1 && expert == order.experts - 1) order.offsets[order.experts] = next + same;
  for_pairs([&](int pair, int other) {
    const unsigned lanes = __ballot_sync(kFullMask, other == expert);
    if (other == expert) {
      const int row = next + __popc(lanes & ((1U << lane) - 1));
      order.pairs[row] = pair;
      order.places[pair] = row;
    }
    next += __popc(lanes);
  });
  __syncthreads();
  const int begin = warp_reduce(lane < warps ? lower[lane] : 0), count = warp_reduce(lane < warps ? own[lane] : 0);
  for (int row = begin + threadIdx.x; row < begin + count; row += blockDim.x)
    order.row_weights[row] = order.weights[order.pairs[row]];
}

/// The kernel before it writes only `rows`.
template <class T, class Out, int N>
__global__ void __launch_bounds__(kCombineThreads, 6)
    combine(Permutation order, Matrix<Out> out, Matrix<T> rows, Matrix<Out> addend, Matrix<T> bias, int cols) {
  constexpr int kAtOnce = 8;
  const int token = blockIdx.x, col = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  if (gridDim.x <= kFusedRows) pdl_launch_dependents();
  if (col >= cols) return;
  Floats<N> sum = addend ? load<N>(addend[token] + col) : Floats<N>{};
  const auto add = [&sum](const Floats<N>& values, float weight) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += weight * values[i];
  };
  const int begin = token * order.top_k, end = begin + order.top_k;
  for (int pair = begin; bias && pair < end; ++pair) {
    if (const int expert = order.expert_of(pair); expert >= 0) add(load<N>(bias[expert] + col), order.weights[pair]);
  }
  for (int first = begin; first < end; first += kAtOnce) {
    int places[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int pair = min(first + j, end - 1), expert = order.expert_of(pair), place = order.place(pair);
      places[j] = first + j < end && expert >= 0 ? place : -1;
    }
    pdl_wait();
    Pack<T, N> values[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) values[j] = places[j] >= 0 ? load_raw<N>(rows[places[j]] + col) : Pack<T, N>{};
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) add(widen(values[j]), 1);
  }
  store<N>(out[token] + col, sum);
}

/// A warp for each pair.
template <class T, int N>
__global__ void dot_biases(Permutation order, float* d_weights, Matrix<T> d_out, Matrix<T> bias, int cols) {
  const int pair = blockIdx.x * kWarps + threadIdx.x / kWarp;
  pdl_wait();
  if (pair >= order.count) return;
  const int expert = order.expert_of(pair);
  float sum = 0;
  for (int col = threadIdx.x % kWarp * N; expert >= 0 && col < cols; col += kWarp * N) {
    const Floats<N> left = load<N>(d_out[pair / order.top_k] + col), right = load<N>(bias[expert] + col);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += left[i] * right[i];
  }
  sum = warp_reduce(sum);
  if (threadIdx.x % kWarp == 0) d_weights[pair] = sum;
}

template <class T>
__global__ void sum_rows_by_expert(Permutation order, Matrix<float> out, RowSource<T> rows) {
  const int expert = blockIdx.y, col = blockIdx.x * kWarp + threadIdx.x % kWarp;
  pdl_wait();
  if (col >= rows.cols) return;
  const int end = order.offsets[expert + 1];
  float sum = 0;
#pragma unroll 4
  for (int row = order.offsets[expert] + threadIdx.x / kWarp; row < end; row += kWarps)
    sum += (rows.by_token ? order.weight(row) : 1) * static_cast<float>(rows.find(order, row)[col]);
  atomicAdd(out[expert] + col, sum);
}

template <class T>
void zero_other_ranks(const Context& context, const Permutation& order, const Tensor& ranks,
                      const RowAdapters& adapters) {
  const Matrix<T> values = ranks;
  const int32_t* slots = adapters.slots.row<int32_t>();
  const int width = narrow(adapters.width);
  for_packs<1>(context, ranks, [=] __device__(int64_t row, int col) {
    if (order.is_used(row) && col / width != slots[order.token(row)]) values[row][col] = 0.F;
  });
}

}  // namespace

void sort_rows(const Context& context, const Permutation& order) {
  const unsigned warps = std::min(blocks_for(order.count, 8 * kWarp), unsigned{kWarp});
  launch(context, sort_by_expert, {static_cast<unsigned>(order.experts), warps * kWarp}, order);
}

void combine_rows(const Context& context, const Permutation& order, const Tensor& out, const Tensor& rows,
                  const Tensor& addend, const Tensor& bias) {
  with_packs(rows.dtype, in_packs(out.cols, out, addend, bias), [&]<class T, int N>() {
    const Grid grid{{static_cast<unsigned>(out.rows), blocks_for(out.cols, kCombineThreads * N)}, kCombineThreads};
    if (out.dtype == DType::f32)
      return launch(context, combine<T, float, N>, grid, order, out, rows, addend, bias, narrow(out.cols));
    launch(context, combine<T, T, N>, grid, order, out, rows, addend, bias, narrow(out.cols));
  });
}

void start_weight_gradients(const Context& context, const Permutation& order, float* d_weights, const Tensor& d_out,
                            const Tensor& bias) {
  with_packs(d_out.dtype, in_packs(d_out.cols, d_out, bias), [&]<class T, int N>() {
    if (!bias) return check(cudaMemsetAsync(d_weights, 0, order.count * sizeof(float), context.stream));
    launch(context, dot_biases<T, N>, {blocks_for(order.count, kWarps), kWarps * kWarp}, order, d_weights, d_out, bias,
           narrow(d_out.cols));
  });
}

void sum_by_expert(const Context& context, const Permutation& order, const Tensor& out, const Rows& rows) {
  with_compute_dtype(rows.tensor.dtype, [&]<class T>() {
    launch(context, sum_rows_by_expert<T>,
           {{blocks_for(out.cols, kWarp), static_cast<unsigned>(order.experts)}, kWarps * kWarp}, order, out, rows);
  });
}

void keep_own_ranks(const Context& context, const Permutation& order, const Tensor& ranks,
                    const RowAdapters& adapters) {
  with_compute_dtype(ranks.dtype, [&]<class T>() { zero_other_ranks<T>(context, order, ranks, adapters); });
}

}  // namespace onefit::cuda
