#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

template <bool kActivates, Activation kFunction>
Gate gate_at(float x) {
  return glu_gate<kActivates, kFunction>(x, [](float value) { return 1 / (1 + exponential(-value)); });
}

/// With one gate for each row.
void scale_rows(const Context& context, const Glu& op, const Tensor& out, const Tensor& in, bool is_backward) {
  context.for_rows(in, [&](int64_t row) {
    float& x = *op.gate.row<float>(row);
    const Gate gate = gate_at<false, Activation::silu>(op.gate_scale * x);
    const float* from = in.row<float>(row);
    if (is_backward)
      x = std::inner_product(from, from + in.cols, op.in.row<float>(row), 0.F) * gate.slope * op.gate_scale;
    for (int col = 0; col < in.cols; ++col) out.row<float>(row)[col] = from[col] * gate.factor;
  });
}

}  // namespace

void run(const Context& context, const Glu& op) {
  if (op.gate.cols < op.in.cols) return scale_rows(context, op, op.out, op.in, false);
  with_glu_function(op, [&]<bool kActivates, Activation kFunction>() {
    context.for_rows(op.in, [&op](int64_t row) {
      const float* in = op.in.row<float>(row);
      const float* gates = op.gate.row<float>(row);
      float* out = op.out.row<float>(row);
      for (int col = 0; col < op.in.cols; ++col)
        out[col] = in[col] * gate_at<kActivates, kFunction>(op.gate_scale * gates[gate_col(col, op.interleave)]).factor;
    });
  });
}

void run(const Context& context, const GluBackward& op) {
  const Glu& forward = op.forward;
  if (forward.gate.cols < forward.in.cols) return scale_rows(context, forward, op.d_in, op.d_out, true);
  with_glu_function(forward, [&]<bool kActivates, Activation kFunction>() {
    context.for_rows(op.d_in, [&](int64_t row) {
      const float* in = forward.in.row<float>(row);
      const float* d_out = op.d_out.row<float>(row);
      for (int col = 0; col < op.d_in.cols; ++col) {
        float& x = forward.gate.row<float>(row)[gate_col(col, forward.interleave)];
        const Gate gate = gate_at<kActivates, kFunction>(forward.gate_scale * x);
        x = d_out[col] * in[col] * gate.slope * forward.gate_scale;
        op.d_in.row<float>(row)[col] = d_out[col] * gate.factor;
      }
    });
  });
}

}  // namespace onefit::cpu
