// Elementwise ops, dropout, and reductions over rows.
#include <cmath>

#include "backends/cpu/dropout.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

VECTORISED void add_products(float* out, const float* a, const float* b, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] += a[i] * b[i];
}

VECTORISED float sum_of_squares(const float* in, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += in[i] * in[i];
  return sum;
}

VECTORISED void multiply_row(const Multiply& op, int64_t row) {
  float* out = op.out.row<float>(row);
  const float* in = op.in.row<float>(row);
  const float* factors = op.factors.row<float>(op.by_row() ? row : 0);
  const float* addend = op.addend ? op.addend.row<float>(row) : nullptr;
  const int64_t step = op.by_row() ? 0 : 1;
  for (int64_t i = 0; i < op.in.cols; ++i) out[i] = in[i] * factors[i * step] + (addend != nullptr ? addend[i] : 0);
  if (op.bias) convert(out, op.bias.row<float>(), op.in.cols, 1, true);
}

VECTORISED void dropout_row(const Dropout& op, int64_t row) {
  float* out = op.out.row<float>(row);
  const float* in = op.in.row<float>(row);
  const uint64_t key = derive_key(op.key, *op.row_keys.row<uint32_t>(row));
  const auto cols = static_cast<int>(op.in.cols);
  const auto first = static_cast<int>(op.first_col);
  const float rate = op.rate;
  const bool add = op.add;
#pragma omp simd
  for (int i = 0; i < cols; ++i) {
    const float before = out[i];
    out[i] = (add ? before : 0) + in[i] * mask_factor(key, first + i, rate);
  }
}

}  // namespace

void run(const Context& /*context*/, const SumRows& op) {
  for (int64_t row = 0; row < op.in.rows; ++row) {
    if (op.times) {
      add_products(op.out.row<float>(), op.in.row<float>(row), op.times.row<float>(row), op.in.cols);
    } else {
      convert(op.out.row<float>(), op.in.row<float>(row), op.in.cols, 1, true);
    }
  }
}

void run(const Context& context, const SquareRows& op) {
  context.for_rows(
      op.in, [&op](int64_t row) { op.out.row<float>()[row] = sum_of_squares(op.in.row<float>(row), op.in.cols); });
}

void run(const Context& context, const Power& op) {
  context.for_rows(op.in, [&op](int64_t row) {
    const float* in = op.in.row<float>(row);
    for (int64_t i = 0; i < op.in.cols; ++i) op.out.row<float>(row)[i] = in[i] == 0 ? 0 : std::pow(in[i], op.exponent);
  });
}

void run(const Context& context, const Multiply& op) {
  context.for_rows(op.in, [&op](int64_t row) { multiply_row(op, row); });
}

void run(const Context& context, const Dropout& op) {
  context.for_rows(op.in, [&op](int64_t row) { dropout_row(op, row); });
}

}  // namespace onefit::cpu
