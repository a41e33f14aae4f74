// RMSNorm and LayerNorm.
#pragma once

#include "ops/op_info.h"

namespace onefit {

/// Normalises each group of `width` columns. `layer_norm` is LayerNorm, otherwise RMSNorm. `out` may be `in`,
/// and `in` may be fp32 whatever the others are.
struct Norm {
  Tensor out;     ///< [rows, groups x width]
  Tensor in;      ///< [rows, groups x width]
  Tensor weight;  ///< [1, width]
  Tensor bias;    ///< [1, width], optional
  Tensor stats;   ///< fp32 [rows, 2 x groups], an optional output: a `NormStats` for each group
  float epsilon = 0;
  bool layer_norm = false;
  float gain_offset = 0;  ///< Added to each weight.
  float scale = 1;        ///< Multiplies the output before it is rounded. Not with a bias.
  /// [rows, groups x width], optional: added to the output, and may be `out`. Both may then be fp32, if `in` is not.
  Tensor addend{};
  Tensor factor{};  ///< fp32 [1, 1], optional, with `addend`: multiplies the sum.
  /// Optional, with `addend`, one group and one dtype: the output and the weight of `next()`.
  Tensor next_out{}, next_weight{};

  /// A second RMSNorm, of the rounded sum.
  Norm next() const { return {next_out, out, next_weight, {}, {}, epsilon, false, gain_offset}; }
};

/// d_in = the gradient, or += with `add`; `d_in` may be `d_out` or `in`. `d_weight` and `d_bias` accumulate.
struct NormBackward {
  Tensor d_in;      ///< [rows, groups x width]
  Tensor d_weight;  ///< fp32 [1, width], optional
  Tensor d_bias;    ///< fp32 [1, width], optional, with `d_weight`
  Tensor d_out;     ///< [rows, groups x width]
  Tensor in;        ///< [rows, groups x width]
  Tensor weight;    ///< [1, width]
  Tensor stats;     ///< fp32 [rows, 2 x groups], from the forward pass
  bool layer_norm = false;
  bool add = false;
  float gain_offset = 0;
  float scale = 1;
};

OpInfo op_info(const Norm& op, const Target& target);
OpInfo op_info(const NormBackward& op, const Target& target);

}  // namespace onefit
