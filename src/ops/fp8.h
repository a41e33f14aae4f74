// Matrices in FP8, and quantising to and from them.
#pragma once

#include "ops/op_info.h"

namespace onefit {

/// The side of the blocks that GEMMs take, and the columns of a token's activations that share a scale.
constexpr int kFp8Block = 128;

/// Each element is its code times the scale of its block. Row scales have blocks of [1, cols].
struct Fp8Matrix {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t block_rows = 1;
  int64_t block_cols = 1;
  Tensor codes;   ///< e4m3 [rows, cols]
  Tensor scales;  ///< fp32 [rows / block_rows, cols / block_cols], both rounded up

  bool has_row_scales() const { return block_rows == 1 && block_cols >= cols; }
  bool is_valid() const;

  /// `first` is a multiple of `block_rows`.
  Fp8Matrix row_range(int64_t first, int64_t size) const;
};

/// The scales are powers of two, so that the values are exact in bf16, and hardly depend on which columns of a row a
/// shard has.
struct Fp8Quantize {
  Fp8Matrix out;
  Tensor in;  ///< [out.rows, out.cols], in any floating dtype
};

/// out = the rows of `in` from `first_row` on.
struct Fp8Dequantize {
  Tensor out;  ///< [rows, in.cols]
  Fp8Matrix in;
  int64_t first_row = 0;
};

/// The least power of two that brings a block whose largest size is `amax` within the codes' range.
ONEFIT_SHARED float fp8_block_scale(float amax) {
  // 448 is 1.75 * 2^8.
  const uint32_t exponent = (same_bits<uint32_t>(amax > 0x1p-100F ? amax : 0x1p-100F) + 0x1FFFFFU) >> 23;
  return same_bits<float>((exponent - 8) << 23);
}

OpInfo op_info(const Fp8Quantize& op, const Target& target);
OpInfo op_info(const Fp8Dequantize& op, const Target& target);

}  // namespace onefit
