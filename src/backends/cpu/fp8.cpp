// FP8: quantising, dequantising, and the plain twin of the GPU's GEMM. Models on the CPU do not round activations.
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "base/e4m3.h"

namespace onefit::cpu {
namespace {

template <class T>
VECTORISED void widen_codes(T* out, const uint8_t* codes, int64_t count, float scale) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) store(out[i], widen_e4m3(codes[i]) * scale);
}

template <class T>
void widen_row(T* out, const Fp8Matrix& in, int64_t row) {
  const float* scales = in.scales.row<float>(row / in.block_rows);
  for (int64_t col = 0; col < in.cols; col += in.block_cols) {
    widen_codes(out + col, in.codes.row<uint8_t>(row) + col, std::min(in.block_cols, in.cols - col),
                scales[col / in.block_cols]);
  }
}

template <class T>
VECTORISED float largest_size(const T* in, int64_t count) {
  float amax = 0;
#pragma omp simd reduction(max : amax)
  for (int64_t i = 0; i < count; ++i) amax = std::max(amax, std::abs(widen(in[i])));
  return amax;
}

template <class T>
VECTORISED void round_to_codes(uint8_t* codes, const T* in, int64_t count, float factor) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) codes[i] = round_to_e4m3(widen(in[i]) * factor);
}

template <class T>
void quantize_block(const Fp8Quantize& op, int64_t block) {
  const Fp8Matrix& out = op.out;
  const int64_t first = block / out.scales.cols * out.block_rows;
  const int64_t end = std::min(first + out.block_rows, out.rows);
  const int64_t col = block % out.scales.cols * out.block_cols;
  const int64_t cols = std::min(out.block_cols, out.cols - col);
  float amax = 0;
  for (int64_t row = first; row < end; ++row) amax = std::max(amax, largest_size(op.in.row<T>(row) + col, cols));
  const float scale = out.scales.row<float>()[block] = fp8_block_scale(amax);
  for (int64_t row = first; row < end; ++row)
    round_to_codes(out.codes.row<uint8_t>(row) + col, op.in.row<T>(row) + col, cols, 1 / scale);
}

/// Gives the numbers the values that they have in FP8, with a scale for each group.
void round_in_groups(float* x, int64_t count) {
  std::array<uint8_t, kFp8Block> codes{};
  for (int64_t first = 0; first < count; first += kFp8Block) {
    const int64_t size = std::min<int64_t>(kFp8Block, count - first);
    const float scale = e4m3_scale(largest_size(x + first, size));
    round_to_codes(codes.data(), x + first, size, 1 / scale);
    widen_codes(x + first, codes.data(), size, scale);
  }
}

/// Calls `body(slice, row in it, row in the stack)`.
template <class Body>
void for_weight_rows(const Fp8MatMul& op, const Body& body) {
  for (int64_t stacked = 0; const Fp8Matrix& slice : op.weights) {
    for (int64_t row = 0; row < slice.rows; ++row) body(slice, row, stacked++);
  }
}

/// out += x · weightsᵀ, for one row. `x` is overwritten.
void add_nt(float* out, float* x, float* weights, const Fp8MatMul& op) {
  round_in_groups(x, op.gemm.k());
  for_weight_rows(op, [&](const Fp8Matrix& slice, int64_t row, int64_t col) {
    widen_row(weights, slice, row);
    out[col] += dot(x, weights, slice.cols);
  });
}

/// out += x · weights, likewise.
void add_nn(float* out, float* x, const Fp8MatMul& op) {
  const bool folds_scales = op.weights[0].has_row_scales();
  for_weight_rows(op, [&](const Fp8Matrix& slice, int64_t row, int64_t k) {
    if (folds_scales) x[k] *= *slice.scales.row<float>(row);
  });
  round_in_groups(x, op.gemm.k());
  for_weight_rows(op, [&](const Fp8Matrix& slice, int64_t row, int64_t k) {
    const float* scales = slice.scales.row<float>(row / slice.block_rows);
    for (int64_t col = 0; col < slice.cols; ++col)
      out[col] += x[k] * widen_e4m3(slice.codes.row<uint8_t>(row)[col]) * (folds_scales ? 1 : scales[col / kFp8Block]);
  });
}

}  // namespace

RowReader row_reader(const Fp8Matrix& matrix) {
  return [matrix](float* out, int64_t row) { widen_row(out, matrix, row); };
}

void run(const Context& context, const Fp8Quantize& op) {
  with_element(op.in.dtype, [&]<class T>(T) {
    context.pool.split(op.out.scales.count(), op.out.block_rows * op.out.block_cols, [&op](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) quantize_block<T>(op, block);
    });
  });
}

void run(const Context& context, const Fp8Dequantize& op) {
  with_element(op.out.dtype, [&]<class T>(T) {
    context.for_rows(op.out, [&op](int64_t row) { widen_row(op.out.row<T>(row), op.in, op.first_row + row); });
  });
}

void run(const Context& context, const Fp8MatMul& op) {
  const MatMul& gemm = op.gemm;
  context.pool.run(gemm.out.rows, [&](int64_t row, int thread) {
    auto* out = gemm.out.row<float>(row);
    for (int64_t col = 0; col < gemm.out.cols; ++col)
      out[col] = (gemm.addend ? gemm.addend.row<float>(row)[col] : 0) + (gemm.bias ? gemm.bias.row<float>()[col] : 0);
    float* x = context.scratch(thread);
    std::copy_n(gemm.a.row<float>(row), gemm.k(), x);
    gemm.form == Form::nt ? add_nt(out, x, x + gemm.k(), op) : add_nn(out, x, op);
  });
  if (op.ranks) run(context, MatMul{gemm.out, op.ranks, op.lora, gemm.form, gemm.out});
  if (op.epilogue) std::visit([&context](const auto& next) { run(context, next); }, *op.epilogue);
}

}  // namespace onefit::cpu
