#include "ops/int4.h"

#include "ops/int4_codes.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

/// Whether the words hold so many rows and columns.
bool holds(const Nibbles& in, int64_t rows, int64_t cols) {
  const int64_t word_rows = in.layout.packs_rows ? ceil_div(in.first_row + rows, 8) : in.first_row + rows;
  const int64_t word_cols = in.layout.packs_rows ? cols : ceil_div(cols, 8);
  return in.layout.is_transposed ? is(in.words, DType::i32, word_cols, word_rows)
                                 : is(in.words, DType::i32, word_rows, word_cols);
}

bool has_whole_words(int64_t cols, int64_t group) { return cols % 8 == 0 && group > 0 && group % 8 == 0; }

}  // namespace

bool Int4Matrix::is_valid() const {
  const auto absent_or_by_column = [this](const Tensor& t) { return !t || is(t, DType::i32, 1, cols); };
  return has_whole_words(cols, group) && is_dense(codes, DType::i32, rows, cols / 8) &&
         is_dense(scales, DType::i32, rows, groups ? scales.cols : ceil_div(cols, group)) &&
         absent_or_by_column(order) && absent_or_by_column(positions) && absent_or_by_column(groups) &&
         !order == !positions && (!order || !groups);
}

Int4View::Int4View(const Int4Matrix& matrix)
    : codes(matrix.codes.row<uint32_t>()),
      scales(matrix.scales.row<uint32_t>()),
      positions(matrix.positions.row<int32_t>()),
      groups(matrix.groups.row<int32_t>()),
      row_words(static_cast<int>(matrix.codes.cols)),
      row_scales(static_cast<int>(matrix.scales.cols)),
      group(static_cast<int>(matrix.group)) {}

OpInfo op_info(const Int4PackCodes& op, const Target& /*target*/) {
  const int64_t cols = 8 * op.out.cols;
  const bool valid =
      op.out.dtype == DType::i32 && holds(op.in, op.out.rows, cols) && (!op.order || is(op.order, DType::i32, 1, cols));
  return {valid, kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Int4PackScales& op, const Target& /*target*/) {
  const bool fits = op.is_transposed ? is(op.out, DType::i32, op.in.cols, op.in.rows)
                                     : is(op.out, DType::i32, op.in.rows, op.in.cols);
  return {fits && is_float(op.in.dtype), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Int4PackZeros& op, const Target& /*target*/) {
  return {op.out.dtype == DType::i32 && holds(op.in, op.out.rows, op.out.cols), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Int4Quantize& op, const Target& /*target*/) {
  const bool valid = has_whole_words(op.in.cols, op.group) && is_float(op.in.dtype) &&
                     is(op.codes, DType::i32, op.in.rows, op.in.cols / 8) &&
                     is(op.scales, DType::i32, op.in.rows, ceil_div(op.in.cols, op.group));
  return {valid, kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Int4Dequantize& op, const Target& /*target*/) {
  const bool valid = op.in.is_valid() && op.out.cols == op.in.cols && op.first_row + op.out.rows <= op.in.rows &&
                     is_float(op.out.dtype);
  return {valid, kNoWorkspace, {op.out.bytes() + op.out.count() / 2}};
}

}  // namespace onefit
