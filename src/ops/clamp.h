// Clamping activations to bounds that a checkpoint holds.
#pragma once

#include "ops/op_info.h"

namespace onefit {

/// out = min(max(in, low), high). `out` may be `in`.
struct Clamp {
  Tensor out;   ///< [rows, cols]
  Tensor in;    ///< [rows, cols]
  Tensor low;   ///< fp32 [1, 1]
  Tensor high;  ///< fp32 [1, 1]
};

/// Zeroes `d_out` where the input lay outside the bounds, which makes it the input's gradient.
struct ClampBackward {
  Tensor d_out;  ///< [rows, cols]
  Clamp forward;
};

OpInfo op_info(const Clamp& op, const Target& target);
OpInfo op_info(const ClampBackward& op, const Target& target);

}  // namespace onefit
