#include "backends/cuda/device.cuh"
#include "ops/workspace.h"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 256;

template <class... Tensors>
bool in_fours(const Tensors&... tensors) {
  return ((tensors.count() % 4 == 0 && reinterpret_cast<uintptr_t>(tensors.data) % 16 == 0) && ...);
}

/// The last block adds up the others' parts, so the order of the sum is fixed.
template <int N>
__global__ void sum_squares(float* total, const float* in, int64_t count, float* parts, unsigned* counter) {
  await_inputs();
  float sum = 0;
#pragma unroll 4
  for (int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N; at < count; at += gridDim.x * kThreads * N) {
    const Floats<N> values = load<N>(in + at);
    for (int i = 0; i < N; ++i) sum += values[i] * values[i];
  }
  parts[blockIdx.x] = across_block(sum);
  if (!arrives_last(counter, gridDim.x)) return;
  sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += kThreads) sum += __ldcg(parts + i);
  sum = across_block(sum);
  if (threadIdx.x == 0) *total += sum;
}

template <int N>
void adamw(const Context& context, const AdamW& op) {
  float *whole = op.value.row<float>(), *grad = op.grad.row<float>();
  float *mean = op.mean.row<float>(), *variance = op.variance.row<float>();
  auto* high = op.value.row<uint16_t>();
  auto* low = op.low.row<int16_t>();
  const float* squares = op.sum_squares.row<float>();
  const Tensor shape{.rows = op.value.count() / N, .cols = N};
  for_packs<N>(context, shape, [=, settings = op.settings] __device__(int64_t index, int64_t) {
    const int64_t at = index * N;
    const Floats<N> g = load<N>(grad + at);
    Floats<N> m = load<N>(mean + at), v = load<N>(variance + at), value;
    Pack<uint16_t, N> highs;
    Pack<int16_t, N> lows;
    if (low == nullptr) {
      value = load<N>(whole + at);
    } else {
      highs = load_raw<N>(high + at);
      lows = load_raw<N>(low + at);
      for (int i = 0; i < N; ++i) value[i] = join_float({highs[i], lows[i]});
    }
    store(grad + at, Floats<N>{});
    if (!isfinite(*squares)) return;

    const float clip = settings.clip_factor(*squares);
    for (int i = 0; i < N; ++i) value[i] = settings.update(value[i], clip * g[i], m[i], v[i]);
    store(mean + at, m);
    store(variance + at, v);
    if (low == nullptr) return store(whole + at, value);
    for (int i = 0; i < N; ++i) {
      const SplitFloat split = split_float(value[i]);
      highs[i] = split.high;
      lows[i] = split.low;
    }
    store_raw(high + at, highs);
    store_raw(low + at, lows);
  });
}

}  // namespace

void run(const Context& context, const SumSquares& op) {
  const unsigned blocks = std::min<unsigned>(blocks_for(op.in.count(), 16 * kThreads), kSumParts);
  launch(context, in_fours(op.in) ? sum_squares<4> : sum_squares<1>, {blocks, kThreads}, op.total.row<float>(),
         op.in.row<float>(), op.in.count(), context.scratch<float>(), context.counters);
}

void run(const Context& context, const AdamW& op) {
  (in_fours(op.value, op.low, op.grad, op.mean, op.variance) ? adamw<4> : adamw<1>)(context, op);
}

}  // namespace onefit::cuda
