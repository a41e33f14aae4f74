// Elementwise ops, dropout, and reductions over rows.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

template <class T, int N>
void sum_rows(const Context& context, const SumRows& op) {
  constexpr int64_t kChunk = 64;
  float* out = op.out.row<float>();
  const Matrix<T> in(op.in), times(op.times);
  const int64_t rows = op.in.rows;
  for_packs<N>(context, op.in.head(ceil_div(rows, kChunk)), [=] __device__(int64_t chunk, int64_t col) {
    Floats<N> sum{};
    for (int64_t row = chunk * kChunk; row < min(rows, (chunk + 1) * kChunk); ++row) {
      const Floats<N> more = load<N>(in[row] + col), factors = times ? load<N>(times[row] + col) : more;
      for (int i = 0; i < N; ++i) sum[i] += times ? more[i] * factors[i] : more[i];
    }
    atomic_add(out + col, sum);
  });
}

__global__ void square_rows(float* out, Matrix<float> in, int cols) {
  pdl_wait();
  float sum = 0;
#pragma unroll 8
  for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += in[blockIdx.x][col] * in[blockIdx.x][col];
  sum = block_reduce(sum);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

template <class T, int N>
void multiply(const Context& context, const Multiply& op) {
  const Matrix<T> out(op.out), in(op.in), addend(op.addend), bias(op.bias);
  const Matrix<float> factors(op.factors);
  for_packs<N>(context, op.in, [=, by_row = op.by_row()] __device__(int64_t row, int64_t col) {
    const Floats<N> values = load<N>(in[row] + col);
    Floats<N> scales = by_row ? Floats<N>{} : load<N>(factors[0] + col);
    for (int i = 0; i < N && by_row; ++i) scales[i] = *factors[row];
    const Floats<N> shifts = bias ? load<N>(bias[0] + col) : Floats<N>{};
    Floats<N> result = addend ? load<N>(addend[row] + col) : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] += values[i] * scales[i] + shifts[i];
    store(out[row] + col, result);
  });
}

template <class T, int N>
void dropout(const Context& context, const Dropout& op) {
  const Matrix<T> out(op.out), in(op.in);
  const uint32_t* row_keys = op.row_keys.row<uint32_t>();
  const uint64_t key = derive_key(op.key, Stream::dropout);
  for_packs<N>(context, op.in, [=] __device__(int64_t row, int64_t col) {
    const Floats<N> values = load<N>(in[row] + col);
    Floats<N> result = op.add ? load<N>(out[row] + col) : Floats<N>{};
    for (int i = 0; i < N; ++i)
      result[i] += values[i] * dropout_factor(key, row_keys[row], op.first_col + col + i, op.rate);
    store(out[row] + col, result);
  });
}

}  // namespace

void run(const Context& context, const SumRows& op) {
  with_packs(op.in.dtype, in_packs(op.in.cols, op.out, op.in, op.times),
             [&]<class T, int N>() { sum_rows<T, N>(context, op); });
}

void run(const Context& context, const SquareRows& op) {
  launch(context, square_rows, {blocks_for(op.in.rows, 1), 256}, op.out.row<float>(), op.in, op.in.cols);
}

void run(const Context& context, const Power& op) {
  const Matrix<float> out(op.out), in(op.in);
  for_packs<1>(context, op.in, [=, exponent = op.exponent] __device__(int64_t row, int64_t col) {
    out[row][col] = in[row][col] == 0 ? 0 : powf(in[row][col], exponent);
  });
}

void run(const Context& context, const Multiply& op) {
  with_packs(op.in.dtype, in_packs(op.in.cols, op.out, op.in, op.by_row() ? Tensor{} : op.factors, op.addend, op.bias),
             [&]<class T, int N>() { multiply<T, N>(context, op); });
}

void run(const Context& context, const Dropout& op) {
  with_packs(op.in.dtype, in_packs(op.in.cols, op.out, op.in), [&]<class T, int N>() { dropout<T, N>(context, op); });
}

}  // namespace onefit::cuda
