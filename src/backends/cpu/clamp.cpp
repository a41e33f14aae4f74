// Clamping, and its backward pass.
#include <algorithm>

#include "backends/cpu/kernels.h"

namespace onefit::cpu {

void run(const Context& context, const Clamp& op) {
  const float low = *op.low.row<float>();
  const float high = *op.high.row<float>();
  context.for_rows(op.in, [&](int64_t row) {
    const float* in = op.in.row<float>(row);
    std::transform(in, in + op.in.cols, op.out.row<float>(row),
                   [=](float x) { return std::min(std::max(x, low), high); });
  });
}

void run(const Context& context, const ClampBackward& op) {
  const float low = *op.forward.low.row<float>();
  const float high = *op.forward.high.row<float>();
  context.for_rows(op.d_out, [&](int64_t row) {
    const float* in = op.forward.in.row<float>(row);
    auto* d = op.d_out.row<float>(row);
    for (int64_t i = 0; i < op.d_out.cols; ++i) d[i] = in[i] >= low && in[i] <= high ? d[i] : 0;
  });
}

}  // namespace onefit::cpu
