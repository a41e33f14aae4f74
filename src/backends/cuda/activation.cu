#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

struct Sigmoid {
  __device__ float operator()(float x) const { return sigmoid(x); }
};

template <class T, int N, Activation kFunction>
void activate(const Context& context, const Activate& op) {
  const Matrix<T> out(op.out), in(op.in);
  const int64_t up_offset = op.in.cols - op.out.cols;
  for_packs<N>(context, op.out, [=] __device__(int64_t row, int64_t col) {
    Floats<N> x = load<N>(in[row] + col);
    const Floats<N> up = load<N>(in[row] + up_offset + col);
    for (int i = 0; i < N; ++i) x[i] *= gate_of<kFunction>(x[i], Sigmoid{}).factor * (up_offset > 0 ? up[i] : 1);
    store(out[row] + col, x);
  });
}

template <class T, int N, Activation kFunction>
void activate_backward(const Context& context, const ActivateBackward& op) {
  const Matrix<T> in(op.in), d_out(op.d_out);
  const int64_t up_offset = op.in.cols - op.d_out.cols;
  for_packs<N>(context, op.d_out, [=] __device__(int64_t row, int64_t col) {
    const Floats<N> d = load<N>(d_out[row] + col);
    Floats<N> x = load<N>(in[row] + col);
    Floats<N> up = load<N>(in[row] + up_offset + col);
    for (int i = 0; i < N; ++i) {
      const Gate gate = gate_of<kFunction>(x[i], Sigmoid{});
      const float d_x = d[i] * (up_offset > 0 ? up[i] : 1) * gate.slope;
      up[i] = d[i] * x[i] * gate.factor;
      x[i] = d_x;
    }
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
