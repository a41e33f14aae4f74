// The gradient norm and AdamW.
#pragma once

#include "ops/formulas.h"
#include "ops/op_info.h"

namespace onefit {

/// total += the sum of squares of `in`.
struct SumSquares {
  Tensor total;  ///< fp32 [1, 1]
  Tensor in;     ///< fp32, any shape, contiguous
};

/// Clips by the gradient norm, updates, and clears `grad`. If that norm is not finite it only clears. All are
/// contiguous.
struct AdamW {
  Tensor value;        ///< [rows, cols]: fp32, or 16 bits with `low`
  Tensor low;          ///< i16 [rows, cols]: the low bits of each `SplitFloat` master weight
  Tensor grad;         ///< fp32 [rows, cols]
  Tensor mean;         ///< [rows, cols]: fp32, or u8 with `codebooks`
  Tensor variance;     ///< [rows, cols], likewise
  Tensor sum_squares;  ///< fp32 [1, 1]: the square of the gradient norm
  AdamSettings settings;
  /// For u8 moments: a moment is its code's codebook entry times the scale of its block of `kNestedBlock`. Zeroed codes
  /// and scales are moments of zero.
  Tensor mean_scales{};      ///< fp32 [1, blocks]
  Tensor variance_scales{};  ///< fp32 [1, blocks]
  Tensor codebooks{};        ///< fp32 [2, 256]: of the mean, then of the variance
  bool keeps_grad = false;   ///< It need not be cleared.
};

OpInfo op_info(const SumSquares& op, const Target& target);
OpInfo op_info(const AdamW& op, const Target& target);

}  // namespace onefit
