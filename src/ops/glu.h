// Gated linear units whose gate is a tensor of its own.
#pragma once

#include <optional>

#include "ops/formulas.h"
#include "ops/op_info.h"

namespace onefit {

/// out = in * f(gate_scale * gate). `out` may be `in`, or a `gate` that has no gaps.
struct Glu {
  Tensor out;   ///< [rows, cols]
  Tensor in;    ///< [rows, cols]
  Tensor gate;  ///< [rows, cols], or [rows, 2 x cols] with `interleave`
  /// If this is not zero, `gate` has runs of so many columns, and the gates are the second, the fourth and so on.
  int interleave = 0;
  std::optional<Activation> activation{};  ///< f. Without one it is the sigmoid.
  float gate_scale = 1;
};

/// Replaces the gates with their gradient.
struct GluBackward {
  Tensor d_in;   ///< [rows, cols]. It may be `d_out` or `forward.in`.
  Tensor d_out;  ///< [rows, cols]
  Glu forward;
};

ONEFIT_SHARED int gate_col(int col, int interleave) {
  return interleave == 0 ? col : col + (col / interleave + 1) * interleave;
}

/// f(x) and its slope. The template's `kActivates` is whether there is an activation.
template <bool kActivates, Activation kFunction, class Sigmoid>
ONEFIT_SHARED Gate glu_gate(float x, const Sigmoid& sigmoid) {
  if constexpr (kActivates) {
    const Gate gate = gate_of<kFunction>(x, sigmoid);
    return {x * gate.factor, gate.slope};
  }
  const float factor = sigmoid(x);
  return {factor, factor * (1 - factor)};
}

/// Calls `body.operator()<kActivates, kFunction>()`.
template <class Body>
void with_glu_function(const Glu& op, const Body& body) {
  if (!op.activation) return body.template operator()<false, Activation::silu>();
  with_activation(*op.activation, [&]<Activation kFunction>() { body.template operator()<true, kFunction>(); });
}

OpInfo op_info(const Glu& op, const Target& target);
OpInfo op_info(const GluBackward& op, const Target& target);

}  // namespace onefit
