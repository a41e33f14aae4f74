#include "ops/bnb4.h"

#include <bit>

#include "ops/bnb4_codes.h"
#include "ops/elementwise.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_codes(const Tensor& codes, const Tensor& codebook, int64_t count, int block) {
  return is(codes, DType::u8, 1, ceil_div(count, 2)) && is(codebook, DType::f32, 1, 16) && block >= 32 &&
         std::has_single_bit(static_cast<unsigned>(block));
}

bool valid_scales(const Bnb4Matrix& matrix, const Tensor& scales) {
  return matrix.is_valid() && matrix.nested_scales && is(scales, DType::f32, 1, matrix.blocks());
}

}  // namespace

bool Bnb4Matrix::is_valid() const {
  return valid_codes(codes, codebook, rows * cols, block) &&
         is(scales, nested_scales ? DType::u8 : DType::f32, 1, blocks()) &&
         (!nested_scales || (is(nested_scales, DType::f32, 1, ceil_div(blocks(), kNestedBlock)) &&
                             is(nested_codebook, DType::f32, 1, 256) && is(offset, DType::f32, 1, 1)));
}

Bnb4View::Bnb4View(const Bnb4Matrix& matrix)
    : codes(matrix.codes.row<uint8_t>()),
      scale_codes(matrix.scales.row<uint8_t>()),
      codebook(matrix.codebook.row<float>()),
      scales(matrix.scales.row<float>()),
      nested_codebook(matrix.nested_codebook.row<float>()),
      nested_scales(matrix.nested_scales.row<float>()),
      offset(matrix.offset.row<float>()),
      block_shift(std::countr_zero(static_cast<unsigned>(matrix.block))) {}

OpInfo op_info(const Bnb4Quantize& op, const Target& /*target*/) {
  const bool valid = valid_codes(op.codes, op.codebook, op.in.count(), op.block) && op.in.contiguous() &&
                     is_float(op.in.dtype) && is(op.scales, DType::f32, 1, ceil_div(op.in.count(), op.block));
  return {valid, kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Bnb4QuantizeScales& op, const Target& target) {
  return {valid_scales(op.out, op.scales), target.is_gpu() ? kSumParts * int64_t{sizeof(double)} : 0, kLaunchOnly};
}

OpInfo op_info(const Bnb4DequantizeScales& op, const Target& /*target*/) {
  return {valid_scales(op.in, op.scales), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const Bnb4Dequantize& op, const Target& /*target*/) {
  const bool valid = op.in.is_valid() && op.out.cols == op.in.cols && op.first_row + op.out.rows <= op.in.rows &&
                     is_float(op.out.dtype);
  return {valid, kNoWorkspace, {op.out.bytes() + op.out.count() / 2}};
}

}  // namespace onefit
