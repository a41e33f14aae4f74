// Elementwise ops, activations and reductions over rows.
#pragma once

#include "ops/formulas.h"
#include "ops/op_info.h"

namespace onefit {

/// out += the sum of the rows of `in`, or of in * times.
struct SumRows {
  Tensor out;      ///< fp32 [1, cols]
  Tensor in;       ///< [rows, cols]
  Tensor times{};  ///< [rows, cols], optional
};

/// out[0][i] = the sum of the squares of in[i].
struct SquareRows {
  Tensor out;  ///< fp32 [1, rows]
  Tensor in;   ///< fp32 [rows, cols]
};

/// out = in ^ exponent. Zero stays zero.
struct Power {
  Tensor out;  ///< fp32 [rows, cols]
  Tensor in;   ///< fp32 [rows, cols]
  float exponent = 1;
};

/// out = in * factors + addend + bias. `out` may be `in` or `addend`.
struct Multiply {
  Tensor out;       ///< [rows, cols]
  Tensor in;        ///< [rows, cols]
  Tensor factors;   ///< fp32 [1, cols] or [rows, 1]
  Tensor addend{};  ///< [rows, cols], optional
  Tensor bias{};    ///< [1, cols], optional

  bool by_row() const { return factors.cols != in.cols; }
};

/// out = in / (1 - rate) where kept and 0 elsewhere, or += with `add`. The mask depends on `key` and the row's key.
struct Dropout {
  Tensor out;       ///< [rows, cols]
  Tensor in;        ///< [rows, cols]
  Tensor row_keys;  ///< i32 [rows, 1]
  uint64_t key = 0;
  float rate = 0;
  bool add = false;
  int64_t first_col = 0;  ///< Where `in` starts in a wider matrix.
};

/// out = scale * f(in), where a gated `in` is [gate, up] and gives f(gate) * up.
struct Activate {
  Tensor out;  ///< [rows, cols]
  Tensor in;   ///< [rows, cols], or [rows, 2 x cols] if gated
  Activation function = Activation::silu;
  float scale = 1;

  bool gated() const { return in.cols == 2 * out.cols; }
};

/// Replaces `in` with its gradient.
struct ActivateBackward {
  Tensor in;     ///< [rows, cols], or [rows, 2 x cols] if gated
  Tensor d_out;  ///< [rows, cols]
  Activation function = Activation::silu;
  float scale = 1;

  bool gated() const { return in.cols == 2 * d_out.cols; }
};

OpInfo op_info(const SumRows& op, const Target& target);
OpInfo op_info(const SquareRows& op, const Target& target);
OpInfo op_info(const Power& op, const Target& target);
OpInfo op_info(const Multiply& op, const Target& target);
OpInfo op_info(const Dropout& op, const Target& target);
OpInfo op_info(const Activate& op, const Target& target);
OpInfo op_info(const ActivateBackward& op, const Target& target);

/// The most blocks that share a sum of squares on a GPU.
constexpr int64_t kSumParts = 1024;

}  // namespace onefit
