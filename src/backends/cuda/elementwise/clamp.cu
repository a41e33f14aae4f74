// Clamping, and its backward pass.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

template <class T, int N>
void clamp_values(const Context& context, const Clamp& op) {
  const Matrix<T> out(op.out), in(op.in);
  const float *low = op.low.row<float>(), *high = op.high.row<float>();
  for_packs<N>(context, op.in, [=] __device__(int64_t row, int64_t col) {
    Floats<N> values = load<N>(in[row] + col);
    // Unlike fmaxf and fminf, these let a NaN through.
    for (int i = 0; i < N; ++i) values[i] = values[i] < *low ? *low : values[i];
    for (int i = 0; i < N; ++i) values[i] = values[i] > *high ? *high : values[i];
    store(out[row] + col, values);
  });
}

template <class T, int N>
void clamp_backward(const Context& context, const ClampBackward& op) {
  const Matrix<T> d_out(op.d_out), in(op.forward.in);
  const float *low = op.forward.low.row<float>(), *high = op.forward.high.row<float>();
  for_packs<N>(context, op.d_out, [=] __device__(int64_t row, int64_t col) {
    const Floats<N> values = load<N>(in[row] + col);
    Floats<N> d = load<N>(d_out[row] + col);
    for (int i = 0; i < N; ++i) d[i] = values[i] >= *low && values[i] <= *high ? d[i] : 0;
    store(d_out[row] + col, d);
  });
}

}  // namespace

void run(const Context& context, const Clamp& op) {
  with_packs(op.in.dtype, in_packs(op.in.cols, op.out, op.in),
             [&]<class T, int N>() { clamp_values<T, N>(context, op); });
}

void run(const Context& context, const ClampBackward& op) {
  with_packs(op.d_out.dtype, in_packs(op.d_out.cols, op.d_out, op.forward.in),
             [&]<class T, int N>() { clamp_backward<T, N>(context, op); });
}

}  // namespace onefit::cuda
