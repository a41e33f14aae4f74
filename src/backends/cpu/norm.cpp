#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

VECTORISED void normalise(const Norm& op, int64_t row, int64_t group) {
  const int64_t width = op.weight.cols;
  const float* in = op.in.row<float>(row) + group * width;
  const float* weight = op.weight.row<float>();
  const float offset = op.gain_offset;
  float* out = op.out.row<float>(row) + group * width;
  float sum = 0;
  if (op.layer_norm) {
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += in[i];
  }
  const float mean = sum / static_cast<float>(width);
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += (in[i] - mean) * (in[i] - mean);
  const float rstd = 1 / std::sqrt(squares / static_cast<float>(width) + op.epsilon);
  const float factor = rstd * op.scale;
  if (op.addend) {
    const float* addend = op.addend.row<float>(row) + group * width;
    const float of_sum = op.factor ? *op.factor.row<float>() : 1;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = (addend[i] + (in[i] - mean) * factor * (weight[i] + offset)) * of_sum;
  } else {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = (in[i] - mean) * factor * (weight[i] + offset);
  }
  if (op.bias) convert(out, op.bias.row<float>(), width, 1, true);
  if (op.stats) op.stats.row<NormStats>(row)[group] = {mean, rstd};
}

VECTORISED void add_parameter_gradients(const NormBackward& op, int64_t begin, int64_t end) {
  const int64_t width = op.weight.cols;
  float* d_weight = op.d_weight.row<float>();
  for (int64_t row = 0; row < op.in.rows; ++row) {
    for (int64_t group = 0; group < op.in.cols / width; ++group) {
      const NormStats stats = op.stats.row<NormStats>(row)[group];
      const float* in = op.in.row<float>(row) + group * width;
      const float* d_out = op.d_out.row<float>(row) + group * width;
      const float factor = stats.inverse_deviation * op.scale;
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) d_weight[i] += d_out[i] * (in[i] - stats.mean) * factor;
      if (op.d_bias) convert(op.d_bias.row<float>() + begin, d_out + begin, end - begin, 1, true);
    }
  }
}

VECTORISED void input_gradient(const NormBackward& op, int64_t row, int64_t group) {
  const int64_t width = op.weight.cols;
  const float mean = op.stats.row<NormStats>(row)[group].mean;
  const float rstd = op.stats.row<NormStats>(row)[group].inverse_deviation;
  const float* in = op.in.row<float>(row) + group * width;
  const float* d_out = op.d_out.row<float>(row) + group * width;
  const float* weight = op.weight.row<float>();
  const float offset = op.gain_offset;
  float* d_in = op.d_in.row<float>(row) + group * width;
  float sum = 0;
  float projection = 0;
#pragma omp simd reduction(+ : sum, projection)
  for (int64_t i = 0; i < width; ++i) {
    sum += d_out[i] * (weight[i] + offset);
    projection += d_out[i] * (weight[i] + offset) * (in[i] - mean) * rstd;
  }
  const float shift = op.layer_norm ? sum / static_cast<float>(width) : 0;
  const float slope = projection / static_cast<float>(width) * rstd;
  const float factor = rstd * op.scale;
  const bool add = op.add;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float before = d_in[i];
    d_in[i] = (add ? before : 0) + factor * (d_out[i] * (weight[i] + offset) - shift - (in[i] - mean) * slope);
  }
}

}  // namespace

void run(const Context& context, const Norm& op) {
  context.for_rows(op.in, [&op](int64_t row) {
    for (int64_t group = 0; group < op.in.cols / op.weight.cols; ++group) normalise(op, row, group);
    if (op.next_out) normalise(op.next(), row, 0);
  });
}

void run(const Context& context, const NormBackward& op) {
  if (op.d_weight) {
    context.pool.split(op.weight.cols, op.in.rows,
                       [&op](int64_t begin, int64_t end) { add_parameter_gradients(op, begin, end); });
  }
  context.for_rows(op.in, [&op](int64_t row) {
    for (int64_t group = 0; group < op.in.cols / op.weight.cols; ++group) input_gradient(op, row, group);
  });
}

}  // namespace onefit::cpu
