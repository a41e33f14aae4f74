#include "backends/cuda/device.cuh"
#include "base/half.h"
#include "ops/codebooks.h"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 256;

template <class... Tensors>
bool in_fours(const Tensors&... tensors) {
  return ((tensors.count() % 4 == 0 && reinterpret_cast<uintptr_t>(tensors.data) % 16 == 0) && ...);
}

/// The last block adds up the others' partial sums, so the order of the sum is fixed.
template <int N>
__global__ void sum_squares(float* total, const float* in, int64_t count, float* partials, unsigned* counter) {
  pdl_wait();
  float sum = 0;
#pragma unroll 4
  for (int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N; at < count; at += gridDim.x * kThreads * N) {
    const Floats<N> values = load<N>(in + at);
    for (int i = 0; i < N; ++i) sum += values[i] * values[i];
  }
  partials[blockIdx.x] = block_reduce(sum);
  if (!is_last_block(counter, gridDim.x)) return;
  sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += kThreads) sum += __ldcg(partials + i);
  sum = block_reduce(sum);
  if (threadIdx.x == 0) *total += sum;
}

/// A thread takes many packs, since every warp that starts reads the norm from one and the same place.
template <int N, DType kHigh>
__global__ void adamw(float* whole, uint16_t* high, int16_t* low, float* grad, float* mean, float* variance,
                      const float* sum_squares, int64_t count, AdamSettings settings, bool keeps_grad) {
  pdl_wait();
  const bool finite = isfinite(*sum_squares);
  const float factor = settings.gradient_factor(*sum_squares);
  for (int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N; at < count;
       at += int64_t{gridDim.x} * kThreads * N) {
    if (finite) {
      const Floats<N> g = load<N>(grad + at);
      Floats<N> m = load<N>(mean + at), v = load<N>(variance + at);
      if (low == nullptr) {
        Floats<N> value = load<N>(whole + at);
        for (int i = 0; i < N; ++i) value[i] = settings.update(value[i], factor * g[i], m[i], v[i]);
        store(whole + at, value);
      } else {
        Pack<uint16_t, N> highs = load_raw<N>(high + at);
        Pack<int16_t, N> lows = load_raw<N>(low + at);
        for (int i = 0; i < N; ++i) {
          const SplitFloat next =
              split_float(settings.update(join_float({highs[i], lows[i]}, kHigh), factor * g[i], m[i], v[i]), kHigh);
          highs[i] = next.high;
          lows[i] = next.low;
        }
        store_raw(high + at, highs);
        store_raw(low + at, lows);
      }
      store(mean + at, m);
      store(variance + at, v);
    }
    if (!keeps_grad) store(grad + at, Floats<N>{});
  }
}

struct Moment8Bit {
  uint8_t* codes;
  float* scales;
  const float* codebook;

  __device__ float decode(int64_t at) const { return codebook[codes[at]] * scales[blockIdx.x]; }

  /// The whole block must call it.
  __device__ void encode(int64_t at, bool real, float value) const {
    const float scale = block_reduce(fabsf(value), Max());
    if (real) codes[at] = moment_code(codebook, value, scale);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  }
};

/// 8-bit AdamW. A thread block for each block of elements that share their scales.
__global__ void adamw_8bit(float* whole, uint16_t* high, int16_t* low, float* grad, Moment8Bit mean,
                           Moment8Bit variance, const float* sum_squares, int64_t count, AdamSettings settings,
                           DType dtype) {
  pdl_wait();
  const int64_t at = int64_t{blockIdx.x} * kNestedBlock + threadIdx.x;
  const bool real = at < count;
  const float g = real ? settings.gradient_factor(*sum_squares) * grad[at] : 0;
  if (real) grad[at] = 0;
  if (!isfinite(*sum_squares)) return;
  float m = real ? mean.decode(at) : 0, v = real ? variance.decode(at) : 0;
  if (real && low == nullptr) {
    whole[at] = settings.update(whole[at], g, m, v);
  } else if (real) {
    const SplitFloat next = split_float(settings.update(join_float({high[at], low[at]}, dtype), g, m, v), dtype);
    high[at] = next.high;
    low[at] = next.low;
  }
  mean.encode(at, real, m);
  variance.encode(at, real, v);
}

}  // namespace

void run(const Context& context, const SumSquares& op) {
  const unsigned blocks = std::min<unsigned>(blocks_for(op.in.count(), 16 * kThreads), kSumParts);
  launch(context, in_fours(op.in) ? sum_squares<4> : sum_squares<1>, {blocks, kThreads}, op.total.row<float>(),
         op.in.row<float>(), op.in.count(), context.scratch<float>(), context.counters);
}

void run(const Context& context, const AdamW& op) {
  if (op.codebooks) {
    const Moment8Bit mean{op.mean.row<uint8_t>(), op.mean_scales.row<float>(), op.codebooks.row<float>(0)};
    const Moment8Bit variance{op.variance.row<uint8_t>(), op.variance_scales.row<float>(), op.codebooks.row<float>(1)};
    return launch(context, adamw_8bit, {blocks_for(op.value.count(), kNestedBlock), kNestedBlock},
                  op.value.row<float>(), op.value.row<uint16_t>(), op.low.row<int16_t>(), op.grad.row<float>(), mean,
                  variance, op.sum_squares.row<float>(), op.value.count(), op.settings, op.value.dtype);
  }
  const bool aligned = in_fours(op.value, op.low, op.grad, op.mean, op.variance);
  const auto beside_f16 = aligned ? adamw<4, DType::f16> : adamw<1, DType::f16>;
  const auto other = aligned ? adamw<4, DType::bf16> : adamw<1, DType::bf16>;
  launch(context, op.value.dtype == DType::f16 ? beside_f16 : other,
         {blocks_for(op.value.count(), 32 * kThreads), kThreads}, op.value.row<float>(), op.value.row<uint16_t>(),
         op.low.row<int16_t>(), op.grad.row<float>(), op.mean.row<float>(), op.variance.row<float>(),
         op.sum_squares.row<float>(), op.value.count(), op.settings, op.keeps_grad);
}

}  // namespace onefit::cuda
