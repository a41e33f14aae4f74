#include <array>
#include <cmath>
#include <numeric>

#include "harness.h"

namespace onefit::test {
namespace {

std::vector<double> softmax(const Table& logits, int64_t row, int64_t count, double temperature) {
  std::vector<double> p(count);
  for (int64_t i = 0; i < count; ++i) p[i] = std::exp(logits(row, i) / temperature);
  const double total = std::accumulate(p.begin(), p.end(), 0.0);
  for (double& value : p) value /= total;
  return p;
}

double entropy_of(const std::vector<double>& p) {
  return std::accumulate(p.begin(), p.end(), 0.0, [](double sum, double q) { return sum - q * std::log(q); });
}

/// The generalised Jensen-Shannon divergence of `p` from `q`, and its slope in each of `p`.
std::pair<double, std::vector<double>> divergence_of(const std::vector<double>& p, const std::vector<double>& q,
                                                     double beta) {
  double loss = 0;
  std::vector<double> d_p(p.size());
  for (size_t i = 0; i < p.size(); ++i) {
    const double mixture = beta * q[i] + (1 - beta) * p[i];
    const double forward = q[i] * std::log(q[i] / mixture);
    const double reverse = p[i] * std::log(p[i] / mixture);
    loss += beta == 0 ? forward : beta == 1 ? reverse : beta * forward + (1 - beta) * reverse;
    d_p[i] = beta == 0 ? -q[i] / p[i] : (beta == 1 ? 1 : 1 - beta) * std::log(p[i] / mixture);
  }
  return {loss, d_p};
}

std::vector<int> likeliest_first(const std::vector<double>& p) {
  std::vector<int> order(p.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&p](int a, int b) { return p[a] > p[b]; });
  return order;
}

/// Sorts, as vLLM does. Tokens as likely as one that is kept are kept too.
std::vector<double> truncated(std::vector<double> p, const Sampler& sampler) {
  const std::vector<int> order = likeliest_first(p);
  const auto keep_from = [&p](double bound) {
    std::ranges::replace_if(
        p, [=](double x) { return x < bound; }, 0);
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    for (double& value : p) value /= total;
  };
  keep_from(sampler.min_p * p[order[0]]);
  if (sampler.top_k > 0) keep_from(p[order[sampler.top_k - 1]]);
  size_t last = 0;
  for (double mass = p[order[0]]; mass < sampler.top_p && last + 1 < p.size();) mass += p[order[++last]];
  keep_from(p[order[last]]);
  return p;
}

}  // namespace

TEST_P(OpTest, ScoreLogitsAndItsGradient) {
  for (const auto& [vocabulary, cols] : {std::pair{5, 7}, {259, 320}, {20001, 20032}, {17001, 20032}}) {
    const std::vector targets{0, vocabulary - 1, vocabulary / 2};
    const std::vector weights{0.5F, -2.F, 0.F};
    const Tensor logits = blank(3, cols);
    run(Copy{logits.col_range(0, vocabulary), random(3, vocabulary, 3)});
    const Table x = get(logits);
    const Tensor scores = records(std::vector<TokenScore>(3));
    run(ScoreLogits{scores, logits, records(targets), records(weights), vocabulary, 0.7F});

    Table gradient(3, cols);
    for (int row = 0; const TokenScore& score : read<TokenScore>(scores)) {
      const std::vector<double> p = softmax(x, row, vocabulary, 0.7);
      const std::vector<int> order = likeliest_first(p);
      EXPECT_NEAR(score.logprob, std::log(p[targets[row]]), 2e-5);
      EXPECT_NEAR(score.entropy, entropy_of(p), 2e-5);
      EXPECT_EQ(score.rank, std::ranges::find(order, targets[row]) - order.begin() + 1);
      for (int i = 0; i < vocabulary; ++i) gradient(row, i) = weights[row] / 0.7 * (p[i] - (i == targets[row] ? 1 : 0));
      ++row;
    }
    EXPECT_TRUE(matches(logits, gradient));
  }
}

TEST_P(OpTest, EntropyEntersTheGradient) {
  for (const auto& [vocabulary, cols] : {std::pair{5, 7}, {20001, 20032}}) {
    const std::vector targets{0, vocabulary - 1};
    const std::vector weights{0.5F, 0.F};
    const std::vector bonuses{0.F, 3.F};
    const Tensor logits = blank(2, cols);
    run(Copy{logits.col_range(0, vocabulary), random(2, vocabulary, 3)});
    const Table x = get(logits);
    run(ScoreLogits{records(std::vector<TokenScore>(2)), logits, records(targets), records(weights), vocabulary, 0.7F,
                    0, records(bonuses)});

    Table gradient(2, cols);
    for (int row = 0; row < 2; ++row) {
      const std::vector<double> p = softmax(x, row, vocabulary, 0.7);
      const double entropy = entropy_of(p);
      for (int i = 0; i < vocabulary; ++i) {
        const double of_logprob = weights[row] * (p[i] - (i == targets[row] ? 1 : 0));
        gradient(row, i) = (of_logprob + bonuses[row] * p[i] * (std::log(p[i]) + entropy)) / 0.7;
      }
    }
    EXPECT_TRUE(matches(logits, gradient, 4));
  }
}

TEST_P(OpTest, DivergenceAndItsGradient) {
  for (const auto& [vocabulary, cols] : {std::pair{5, 7}, {259, 320}, {20001, 20032}}) {
    for (const float beta : {0.F, 0.3F, 1.F}) {
      const std::vector weights{0.5F, -2.F};
      const Tensor logits = blank(2, cols);
      const Tensor teacher = blank(2, cols + 64);
      for (const Tensor& each : {logits, teacher}) run(Copy{each.col_range(0, vocabulary), random(2, vocabulary, 3)});
      const Table x = get(logits);
      const Table y = get(teacher);
      const Tensor scores = records(std::vector<TokenScore>(2));
      run(ScoreDivergence{scores, logits, teacher, records(weights), vocabulary, 0.7F, 0, beta});

      Table gradient(2, cols);
      Table sizes(2, cols);  // of the terms that cancel in it
      for (int row = 0; const TokenScore& score : read<TokenScore>(scores)) {
        const std::vector<double> p = softmax(x, row, vocabulary, 0.7);
        const std::vector<double> q = softmax(y, row, vocabulary, 0.7);
        const auto [loss, d_p] = divergence_of(p, q, beta);
        EXPECT_NEAR(score.logprob, -loss, 1e-5 * (1 + loss));
        EXPECT_NEAR(score.entropy, entropy_of(p), 2e-5);
        const double mean = std::inner_product(p.begin(), p.end(), d_p.begin(), 0.0);
        for (int i = 0; i < vocabulary; ++i) {
          gradient(row, i) = weights[row] / 0.7 * p[i] * (d_p[i] - mean);
          sizes(row, i) = std::abs(weights[row]) / 0.7 * (p[i] + q[i]) + std::abs(gradient(row, i));
        }
        ++row;
      }
      SCOPED_TRACE(concat(vocabulary, " tokens, beta ", beta));
      if (dtype() != DType::f32) {
        EXPECT_TRUE(matches(logits, gradient, 4));
        continue;
      }
      const Table found = get(logits);
      for (size_t i = 0; i < found.values.size(); ++i)
        ASSERT_NEAR(found.values[i], gradient.values[i], 4e-5 * sizes.values[i]) << i;
    }
  }
}

TEST_P(OpTest, ShardsScoreAsOneDeviceWould) {
  constexpr int64_t kShards = 4;  // the last has only padding
  constexpr int64_t kCols = 128;
  constexpr int kVocabulary = 259;
  const Table x = get(random(3, kShards * kCols, 3));
  const Tensor logits = put(x);
  std::vector targets{0, kVocabulary - 1, 0};
  targets[2] = likeliest_first(softmax(x, 2, kVocabulary, 1))[0];
  const std::vector weights{0.5F, -2.F, 1.F};
  const Tensor summaries = records(std::vector<ShardScore>(kShards * 3));
  const auto shard = [&](int64_t index, const Tensor& out) {
    return SummarizeShard{
        {out, logits.col_range(index * kCols, kCols), records(targets), records(weights), kVocabulary, 0.7F},
        index * kCols};
  };
  for (int64_t index = 0; index < kShards; ++index) run(shard(index, summaries.row_range(3 * index, 3)));

  Table gradient(3, kShards * kCols);
  for (int64_t index = 0; index < kShards; ++index) {
    const Tensor scores = records(std::vector<TokenScore>(3));
    run(ScoreShard{shard(index, scores), summaries});
    for (int row = 0; const TokenScore& score : read<TokenScore>(scores)) {
      const std::vector<double> p = softmax(x, row, kVocabulary, 0.7);
      EXPECT_NEAR(score.logprob, std::log(p[targets[row]]), 2e-5);
      EXPECT_NEAR(score.entropy, entropy_of(p), 2e-5);
      EXPECT_EQ(score.rank == 1, likeliest_first(p)[0] == targets[row]);
      for (int i = 0; i < kVocabulary; ++i)
        gradient(row, i) = weights[row] / 0.7 * (p[i] - (i == targets[row] ? 1 : 0));
      ++row;
    }
  }
  EXPECT_TRUE(matches(logits, gradient));
}

TEST_P(OpTest, LabelsAreSmoothed) {
  constexpr float kSmoothing = 0.25F;
  const std::vector weights{0.5F, -2.F};
  for (const auto& [vocabulary, cols, shards] : {std::array{5, 7, 1}, {17001, 20032, 1}, {259, 128, 4}}) {
    const std::vector targets{0, vocabulary - 1};
    const Table x = get(random(2, shards * cols, 3));
    const Tensor logits = put(x);
    const Tensor scores = records(std::vector<TokenScore>(2));
    const Tensor summaries = records(std::vector<ShardScore>(shards * 2));
    const auto shard = [&, count = vocabulary, width = cols](int index, const Tensor& out) {
      return SummarizeShard{{out,
                             logits.col_range(index * width, width),
                             records(targets),
                             records(weights),
                             count,
                             0.7F,
                             0,
                             {},
                             kSmoothing},
                            index * width};
    };
    if (shards == 1) {
      run(shard(0, scores).op);
    } else {
      for (int index = 0; index < shards; ++index) run(shard(index, summaries.row_range(2 * index, 2)));
      for (int index = 0; index < shards; ++index) run(ScoreShard{shard(index, scores), summaries});
    }

    Table gradient(2, shards * cols);
    for (int row = 0; const TokenScore& score : read<TokenScore>(scores)) {
      const std::vector<double> p = softmax(x, row, vocabulary, 0.7);
      double logprob = 0;
      for (int i = 0; i < vocabulary; ++i) {
        const double label = kSmoothing / static_cast<double>(vocabulary) + (i == targets[row] ? 1 - kSmoothing : 0);
        logprob += label * std::log(p[i]);
        gradient(row, i) = weights[row] / 0.7 * (p[i] - label);
      }
      EXPECT_NEAR(score.logprob, logprob, 2e-5);
      ++row;
    }
    EXPECT_TRUE(matches(logits, gradient));
  }
}

TEST_P(OpTest, CappedLogitsAndTheirGradient) {
  const Tensor logits = random(1, 64, 3);
  const Table x = get(logits);
  run(SoftCap{logits, 4});
  EXPECT_TRUE(matches(logits, {1, 64, [&](int64_t, int64_t j) { return 4 * std::tanh(x(0, j) / 4); }}));
  const std::vector<double> p = softmax(get(logits), 0, 60, 1);
  run(ScoreLogits{records(std::vector<TokenScore>(1)), logits, records(std::vector{7}), records(std::vector{1.F}), 60,
                  1, 4});
  EXPECT_TRUE(matches(logits,
                      {1, 64,
                       [&](int64_t, int64_t j) {
                         return j < 60 ? (p[j] - (j == 7 ? 1 : 0)) / std::pow(std::cosh(x(0, j) / 4), 2) : 0;
                       }},
                      4));
}

TEST_P(OpTest, TopLogitsInOrder) {
  const Tensor logits = random(2, 9001, 2, dtype(), 7);
  const Tensor out = blank(2, 20 * kWords<TopToken>, DType::i32, 0);
  run(TopLogits{out, logits});
  const std::vector<TopToken> top = read<TopToken>(out);
  for (int row = 0; row < 2; ++row) {
    const std::vector<double> p = softmax(get(logits), row, logits.cols, 1);
    const std::vector<int> order = likeliest_first(p);
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(top[row * 20 + i].token, order[i]);
      EXPECT_NEAR(top[row * 20 + i].logprob, std::log(p[order[i]]), 2e-5);
    }
  }
}

TEST_P(OpTest, MaskLogits) {
  const Tensor logits = random(3, 70);
  const Table before = get(logits);
  run(MaskLogits{logits, records(std::vector<std::array<uint32_t, 4>>{{2, 1, 1U << 31, 1U << 5}, {0, ~0U, 0, 0}})});
  const Table after = get(logits);
  for (int token = 0; token < 70; ++token) {
    const std::array allowed{token < 32, true, token == 0 || token == 63 || token == 69};
    for (int row = 0; row < 3; ++row) EXPECT_EQ(after(row, token), allowed.at(row) ? before(row, token) : -INFINITY);
  }
}

TEST_P(OpTest, EditLogits) {
  Table x{2, 2, [](int64_t, int64_t j) { return j == 0 ? 4 : -4; }};
  const Tensor logits = put(x);
  run(EditLogits{logits, records(std::vector<LogitEdit>{{0, 0, 2, 2, 1}, {1, 1, 0, 2, 0.5F}})});
  x(0, 0) = 2;
  x(1, 1) = -8.5;
  EXPECT_TRUE(matches(logits, x));
}

TEST_P(OpTest, GreedyTakesTheFirstOfTheLargest) {
  for (const int64_t cols : {3, 50001}) {
    const Tensor logits =
        put({2, cols, [=](int64_t i, int64_t j) { return j >= (i == 0 ? cols - 1 : cols / 2) ? -1 : -2; }}, dtype(), 7);
    const Tensor tokens = records(std::vector{-1, -1});
    run(Sample{tokens, logits, records(std::vector<Sampler>(2, {1, 0, 1, 0, 0}))});
    EXPECT_EQ(read<int32_t>(tokens), (std::vector{static_cast<int>(cols - 1), static_cast<int>(cols / 2)}));
  }
}

TEST_P(OpTest, SamplesFollowTheTruncatedDistribution) {
  constexpr int kSamples = 2000;
  constexpr int kCols = 43;
  const Table x = get(random(1, kCols));
  for (const double shift : {0, -8}) {
    const Tensor logits = put({kSamples, kCols, [&](int64_t, int64_t j) { return x(0, j) + shift; }}, dtype(), 5);
    for (const Sampler& sampler : std::vector<Sampler>{
             {0, 1, 1, 0, 0}, {0, 0.6F, 1, 0, 5}, {0, 1.5F, 0.6F, 0, 0}, {0, 1, 1, 0.3F, 0}, {0, 1, 0.7F, 0.05F, 12}}) {
      std::vector samplers(kSamples, sampler);
      for (int i = 0; i < kSamples; ++i) samplers[i].key = derive_key(3, i);
      const Tensor tokens = records(std::vector<int32_t>(kSamples));
      run(Sample{tokens, logits, records(samplers), sampler.truncates()});
      const std::vector<int32_t> sampled = read<int32_t>(tokens);
      const std::vector<double> p = truncated(softmax(get(logits.head(1)), 0, kCols, sampler.temperature), sampler);
      for (int token = 0; token < kCols; ++token) {
        EXPECT_NEAR(std::ranges::count(sampled, token), kSamples * p[token], 4.5 * std::sqrt(kSamples * p[token]))
            << token;
      }
    }
  }
}

TEST_P(OpTest, ASampleIsTheTokenWithTheHighestScore) {
  constexpr int kRows = 48;
  const Tensor logits = random(kRows, 9001, 1, dtype(), 7), tokens = records(std::vector<int32_t>(kRows));
  std::vector<Sampler> samplers;
  samplers.reserve(kRows);
  for (int i = 0; i < kRows; ++i)
    samplers.push_back({derive_key(3, i), std::array{1.F, 0.01F, 30.F}.at(i % 3), 1, 0, 0});
  run(Sample{tokens, logits, records(samplers)});
  const Table x = get(logits);
  const std::vector<int32_t> sampled = read<int32_t>(tokens);
  for (int row = 0; row < kRows; ++row) {
    const auto score = [&](int token) { return samplers[row].score(static_cast<float>(x(row, token)), token); };
    float highest = -INFINITY;
    for (int token = 0; token < x.cols; ++token) highest = std::max(highest, score(token));
    EXPECT_FLOAT_EQ(score(sampled[row]), highest) << row;
  }
}

TEST_P(OpTest, TopKTellsNeighbouringLogitsApart) {
  constexpr int kSamples = 200;
  const double step = dtype() == DType::bf16 ? 0x1p-7 : 0x1p-10;
  for (const double first : {1.0, -1.5}) {
    const Tensor logits = put({kSamples, 8, [&](int64_t, int64_t j) { return first + step * static_cast<double>(j); }});
    std::vector<Sampler> samplers;
    samplers.reserve(kSamples);
    for (int i = 0; i < kSamples; ++i) samplers.push_back({derive_key(3, i), 1, 1, 0, 3});
    const Tensor tokens = records(std::vector<int32_t>(kSamples));
    run(Sample{tokens, logits, records(samplers), true});
    EXPECT_EQ(std::ranges::min(read<int32_t>(tokens)), 5);
  }
}

TEST_P(OpTest, LogitsThatOverflowedGiveNoToken) {
  const std::array<double, 3> odd{NAN, -INFINITY, INFINITY};
  const auto logit = [&](int64_t i, int64_t j) { return j == 7000 ? odd.at(i) : 60.0 * static_cast<double>(j == 5); };
  const Tensor logits = put({3, 9001, logit}, dtype(), 7);
  for (const Sampler& sampler : {Sampler{1, 0, 1, 0, 0}, {1, 1, 0.9F, 0, 4}}) {
    const Tensor tokens = records(std::vector<int32_t>(3));
    run(Sample{tokens, logits, records(std::vector(3, sampler)), sampler.truncates()});
    EXPECT_EQ(read<int32_t>(tokens), (std::vector{kNoToken, 5, kNoToken}));
  }
}

}  // namespace onefit::test
