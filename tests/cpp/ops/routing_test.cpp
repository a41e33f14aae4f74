#include <array>
#include <numeric>

#include "formulas.h"

namespace onefit::test {
namespace {

Table softmax_rows(Table x) {
  for (int64_t i = 0; i < x.rows; ++i) {
    double sum = 0;
    for (int64_t j = 0; j < x.cols; ++j) sum += x(i, j) = std::exp(x(i, j));
    for (int64_t j = 0; j < x.cols; ++j) x(i, j) /= sum;
  }
  return x;
}

std::vector<int> top_experts(const Table& logits, int top_k) {
  std::vector<int> choices;
  for (int64_t token = 0; token < logits.rows; ++token) {
    std::vector<int> order(logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits(token, a) > logits(token, b); });
    choices.insert(choices.end(), order.begin(), order.begin() + top_k);
  }
  return choices;
}

Table routing_weights(const Route& op, const Table& logits, const Table& scales, const std::vector<int>& choices) {
  const int64_t top_k = op.choices.cols;
  const Table all = softmax_rows(logits);
  return {logits.rows, top_k, [&](int64_t i, int64_t j) {
            double sum = 0;
            for (int64_t n = 0; n < top_k; ++n) sum += all(i, choices[i * top_k + n]);
            const int expert = choices[i * top_k + j];
            return op.scale * scales(0, expert) * all(i, expert) / (op.renormalize ? sum : 1);
          }};
}

/// Of each sequence, which is a list of tokens.
Table balancing_losses(const Table& logits, const std::vector<int>& choices,
                       const std::vector<std::vector<int>>& sequences) {
  const int64_t top_k = std::ssize(choices) / logits.rows;
  const Table all = softmax_rows(logits);
  return {std::ssize(sequences), 1, [&](int64_t i, int64_t) {
            double sum = 0;
            for (const int token : sequences[i]) {
              for (int64_t j = 0; j < top_k; ++j) {
                for (const int other : sequences[i]) sum += all(other, choices[token * top_k + j]);
              }
            }
            return sequences[i].empty() ? 0 : sum * logits.cols / std::pow(sequences[i].size(), 2);
          }};
}

}  // namespace

TEST_P(OpTest, RouteChoosesTheTopExpertsOrReplays) {
  for (const auto& [tokens, experts, top_k] : {std::array{19, 4, 4}, {9, 40, 2}, {11, 128, 8}, {3, 512, 10}}) {
    for (const bool renormalize : {false, true}) {
      const Arena::Scope scope(device().arena());
      // So coarse that there are ties.
      const Table logits(tokens, experts,
                         [this](int64_t, int64_t) { return static_cast<double>(generator()() % 64) / 8 - 4; });
      Route op{.choices = blank(tokens, top_k, DType::i32, 0),
               .weights = blank(tokens, top_k, DType::f32, 0),
               .logits = put(logits),
               .renormalize = renormalize,
               .expert_scales = random(1, experts, 1, renormalize ? DType::f32 : dtype()),
               .scale = 0.5F};
      std::vector expected = top_experts(logits, top_k);
      run(op);
      EXPECT_EQ(read<int>(op.choices), expected);
      EXPECT_TRUE(matches(op.weights, routing_weights(op, logits, get(op.expert_scales), expected)));

      std::vector given(expected.size(), -1);
      for (int j = 0; j < top_k; ++j) given[top_k + j] = expected[top_k + j] = experts - 1 - j;
      device().upload(op.choices, given);
      op.replayed = op.choices;
      run(op);
      EXPECT_EQ(read<int>(op.choices), expected);
      EXPECT_TRUE(matches(op.weights, routing_weights(op, logits, get(op.expert_scales), expected)));
    }
  }
}

TEST_P(OpTest, RouteChoosesRealExpertsFromLogitsThatAreNotFinite) {
  const Route op{.choices = blank(1, 3, DType::i32, 0), .weights = blank(1, 3, DType::f32, 0), .logits = blank(1, 40)};
  run(op);
  EXPECT_EQ(read<int>(op.choices), (std::vector{0, 1, 2}));
}

TEST_P(OpTest, RouteBackwardAddsTheBalancingLoss) {
  constexpr int kTokens = 9, kExperts = 36, kTopK = 3;
  // A parent with two children, an empty segment, and a sequence of its own.
  const Tensor segments = records(std::vector{0, 0, 1, 1, 1, 2, -1, 4, 4});
  const std::vector<std::vector<int>> sequences{{0, 1}, {0, 1, 2, 3, 4}, {0, 1, 5}, {}, {7, 8}};
  for (const bool renormalize : {false, true}) {
    const Route op{.choices = blank(kTokens, kTopK, DType::i32, 0),
                   .weights = blank(kTokens, kTopK, DType::f32, 0),
                   .logits = random(kTokens, kExperts),
                   .renormalize = renormalize,
                   .expert_scales = random(1, kExperts),
                   .scale = 2};
    run(op);
    const Table logits = get(op.logits), scales = get(op.expert_scales);
    const std::vector choices = read<int>(op.choices);
    const BalancingLoss loss{.losses = blank(5, 1, DType::f32, 0),
                             .d_probabilities = blank(5, kExperts, DType::f32, 0),
                             .stats = {put({5, kExperts}, DType::f32, 0), put({5, kExperts}, DType::f32, 0)},
                             .weights = records(std::vector{0.F, 0.5F, 2.F, 1.F, 1.F}),
                             .parents = records(std::vector{-1, 0, 0, -1, -1})};
    run(CountRouting{loss.stats, op.logits, op.choices, segments});
    run(loss);
    EXPECT_TRUE(matches(loss.losses, balancing_losses(logits, choices, sequences)));

    const RouteBackward backward{.d_logits = op.logits,
                                 .d_weights = random(kTokens, kTopK, 1, DType::f32, 0),
                                 .forward = op,
                                 .d_expert_scales = put({1, kExperts}, DType::f32),
                                 .d_probabilities = loss.d_probabilities,
                                 .segments = segments};
    const Table d_weights = get(backward.d_weights);
    Table d_logits = slope(logits, d_weights, [&](const Table& x) { return routing_weights(op, x, scales, choices); });
    add(d_logits,
        slope(logits, get(loss.weights), [&](const Table& x) { return balancing_losses(x, choices, sequences); }));
    run(backward);
    EXPECT_TRUE(matches(op.logits, d_logits, 2));
    EXPECT_TRUE(matches(backward.d_expert_scales, slope(scales, d_weights, [&](const Table& x) {
                          return routing_weights(op, logits, x, choices);
                        })));
  }
}

TEST_P(OpTest, FusedRouterEqualsItsParts) {
  for (const auto& [tokens, experts, hidden] : {std::array{1, 128, 2048}, {5, 12, 36}, {3, 32, 3200}}) {
    for (const DType stream : {dtype(), DType::f32}) {
      const Arena::Scope scope(device().arena());
      const FusedRouter op{
          .route = {blank(tokens, 4, DType::i32, 0), blank(tokens, 4, DType::f32, 0), blank(tokens, experts), true},
          .normed = blank(tokens, hidden),
          .in = random(tokens, hidden, 3, stream),
          .weight = random(experts, hidden, 1 / std::sqrt(hidden)),
          .norm_weight = random(1, hidden),
          .bias = random(1, experts),
          .epsilon = 1e-3F,
          .gain_offset = 1};
      run(op);
      Table gain = get(op.norm_weight);
      for (double& value : gain.values) value += 1;
      EXPECT_TRUE(matches(op.normed, normalised(get(op.in), gain, false)));
      Table logits = matmul(get(op.normed), get(op.weight));
      add(logits, get(op.bias));
      EXPECT_TRUE(matches(op.route.logits, logits));
      logits = get(op.route.logits);
      const std::vector choices = top_experts(logits, 4);
      const Table ones(1, experts, [](int64_t, int64_t) { return 1; });
      EXPECT_EQ(read<int>(op.route.choices), choices);
      EXPECT_TRUE(matches(op.route.weights, routing_weights(op.route, logits, ones, choices)));
    }
  }
}

}  // namespace onefit::test
