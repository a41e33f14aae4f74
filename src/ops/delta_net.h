// Gated DeltaNet, the linear attention of Qwen3.5: all that lies between its input and output projections.
#pragma once

#include "ops/attention.h"
#include "ops/paged_state.h"

namespace onefit {

/// The heads, and the columns of a projected row: all q, all k, all v, z, b and a. The convolution's channels are those
/// of q, k and v. Value head j reads the q and k of key head j / `group()`.
struct DeltaHeads {
  int key = 0;
  int value = 0;
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  ///< Of the convolution.

  ONEFIT_SHARED int group() const { return value / key; }
  ONEFIT_SHARED int key_cols() const { return key * key_dim; }
  ONEFIT_SHARED int value_cols() const { return value * value_dim; }
  ONEFIT_SHARED int channels() const { return 2 * key_cols() + value_cols(); }

  ONEFIT_SHARED int q_col(int key_head) const { return key_head * key_dim; }
  ONEFIT_SHARED int k_col(int key_head) const { return key_cols() + key_head * key_dim; }
  ONEFIT_SHARED int v_col(int head) const { return 2 * key_cols() + head * value_dim; }
  ONEFIT_SHARED int z_col(int head) const { return channels() + head * value_dim; }
  ONEFIT_SHARED int b_col(int head) const { return z_col(value) + head; }
  ONEFIT_SHARED int a_col(int head) const { return b_col(value) + head; }
  ONEFIT_SHARED int projected_cols() const { return a_col(value); }

  /// A sequence's state is fp32 [value heads x value size, key size], and then the convolution's last inputs, in the
  /// compute dtype: [taps, channels], with position p in row p % taps. A step thus overwrites no input that it reads.
  ONEFIT_SHARED int64_t state_floats() const { return int64_t{value_cols()} * key_dim; }
  ONEFIT_SHARED int64_t tail_elements() const { return int64_t{taps} * channels(); }
};

/// Both parts of that state, and each page, are aligned to this many bytes.
constexpr int64_t kDeltaStateAlignment = 512;

/// The parameters or, all in fp32 and each optional, their gradients.
struct DeltaNetWeights {
  Tensor filter;   ///< [channels, taps], contiguous; the last tap is the row's own
  Tensor a_log;    ///< fp32 [1, value heads]
  Tensor dt_bias;  ///< fp32 [1, value heads]
  Tensor norm;     ///< [1, value size]
};

/// For each value head, with S of [key size, value size] and each token in turn:
///
///   q, k, v = SiLU(conv(q, k, v)), and q and k are L2-normalised
///   S = exp(g) S, where g = -exp(a_log) softplus(a + dt_bias)
///   S += k (sigmoid(b) (v - Sᵀ k))ᵀ                                    the delta rule
///   out = RMSNorm(Sᵀ q / sqrt(key size)) * SiLU(z)
///
/// A segment starts from its parent's end, or from the paged state, or from zero.
struct GatedDeltaNet {
  Tensor out;      ///< [rows, value heads x value size]
  Tensor readout;  ///< Like `out`, and may be it: Sᵀ q for the backward pass, in a format of the kernel's own.
  Tensor in;       ///< [rows, projected columns]
  DeltaNetWeights weights;
  DeltaHeads heads;
  float epsilon = 0;    ///< Of the RMSNorm.
  Sequences sequences;  ///< With no `starts` each row is a segment: a decoding step, which needs `state`.
  PagedState state{};   ///< Optional, and not with parents.
  Tensor positions{};   ///< i32 [rows, 1], with `state`, which is not read at position 0

  int64_t segments() const { return sequences.starts ? sequences.count() : in.rows; }
};

/// For a forward op with no state, whose `out` is not read. A parent's rows get the sum over its children.
struct GatedDeltaNetBackward {
  Tensor d_in;                ///< [rows, projected columns], apart from `forward.in`
  DeltaNetWeights d_weights;  ///< They accumulate.
  Tensor d_out;               ///< [rows, value heads x value size], which is left undefined
  GatedDeltaNet forward;
};

OpInfo op_info(const GatedDeltaNet& op, const Target& target);
OpInfo op_info(const GatedDeltaNetBackward& op, const Target& target);

}  // namespace onefit
