// bitsandbytes' four bits: quantising and dequantising.
#include "backends/cuda/device.cuh"
#include "ops/bnb4_codes.h"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;

/// A warp takes one block of the matrix at a time.
template <class T>
__global__ void quantize(uint8_t* codes, float* scales, const T* in, const float* entries, int64_t count, int block) {
  __shared__ SortedCodebook codebook;
  pdl_wait();
  if (threadIdx.y == 0 && threadIdx.x < 16) codebook.place(entries, threadIdx.x);
  __syncthreads();
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.y; index * block < count; index += gridDim.x * kWarps) {
    const int64_t first = index * block;
    const int size = min(int64_t{block}, count - first);
    const auto element = [&](int i) { return i < size ? static_cast<float>(in[first + i]) : 0.F; };
    float scale = 0;
    for (int i = threadIdx.x; i < size; i += kWarp) scale = fmaxf(scale, fabsf(element(i)));
    scale = warp_reduce(scale, Max());
    if (threadIdx.x == 0) scales[index] = scale;
    const auto code = [&](int i) { return codebook.code_of(element(i), scale, size == block); };
    for (int i = 2 * threadIdx.x; i < size; i += 2 * kWarp) codes[(first + i) / 2] = code(i) << 4 | code(i + 1);
  }
}

/// The last block adds up the others' partial sums, so the order of the sum is fixed.
__global__ void average(float* mean, const float* in, int64_t count, double* partials, unsigned* counter) {
  pdl_wait();
  double sum = 0;
  for (int64_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) sum += in[at];
  partials[blockIdx.x] = block_reduce(sum);
  if (!is_last_block(counter, gridDim.x)) return;
  sum = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) sum += __ldcg(partials + i);
  sum = block_reduce(sum);
  if (threadIdx.x == 0) *mean = sum / count;
}

__global__ void quantize_scales(uint8_t* codes, float* nested_scales, const float* scales, const float* offset,
                                const float* codebook, int64_t count) {
  pdl_wait();
  const int64_t at = int64_t{blockIdx.x} * kNestedBlock + threadIdx.x;
  const float centred = at < count ? scales[at] - *offset : 0;
  const float absmax = block_reduce(fabsf(centred), Max());
  if (threadIdx.x == 0) nested_scales[blockIdx.x] = absmax;
  if (at < count) codes[at] = nested_code(codebook, centred, absmax);
}

template <class T, int N>
void dequantize(const Context& context, const Bnb4Dequantize& op) {
  const Matrix<T> out(op.out);
  const Bnb4View in(op.in);
  for_packs<N>(context, op.out, [=, first_row = op.first_row, cols = op.in.cols] __device__(int64_t row, int64_t col) {
    const int64_t first = (first_row + row) * cols + col;
    const uint32_t word = N == 8 ? *reinterpret_cast<const uint32_t*>(in.codes + first / 2) : in.code(first) << 4;
    const float scale = in.scale(first);
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = in.codebook[word >> 4 * (i ^ 1) & 15] * scale;
    store(out[row] + col, values);
  });
}

void dequantize_scales(const Context& context, const Bnb4DequantizeScales& op) {
  const Bnb4View in(op.in);
  for_packs<1>(context, op.scales, [in, scales = op.scales.row<float>()] __device__(int64_t, int64_t block) {
    scales[block] = in.scale(block << in.block_shift);
  });
}

}  // namespace

void run(const Context& context, const Bnb4DequantizeScales& op) { dequantize_scales(context, op); }

void run(const Context& context, const Bnb4Quantize& op) {
  with_compute_dtype(op.in.dtype, [&]<class T>() {
    launch(context, quantize<T>, {blocks_for(op.scales.cols, 4 * kWarps), {kWarp, kWarps}}, op.codes.row<uint8_t>(),
           op.scales.row<float>(), op.in.row<T>(), op.codebook.row<float>(), op.in.count(), op.block);
  });
}

void run(const Context& context, const Bnb4QuantizeScales& op) {
  const Bnb4Matrix& out = op.out;
  const int64_t count = op.scales.cols;
  const unsigned blocks = blocks_for(count, kNestedBlock);
  launch(context, average, {std::min<unsigned>(blocks, kSumParts), kNestedBlock}, out.offset.row<float>(),
         op.scales.row<float>(), count, context.scratch<double>(), context.counters);
  launch(context, quantize_scales, {blocks, kNestedBlock}, out.scales.row<uint8_t>(), out.nested_scales.row<float>(),
         op.scales.row<float>(), out.offset.row<float>(), out.nested_codebook.row<float>(), count);
}

void run(const Context& context, const Bnb4Dequantize& op) {
  with_packs(op.out.dtype, in_packs(op.out.cols, op.out), [&]<class T, int N>() { dequantize<T, N>(context, op); });
}

}  // namespace onefit::cuda
