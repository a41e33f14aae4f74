#include <array>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "ops/codebooks.h"

namespace onefit::cpu {
namespace {

VECTORISED double sum_squares(const float* x, int64_t begin, int64_t end) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = begin; i < end; ++i) sum += static_cast<double>(x[i]) * x[i];
  return sum;
}

/// `mean` and `variance` start at element `first`.
VECTORISED void update(const AdamW& op, float factor, int64_t first, int64_t count, float* mean, float* variance) {
  const AdamSettings settings = op.settings;
  const float* grad = op.grad.row<float>() + first;
  if (!op.low) {
    float* value = op.value.row<float>() + first;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) value[i] = settings.update(value[i], factor * grad[i], mean[i], variance[i]);
    return;
  }
  auto* high = op.value.row<uint16_t>() + first;
  auto* low = op.low.row<int16_t>() + first;
  const DType dtype = op.value.dtype;
  for (int64_t i = 0; i < count; ++i) {
    const SplitFloat next = split_float(
        settings.update(join_float({high[i], low[i]}, dtype), factor * grad[i], mean[i], variance[i]), dtype);
    high[i] = next.high;
    low[i] = next.low;
  }
}

/// One block of an 8-bit moment, in fp32 for the time of an update.
struct Moment {
  std::span<uint8_t> codes;
  float& scale;
  const float* codebook;
  std::array<float, kNestedBlock> values{};

  float* decode() {
    std::ranges::transform(codes, values.begin(), [this](uint8_t code) { return codebook[code] * scale; });
    return values.data();
  }

  void encode() {
    scale = 0;
    for (const float value : values) scale = std::max(scale, std::abs(value));
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = moment_code(codebook, values[i], scale);
  }
};

void update_block(const AdamW& op, float factor, int64_t block) {
  const int64_t first = block * kNestedBlock;
  const int64_t count = std::min<int64_t>(kNestedBlock, op.value.count() - first);
  if (!op.codebooks)
    return update(op, factor, first, count, op.mean.row<float>() + first, op.variance.row<float>() + first);
  const auto moment = [&](const Tensor& codes, const Tensor& scales, int codebook) {
    return Moment{std::span(codes.row<uint8_t>() + first, count), scales.row<float>()[block],
                  op.codebooks.row<float>(codebook)};
  };
  Moment mean = moment(op.mean, op.mean_scales, 0);
  Moment variance = moment(op.variance, op.variance_scales, 1);
  update(op, factor, first, count, mean.decode(), variance.decode());
  mean.encode();
  variance.encode();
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
  const int64_t count = op.value.count();
  context.pool.split(ceil_div(count, kNestedBlock), int64_t{4} * kNestedBlock, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end && std::isfinite(squares); ++block)
      update_block(op, op.settings.gradient_factor(squares), block);
    float* grad = op.grad.row<float>();
    std::fill(grad + std::min(count, begin * kNestedBlock), grad + std::min(count, end * kNestedBlock), 0.F);
  });
}

}  // namespace onefit::cpu
