#include "backends/cuda/elementwise/activation.cuh"

namespace onefit::cuda {
namespace {

/// What multiplies the activation of those elements.
template <int N, class T>
__device__ __forceinline__ Floats<N> load_up(const T* gate, int64_t offset) {
  Floats<N> up = load<N>(gate + offset);
  for (int i = 0; i < N; ++i) up[i] = offset > 0 ? up[i] : 1;
  return up;
}

template <int N>
__device__ __forceinline__ Floats<N> scaled(Floats<N> values, float scale) {
  for (int i = 0; i < N; ++i) values[i] *= scale;
  return values;
}

template <class T, int N, Activation kFunction>
void activate(const Context& context, const Activate& op) {
  const Matrix<T> out(op.out), in(op.in);
  const int64_t up_offset = op.in.cols - op.out.cols;
  for_packs<N>(context, op.out, [=, scale = op.scale] __device__(int64_t row, int64_t col) {
    store(out[row] + col,
          activated<kFunction>(load<N>(in[row] + col), scaled(load_up<N>(in[row] + col, up_offset), scale)));
  });
}

template <class T, int N, Activation kFunction>
void activate_backward(const Context& context, const ActivateBackward& op) {
  const Matrix<T> in(op.in), d_out(op.d_out);
  const int64_t up_offset = op.in.cols - op.d_out.cols;
  for_packs<N>(context, op.d_out, [=, scale = op.scale] __device__(int64_t row, int64_t col) {
    Floats<N> x = load<N>(in[row] + col), up = load_up<N>(in[row] + col, up_offset);
    activation_backward<kFunction>(x, up, scaled(load<N>(d_out[row] + col), scale));
    store(in[row] + col, x);
    if (up_offset > 0) store(in[row] + up_offset + col, up);
  });
}

}  // namespace

void run(const Context& context, const Activate& op) {
  with_activation(op.function, [&]<Activation kFunction>() {
    with_packs(op.in.dtype, in_packs(op.out.cols, op.out, op.in),
               [&]<class T, int N>() { activate<T, N, kFunction>(context, op); });
  });
}

void run(const Context& context, const ActivateBackward& op) {
  with_activation(op.function, [&]<Activation kFunction>() {
    with_packs(op.in.dtype, in_packs(op.d_out.cols, op.d_out, op.in),
               [&]<class T, int N>() { activate_backward<T, N, kFunction>(context, op); });
  });
}

}  // namespace onefit::cuda
