// LFM2's gated short convolution: causal, depthwise, and a few taps wide.
#pragma once

#include "ops/op_info.h"
#include "ops/paged_state.h"

namespace onefit {

/// out = C * (conv(B * x) + bias), where the last tap is the row's own. What precedes a segment comes from its parent,
/// or from the state, which holds the last taps - 1 rows of B * x, oldest first. Before position 0 all is zero.
struct ShortConv {
  Tensor out;          ///< [rows, channels]
  Tensor in;           ///< [rows, 3 x channels]: B, C and x
  Tensor weight;       ///< [channels, taps], contiguous
  Tensor bias;         ///< [1, channels], optional
  Tensor positions;    ///< i32 [rows, 1]
  Tensor starts{};     ///< i32 [segments + 1, 1]. Absent makes each row a segment.
  Tensor parents{};    ///< i32 [segments, 1], optional: -1, or a segment that the children follow directly
  PagedState state{};  ///< Optional.
};

/// For a forward op with no state, whose `out` is not read. A parent's rows get the sum over its children.
struct ShortConvBackward {
  Tensor d_in;      ///< [rows, 3 x channels], optional; apart from `forward.in`
  Tensor d_weight;  ///< fp32 [channels, taps], optional; accumulates
  Tensor d_bias;    ///< fp32 [1, channels], optional, with `d_weight`; accumulates
  Tensor d_out;     ///< [rows, channels]
  ShortConv forward;
};

OpInfo op_info(const ShortConv& op, const Target& target);
OpInfo op_info(const ShortConvBackward& op, const Target& target);

}  // namespace onefit
