// RoPE, and writing the KV cache.
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

VECTORISED void rotate_row(const Rope& op, int64_t row) {
  const int64_t half = op.frequencies.cols;
  std::array<float, kMaxHeadDim / 2> cos;
  std::array<float, kMaxHeadDim / 2> sin;
  for (int i = 0; i < half; ++i) {
    const float angle = rope_angle(op, row, i) * (op.inverse ? -1.F : 1.F);
    cos[i] = op.amplitude * std::cos(angle);
    sin[i] = op.amplitude * std::sin(angle);
  }
  float* out = op.out.row<float>(row);
  for (const Tensor* part : {&op.q, &op.k}) {
    for (int64_t col = 0; col < part->cols; col += op.heads.dim, out += op.heads.dim) {
      const float* in = part->row<float>(row) + col;
#pragma omp simd
      for (int i = 0; i < half; ++i) {
        const float x = in[i];
        const float y = in[half + i];
        out[i] = x * cos[i] - y * sin[i];
        out[half + i] = y * cos[i] + x * sin[i];
      }
      if (out != in) std::copy(in + 2 * half, in + op.heads.dim, out + 2 * half);
    }
  }
  if (out != op.v.row<float>(row)) std::copy_n(op.v.row<float>(row), op.v.cols, out);
}

}  // namespace

void run(const Context& context, const Rope& op) {
  context.for_rows(op.out, [&op](int64_t row) {
    rotate_row(op, row);
    const int32_t slot = op.cache ? *op.slots.row<int32_t>(row) : -1;
    const float* from = op.out.row<float>(row) + op.q.cols;
    for (int head = 0; slot >= 0 && head < 2 * op.heads.kv; ++head, from += op.heads.dim) {
      write_cached(op.cache, op.heads, slot, head, from);
    }
  });
}

}  // namespace onefit::cpu
