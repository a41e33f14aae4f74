#include "ops/fp8.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

bool Fp8Matrix::is_valid() const {
  return block_rows > 0 && block_cols > 0 && is_dense(codes, DType::e4m3, rows, cols) &&
         is_dense(scales, DType::f32, ceil_div(rows, block_rows), ceil_div(cols, block_cols));
}

Fp8Matrix Fp8Matrix::row_range(int64_t first, int64_t size) const {
  expect(first % block_rows == 0, "rows that start a block");
  return {.rows = size,
          .cols = cols,
          .block_rows = block_rows,
          .block_cols = block_cols,
          .codes = codes.row_range(first, size),
          .scales = scales.row_range(first / block_rows, ceil_div(size, block_rows))};
}

OpInfo op_info(const Fp8Quantize& op, const Target& /*target*/) {
  return {op.out.is_valid() && same_shape(op.out.codes, op.in) && is_float(op.in.dtype), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Fp8Dequantize& op, const Target& /*target*/) {
  const bool valid = op.in.is_valid() && op.out.cols == op.in.cols && op.first_row + op.out.rows <= op.in.rows &&
                     is_float(op.out.dtype);
  return {valid, kNoWorkspace, {op.out.bytes() + op.out.count()}};
}

}  // namespace onefit
