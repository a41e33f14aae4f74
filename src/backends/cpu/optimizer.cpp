#include <array>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

VECTORISED double sum_squares(const float* x, int64_t begin, int64_t end) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = begin; i < end; ++i) sum += static_cast<double>(x[i]) * x[i];
  return sum;
}

VECTORISED void update(const AdamW& op, float clip, int64_t begin, int64_t end) {
  const AdamSettings settings = op.settings;
  const float* grad = op.grad.row<float>();
  float* mean = op.mean.row<float>();
  float* variance = op.variance.row<float>();
  if (!op.low) {
    float* value = op.value.row<float>();
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) value[i] = settings.update(value[i], clip * grad[i], mean[i], variance[i]);
    return;
  }
  auto* high = op.value.row<uint16_t>();
  auto* low = op.low.row<int16_t>();
  for (int64_t i = begin; i < end; ++i) {
    const SplitFloat next =
        split_float(settings.update(join_float({high[i], low[i]}), clip * grad[i], mean[i], variance[i]));
    high[i] = next.high;
    low[i] = next.low;
  }
}

}  // namespace

void run(const Context& context, const SumSquares& op) {
  std::array<double, 64> parts{};
  const int64_t count = op.in.count();
  const int64_t each = std::max(ceil_div(count, std::ssize(parts)), 64 * kKiB);
  context.pool.run(ceil_div(count, each), [&](int64_t part, int) {
    parts[part] = sum_squares(op.in.row<float>(), part * each, std::min(count, (part + 1) * each));
  });
  *op.total.row<float>() += static_cast<float>(std::accumulate(parts.begin(), parts.end(), 0.0));
}

void run(const Context& context, const AdamW& op) {
  const float squares = *op.sum_squares.row<float>();
  context.pool.split(op.value.count(), 4, [&](int64_t begin, int64_t end) {
    if (std::isfinite(squares)) update(op, op.settings.clip_factor(squares), begin, end);
    std::fill(op.grad.row<float>() + begin, op.grad.row<float>() + end, 0.F);
  });
}

}  // namespace onefit::cpu
