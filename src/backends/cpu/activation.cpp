#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

/// Both functions are x times a factor between 0 and 1.
ONEFIT_SHARED float factor(bool relu, float x) {
  const float smooth = 1 / (1 + exponential(-x));
  return relu ? static_cast<float>(x > 0) : smooth;
}

ONEFIT_SHARED float slope(float x, float factor) { return factor * (1 + x * (1 - factor)); }

VECTORISED void forward(const Activate& op, int64_t row) {
  const int64_t cols = op.out.cols;
  const bool relu = op.function == Activation::relu;
  const float* in = op.in.row<float>(row);
  float* out = op.out.row<float>(row);
#pragma omp simd
  for (int64_t i = 0; i < cols; ++i) out[i] = in[i] * factor(relu, in[i]);
  if (!op.gated()) return;
#pragma omp simd
  for (int64_t i = 0; i < cols; ++i) out[i] *= in[cols + i];
}

VECTORISED void backward(const ActivateBackward& op, int64_t row) {
  const int64_t cols = op.d_out.cols;
  const bool relu = op.function == Activation::relu;
  const float* d_out = op.d_out.row<float>(row);
  float* in = op.in.row<float>(row);
  if (op.gated()) {
#pragma omp simd
    for (int64_t i = 0; i < cols; ++i) {
      const float gate = in[i];
      const float open = factor(relu, gate);
      in[i] = d_out[i] * in[cols + i] * slope(gate, open);
      in[cols + i] = d_out[i] * gate * open;
    }
  } else {
#pragma omp simd
    for (int64_t i = 0; i < cols; ++i) in[i] = d_out[i] * slope(in[i], factor(relu, in[i]));
  }
}

}  // namespace

void run(const Context& context, const Activate& op) {
  context.for_rows(op.in, [&op](int64_t row) { forward(op, row); });
}

void run(const Context& context, const ActivateBackward& op) {
  context.for_rows(op.in, [&op](int64_t row) { backward(op, row); });
}

}  // namespace onefit::cpu
