#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

using ByExpert = std::array<float, kMaxExperts>;
using ByChoice = std::array<float, kMaxTopK>;

void softmax_of(float* out, const float* logits, int64_t count) {
  const float top = largest(logits, count);
  float sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += out[i] = std::exp(logits[i] - top);
  for (int64_t i = 0; i < count; ++i) out[i] /= sum;
}

/// The weights of a token's choices, before the scales.
ByChoice chosen_probabilities(const Route& op, int64_t token) {
  const float* logits = op.logits.row<float>(token);
  const int32_t* choices = op.choices.row<int32_t>(token);
  ByExpert all;
  if (!op.renormalize) softmax_of(all.data(), logits, op.logits.cols);
  ByChoice chosen{};
  for (int64_t j = 0; j < op.choices.cols; ++j) chosen[j] = op.renormalize ? logits[choices[j]] : all[choices[j]];
  if (op.renormalize) softmax_of(chosen.data(), chosen.data(), op.choices.cols);
  return chosen;
}

float scale_of_expert(const Route& op, int expert) {
  return op.scale * (op.expert_scales ? op.expert_scales.row<float>()[expert] : 1);
}

void choose_experts(const Route& op, int64_t token) {
  const int64_t experts = op.logits.cols;
  const int64_t top_k = op.choices.cols;
  int32_t* choices = op.choices.row<int32_t>(token);
  if (op.replayed) {
    const int32_t* given = op.replayed.row<int32_t>(token);
    if (std::all_of(given, given + top_k, [experts](int32_t expert) { return expert >= 0 && expert < experts; })) {
      for (int64_t j = 0; j < top_k; ++j) choices[j] = given[j];
      return;
    }
  }
  const float* logits = op.logits.row<float>(token);
  const auto key = [logits](int expert) {
    return std::pair{std::isnan(logits[expert]) ? -INFINITY : -logits[expert], expert};
  };
  std::array<int32_t, kMaxExperts> order;
  std::iota(order.begin(), order.begin() + experts, 0);
  std::partial_sort_copy(order.begin(), order.begin() + experts, choices, choices + top_k,
                         [&key](int a, int b) { return key(a) < key(b); });
}

void route_backward(const RouteBackward& op, int64_t token) {
  const Route& forward = op.forward;
  const int64_t experts = forward.logits.cols;
  const int32_t* choices = forward.choices.row<int32_t>(token);
  ByChoice terms = chosen_probabilities(forward, token);
  const ByChoice chosen = terms;
  float sum = 0;
  for (int64_t j = 0; j < forward.choices.cols; ++j)
    sum += terms[j] *= op.d_weights.row<float>(token)[j] * scale_of_expert(forward, choices[j]);

  ByExpert all;
  softmax_of(all.data(), forward.logits.row<float>(token), experts);
  const int segment = op.d_probabilities ? *op.segments.row<int32_t>(token) : -1;
  const float* balancing = segment >= 0 ? op.d_probabilities.row<float>(segment) : nullptr;
  const float mean = (balancing != nullptr ? dot(all.data(), balancing, experts) : 0) + (forward.renormalize ? 0 : sum);
  float* d_logits = op.d_logits.row<float>(token);
  for (int64_t i = 0; i < experts; ++i) d_logits[i] = all[i] * ((balancing != nullptr ? balancing[i] : 0) - mean);
  for (int64_t j = 0; j < forward.choices.cols; ++j)
    d_logits[choices[j]] += terms[j] - (forward.renormalize ? chosen[j] * sum : 0);
}

}  // namespace

void run(const Context& context, const Route& op) {
  context.for_rows(op.logits, [&op](int64_t token) {
    choose_experts(op, token);
    const ByChoice chosen = chosen_probabilities(op, token);
    for (int64_t j = 0; j < op.choices.cols; ++j)
      op.weights.row<float>(token)[j] = chosen[j] * scale_of_expert(op, op.choices.row<int32_t>(token)[j]);
  });
}

void run(const Context& /*context*/, const CountRouting& op) {
  for (int64_t token = 0; token < op.logits.rows; ++token) {
    const int segment = *op.segments.row<int32_t>(token);
    if (segment < 0) continue;
    ByExpert all;
    softmax_of(all.data(), op.logits.row<float>(token), op.logits.cols);
    convert(op.stats.probabilities.row<float>(segment), all.data(), op.logits.cols, 1, true);
    for (int64_t j = 0; j < op.choices.cols; ++j)
      op.stats.picks.row<float>(segment)[op.choices.row<int32_t>(token)[j]] += 1;
  }
}

void run(const Context& context, const BalancingLoss& op) {
  run(context, Fill{op.d_probabilities});
  const int64_t experts = op.stats.picks.cols;
  for (int64_t segment = 0; segment < op.losses.rows; ++segment) {
    const int parent = op.parents ? *op.parents.row<int32_t>(segment) : -1;
    const auto pooled = [&](const Tensor& t, int64_t i) {
      return double{t.row<float>(segment)[i]} + (parent >= 0 ? t.row<float>(parent)[i] : 0);
    };
    double rows = 0;
    double products = 0;
    for (int64_t i = 0; i < experts; ++i) {
      rows += pooled(op.stats.probabilities, i);
      products += pooled(op.stats.probabilities, i) * pooled(op.stats.picks, i);
    }
    const double factor = rows == 0 ? 0 : static_cast<double>(experts) / (rows * rows);
    *op.losses.row<float>(segment) = static_cast<float>(factor * products);
    for (int64_t i = 0; i < experts; ++i) {
      const auto slope = static_cast<float>(*op.weights.row<float>(segment) * factor * pooled(op.stats.picks, i));
      op.d_probabilities.row<float>(segment)[i] += slope;
      if (parent >= 0) op.d_probabilities.row<float>(parent)[i] += slope;
    }
  }
}

void run(const Context& context, const RouteBackward& op) {
  const Route& forward = op.forward;
  for (int64_t token = 0; op.d_expert_scales && token < forward.logits.rows; ++token) {
    const ByChoice chosen = chosen_probabilities(forward, token);
    for (int64_t j = 0; j < forward.choices.cols; ++j) {
      op.d_expert_scales.row<float>()[forward.choices.row<int32_t>(token)[j]] +=
          op.d_weights.row<float>(token)[j] * forward.scale * chosen[j];
    }
  }
  context.for_rows(op.d_logits, [&op](int64_t token) { route_backward(op, token); });
}

void run(const Context& context, const FusedRouter& op) {
  const Tensor scratch{context.workspace.data(), DType::f32, 1, op.in.cols, op.in.cols};
  for (int64_t token = 0; token < op.in.rows; ++token) {
    const Tensor in = op.in.row_range(token, 1);
    const Tensor normed = op.normed ? op.normed.row_range(token, 1) : scratch;
    if (op.norm_weight) {
      run(context,
          Norm{
              .out = normed, .in = in, .weight = op.norm_weight, .epsilon = op.epsilon, .gain_offset = op.gain_offset});
    } else {
      run(context, Copy{normed, in});
    }
    // One row needs no workspace.
    run(context, MatMul{.out = op.route.logits.row_range(token, 1), .a = normed, .b = op.weight, .bias = op.bias});
  }
  run(context, op.route);
}

}  // namespace onefit::cpu
