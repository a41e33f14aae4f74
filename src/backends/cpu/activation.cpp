#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

struct Sigmoid {
  ONEFIT_SHARED float operator()(float x) const { return 1 / (1 + exponential(-x)); }
};

template <Activation kFunction>
VECTORISED void forward(const Activate& op, int64_t row) {
  const int64_t cols = op.out.cols;
  const float* in = op.in.row<float>(row);
  float* out = op.out.row<float>(row);
  const float scale = op.scale;
#pragma omp simd
  for (int64_t i = 0; i < cols; ++i) out[i] = scale * in[i] * gate_of<kFunction>(in[i], Sigmoid{}).factor;
  if (!op.gated()) return;
#pragma omp simd
  for (int64_t i = 0; i < cols; ++i) out[i] *= in[cols + i];
}

template <Activation kFunction>
VECTORISED void backward(const ActivateBackward& op, int64_t row) {
  const int64_t cols = op.d_out.cols;
  const float* d_out = op.d_out.row<float>(row);
  float* in = op.in.row<float>(row);
  const float scale = op.scale;
  if (!op.gated()) {
#pragma omp simd
    for (int64_t i = 0; i < cols; ++i) in[i] = scale * d_out[i] * gate_of<kFunction>(in[i], Sigmoid{}).slope;
    return;
  }
  float* up = in + cols;
#pragma omp simd
  for (int64_t i = 0; i < cols; ++i) {
    const float x = in[i];
    const Gate gate = gate_of<kFunction>(x, Sigmoid{});
    in[i] = scale * d_out[i] * up[i] * gate.slope;
    up[i] = scale * d_out[i] * x * gate.factor;
  }
}

}  // namespace

void run(const Context& context, const Activate& op) {
  with_activation(op.function, [&]<Activation kFunction>() {
    context.for_rows(op.in, [&op](int64_t row) { forward<kFunction>(op, row); });
  });
}

void run(const Context& context, const ActivateBackward& op) {
  with_activation(op.function, [&]<Activation kFunction>() {
    context.for_rows(op.in, [&op](int64_t row) { backward<kFunction>(op, row); });
  });
}

}  // namespace onefit::cpu
