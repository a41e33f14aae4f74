#include "backends/cuda/elementwise/activation.cuh"

namespace onefit::cuda {
namespace {

template <class T, int N, bool kActivates, Activation kFunction>
void glu(const Context& context, const Glu& op) {
  const Matrix<T> out(op.out), in(op.in), gates(op.gate);
  const auto gate_pack = [=, interleave = op.interleave, scale = op.gate_scale] __device__(int64_t row, int col) {
    const Floats<N> gate = load<N>(gates[row] + gate_col(col, interleave));
    Floats<N> x = load<N>(in[row] + col);
    for (int i = 0; i < N; ++i) x[i] *= glu_gate<kActivates, kFunction>(scale * gate[i], Sigmoid{}).factor;
    store(out[row] + col, x);
  };
  for_packs<N>(context, op.out, gate_pack, /*is_early=*/op.out.rows <= kFusedRows);
}

template <class T, int N, bool kActivates, Activation kFunction>
void glu_backward(const Context& context, const GluBackward& op) {
  const Matrix<T> d_in(op.d_in), d_out(op.d_out), in(op.forward.in), gates(op.forward.gate);
  const int interleave = op.forward.interleave;
  const float scale = op.forward.gate_scale;
  for_packs<N>(context, op.d_in, [=] __device__(int64_t row, int col) {
    T* own = gates[row] + gate_col(col, interleave);
    const Floats<N> x = load<N>(in[row] + col);
    Floats<N> gate = load<N>(own), d = load<N>(d_out[row] + col);
    for (int i = 0; i < N; ++i) {
      const Gate f = glu_gate<kActivates, kFunction>(scale * gate[i], Sigmoid{});
      gate[i] = d[i] * x[i] * f.slope * scale;
      d[i] *= f.factor;
    }
    store(own, gate);
    store(d_in[row] + col, d);
  });
}

/// With one gate for each row, which a warp takes.
template <class T>
void scale_rows(const Context& context, const Glu& op, const Tensor& to, const Tensor& from, bool is_backward) {
  const Matrix<T> out(to), in(from), forward_in(op.in), gates(op.gate);
  const float scale = op.gate_scale;
  const int64_t cols = from.cols;
  for_packs<1>(context, {.rows = from.rows, .cols = kWarp}, [=] __device__(int64_t row, int lane) {
    const Gate gate = glu_gate<false, Activation::silu>(scale * load<1>(gates[row])[0], Sigmoid{});
    float sum = 0;
    for (int64_t col = lane; col < cols; col += kWarp) {
      Floats<1> x = load<1>(in[row] + col);
      if (is_backward) sum += x[0] * load<1>(forward_in[row] + col)[0];
      x[0] *= gate.factor;
      store(out[row] + col, x);
    }
    if (!is_backward) return;
    Floats<1> d_gate;
    d_gate[0] = warp_reduce(sum) * gate.slope * scale;
    if (lane == 0) store(gates[row], d_gate);
  });
}

}  // namespace

void run(const Context& context, const Glu& op) {
  if (op.gate.cols < op.in.cols)
    return with_compute_dtype(op.in.dtype, [&]<class T>() { scale_rows<T>(context, op, op.out, op.in, false); });
  with_glu_function(op, [&]<bool kActivates, Activation kFunction>() {
    with_packs(op.in.dtype, in_packs(op.in.cols | op.interleave, op.out, op.in, op.gate),
               [&]<class T, int N>() { glu<T, N, kActivates, kFunction>(context, op); });
  });
}

void run(const Context& context, const GluBackward& op) {
  const Glu& forward = op.forward;
  if (forward.gate.cols < forward.in.cols) {
    return with_compute_dtype(op.d_in.dtype,
                              [&]<class T>() { scale_rows<T>(context, forward, op.d_in, op.d_out, true); });
  }
  const bool aligned = in_packs(op.d_in.cols | forward.interleave, op.d_in, op.d_out, forward.in, forward.gate);
  with_glu_function(forward, [&]<bool kActivates, Activation kFunction>() {
    with_packs(op.d_in.dtype, aligned,
               [&]<class T, int N>() { glu_backward<T, N, kActivates, kFunction>(context, op); });
  });
}

}  // namespace onefit::cuda
