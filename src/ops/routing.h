// The router of a mixture of experts: its choices, their gradient, and the balancing loss.
#pragma once

#include "ops/op_info.h"

namespace onefit {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 32;

/// Each token's top-k experts, likeliest first and among equals the lower first, and their weights:
///
///   weight = scale * expert_scales[expert] * softmax(logits)[expert]
///
/// With `renormalize` the softmax is over the chosen experts alone, which is also top-k and then softmax.
struct Route {
  Tensor choices;  ///< i32 [tokens, k], contiguous
  Tensor weights;  ///< fp32 [tokens, k], contiguous
  Tensor logits;   ///< [tokens, experts]
  bool renormalize = false;
  Tensor expert_scales{};  ///< [1, experts] in fp32 or the logits' dtype, optional
  float scale = 1;
  /// i32 [tokens, k], optional, and may be `choices`: a token takes these experts, unless its first is negative.
  Tensor replayed{};
};

/// Where the balancing loss is taken: a segment is a run of a sequence's tokens, as in attention.
struct RoutingStats {
  Tensor picks;          ///< fp32 [segments, experts], contiguous: how often each expert was chosen, so its load
  Tensor probabilities;  ///< fp32 [segments, experts], contiguous: the sums of softmax(logits)
};

/// Adds one layer's tokens to `stats`.
struct CountRouting {
  RoutingStats stats;
  Tensor logits;    ///< [tokens, experts]
  Tensor choices;   ///< i32 [tokens, k], contiguous
  Tensor segments;  ///< i32 [tokens, 1]: each token's, or -1 for one that does not count
};

/// For each segment, over the n rows that it and its parent have in all layers:
///
///   loss = experts * sum over experts of (picks / n) * (probabilities / n)
struct BalancingLoss {
  Tensor losses;           ///< fp32 [segments, 1]
  Tensor d_probabilities;  ///< fp32 [segments, experts], contiguous: the gradient of the sum of weights * losses
  RoutingStats stats;
  Tensor weights;    ///< fp32 [segments, 1]. Zero for a parent that is no sequence of its own.
  Tensor parents{};  ///< i32 [segments, 1], optional: the segment that comes before it in its sequence, or -1
};

/// It reads the choices of `forward`, and not its weights.
struct RouteBackward {
  Tensor d_logits;   ///< [tokens, experts]. It may be `forward.logits`.
  Tensor d_weights;  ///< fp32 [tokens, k], contiguous
  Route forward;
  Tensor d_expert_scales{};  ///< fp32 [1, experts], optional, added to
  Tensor d_probabilities{};  ///< From `BalancingLoss`, optional
  Tensor segments{};         ///< With it, as in `CountRouting`.
};

/// The router in one launch, for decoding. It writes `route.logits` too.
///
///   normed = RMSNorm(in);  logits = normed · weightᵀ + bias;  route
struct FusedRouter {
  Route route;
  Tensor normed;         ///< [tokens, hidden], optional. It is not `in`.
  Tensor in;             ///< [tokens, hidden], in the compute dtype or fp32
  Tensor weight;         ///< [experts, hidden]
  Tensor norm_weight{};  ///< [1, hidden]. Without it there is no norm.
  Tensor bias{};         ///< [1, experts], optional
  float epsilon = 0;
  float gain_offset = 0;

  static constexpr int64_t kMaxTokens = 32;
};

OpInfo op_info(const Route& op, const Target& target);
OpInfo op_info(const CountRouting& op, const Target& target);
OpInfo op_info(const BalancingLoss& op, const Target& target);
OpInfo op_info(const RouteBackward& op, const Target& target);
OpInfo op_info(const FusedRouter& op, const Target& target);

}  // namespace onefit
