// Scoring and sampling rows of logits.
#include <limits>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

VECTORISED Softmax summarise(const float* logits, int64_t count, float temperature) {
  const float top = largest(logits, count);
  const float inverse = 1 / temperature;
  double sum = 0;
  double weighted = 0;
  constexpr int64_t kRun = 1024;  // short enough for fp32 sums to stay accurate
  for (int64_t begin = 0; begin < count; begin += kRun) {
    const int64_t end = std::min(count, begin + kRun);
    float run_sum = 0;
    float run_weighted = 0;
#pragma omp simd reduction(+ : run_sum, run_weighted)
    for (int64_t i = begin; i < end; ++i) {
      const float z = (logits[i] - top) * inverse;
      const float mass = exponential(z);
      run_sum += mass;
      run_weighted += mass * z;
    }
    sum += run_sum;
    weighted += run_weighted;
  }
  return {top, static_cast<float>(std::log(sum)), static_cast<float>(std::log(sum) - weighted / sum)};
}

/// These logits' part of the mean of the whole row, if the op needs it.
float mean_logit(const ScoreLogits& op, const float* logits, int64_t count) {
  if (op.label_smoothing == 0) return 0;
  return static_cast<float>(std::accumulate(logits, logits + count, 0.0) / static_cast<double>(op.vocabulary));
}

/// The first `count` logits are part of the softmax. The target need not be among them.
VECTORISED void write_gradient(const ScoreLogits& op, int64_t row, const Softmax& softmax, int64_t count,
                               int64_t target) {
  float* logits = op.logits.row<float>(row);
  const float inverse = 1 / op.temperature;
  const float weight = *op.weights.row<float>(row) * inverse;
  const float cap = op.cap;
  const bool has_target = target >= 0 && target < count;
  const float own = has_target ? logits[target] : 0;
  const float top = softmax.top;
  const float log_sum = softmax.log_sum;
  const float entropy = softmax.entropy;
  const float bonus = op.entropy_weights ? *op.entropy_weights.row<float>(row) * inverse : 0;
  const float uniform = weight * op.label_smoothing / static_cast<float>(op.vocabulary);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float logprob = (logits[i] - top) * inverse - log_sum;
    logits[i] =
        ((weight + bonus * (logprob + entropy)) * exponential(logprob) - uniform) * soft_cap_slope(logits[i], cap);
  }
  if (has_target) logits[target] -= weight * (1 - op.label_smoothing) * soft_cap_slope(own, cap);
  std::fill(logits + count, logits + op.logits.cols, 0.F);
}

VECTORISED void score_row(const ScoreLogits& op, int64_t row) {
  const float* logits = op.logits.row<float>(row);
  const auto count = static_cast<int>(op.vocabulary);
  const int32_t target = std::max(*op.targets.row<int32_t>(row), 0);
  const float own = logits[target];
  const float inverse = 1 / op.temperature;
  const Softmax softmax = summarise(logits, count, op.temperature);
  int ahead = 0;
#pragma omp simd reduction(+ : ahead)
  for (int i = 0; i < count; ++i) ahead += static_cast<int>(i < target ? logits[i] >= own : logits[i] > own);
  const float logprob = smooth_logprob((own - softmax.top) * inverse - softmax.log_sum, own,
                                       mean_logit(op, logits, count), inverse, op.label_smoothing);
  *op.scores.row<TokenScore>(row) = {logprob, softmax.entropy, ahead + 1};
  if (op.weights) write_gradient(op, row, softmax, count, target);
}

void score_divergence(const ScoreDivergence& op, int64_t row) {
  float* logits = op.logits.row<float>(row);
  const float* teacher = op.teacher_logits.row<float>(row);
  const float inverse = 1 / op.temperature;
  const Softmax own = summarise(logits, op.vocabulary, op.temperature);
  const Softmax target = summarise(teacher, op.vocabulary, op.temperature);
  const auto logprob = [&](int64_t i) { return (logits[i] - own.top) * inverse - own.log_sum; };
  const auto term = [&](int64_t i) {
    return DivergenceTerm::of(logprob(i), (teacher[i] - target.top) * inverse - target.log_sum, op.beta);
  };
  double loss = 0;
  double slopes = 0;
  for (int64_t i = 0; i < op.vocabulary; ++i) {
    const DivergenceTerm part = term(i);
    loss += part.loss;
    slopes += part.slope;
  }
  *op.scores.row<TokenScore>(row) = {static_cast<float>(-loss), own.entropy, 0};
  if (!op.weights) return;
  const float weight = *op.weights.row<float>(row) * inverse;
  for (int64_t i = 0; i < op.vocabulary; ++i) {
    const float gradient = term(i).slope - exponential(logprob(i)) * static_cast<float>(slopes);
    logits[i] = weight * gradient * soft_cap_slope(logits[i], op.cap);
  }
  std::fill(logits + op.vocabulary, logits + op.logits.cols, 0.F);
}

VECTORISED bool can_sample(std::span<const float> logits) {
  const float* values = logits.data();
  int64_t below_infinity = 0;
#pragma omp simd reduction(+ : below_infinity)
  for (size_t i = 0; i < logits.size(); ++i) below_infinity += static_cast<int>(values[i] < INFINITY);
  return below_infinity == std::ssize(logits);
}

/// The lowest logit that top-k, top-p and min-p all keep. Reorders `values`.
float threshold(std::span<float> values, const Sampler& sampler) {
  const float top = largest(values.data(), std::ssize(values));
  const auto mass = [&](auto begin, auto end) {
    return std::transform_reduce(begin, end, 0.0, std::plus(),
                                 [&](float x) { return exponential((x - top) / sampler.temperature); });
  };
  const auto keep_from = [&values](float bound) {
    values = {values.begin(), std::partition(values.begin(), values.end(), [bound](float x) { return x >= bound; })};
    return bound;
  };
  float bound = sampler.min_p > 0 ? keep_from(top + sampler.temperature * std::log(sampler.min_p)) : kLowest;
  if (sampler.top_k > 0 && sampler.top_k < std::ssize(values)) {
    std::nth_element(values.begin(), values.begin() + sampler.top_k - 1, values.end(), std::greater());
    bound = keep_from(values[sampler.top_k - 1]);
  }
  if (sampler.top_p >= 1 || values.empty()) return bound;
  // Halve the candidates until one is left: the token with which the mass from the top reaches top_p.
  double wanted = sampler.top_p * mass(values.begin(), values.end());
  while (values.size() > 1) {
    const auto middle = values.begin() + std::ssize(values) / 2;
    std::nth_element(values.begin(), middle, values.end(), std::greater());
    const double upper = mass(values.begin(), middle);
    values = upper >= wanted ? std::span(values.begin(), middle) : std::span(middle, values.end());
    if (upper < wanted) wanted -= upper;
  }
  return values[0];
}

int32_t gumbel_max(std::span<const float> logits, const Sampler& sampler, float bound) {
  // Noise adds at most 22.2 to a score and takes at most 2.9 from it, so tokens further below the top cannot win.
  bound = std::max(bound, largest(logits.data(), std::ssize(logits)) - 26 * sampler.temperature);
  int32_t best = 0;
  float best_score = kLowest;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < bound) continue;
    if (const float score = sampler.score(logits[token], token); score > best_score) {
      best = token;
      best_score = score;
    }
  }
  return best;
}

}  // namespace

void run(const Context& context, const SoftCap& op) {
  context.for_rows(op.logits, [&op](int64_t row) {
    for (float& logit : std::span(op.logits.row<float>(row), op.logits.cols)) logit = soft_cap(logit, op.cap);
  });
}

void run(const Context& context, const ScoreLogits& op) {
  context.for_rows(op.logits, [&op](int64_t row) { score_row(op, row); });
}

void run(const Context& context, const ScoreDivergence& op) {
  context.for_rows(op.logits, [&op](int64_t row) { score_divergence(op, row); });
}

void run(const Context& context, const SummarizeShard& shard) {
  const ScoreLogits& op = shard.op;
  const int64_t count = shard.count();
  context.for_rows(op.logits, [&](int64_t row) {
    const float* logits = op.logits.row<float>(row);
    const int64_t target = *op.targets.row<int32_t>(row) - shard.first;
    *op.scores.row<ShardScore>(row) = {count > 0 ? summarise(logits, count, op.temperature) : Softmax{kLowest},
                                       target >= 0 && target < count ? logits[target] : kLowest,
                                       mean_logit(op, logits, count)};
  });
}

void run(const Context& context, const ScoreShard& op) {
  const ScoreLogits& own = op.shard.op;
  const int64_t rows = own.logits.rows;
  context.for_rows(own.logits, [&](int64_t row) {
    const Softmax softmax =
        join_shards(op.summaries.row<ShardScore>(row), static_cast<int>(op.summaries.rows / rows), rows,
                    1 / own.temperature, *own.scores.row<TokenScore>(row), own.label_smoothing);
    if (own.weights)
      write_gradient(own, row, softmax, op.shard.count(), *own.targets.row<int32_t>(row) - op.shard.first);
  });
}

void run(const Context& context, const TopLogits& op) {
  context.for_rows(op.logits, [&op](int64_t row) {
    const float* logits = op.logits.row<float>(row);
    const Softmax softmax = summarise(logits, op.logits.cols, 1);
    const std::span top(op.out.row<TopToken>(row), op.count());
    const auto before = [logits](const TopToken& a, const TopToken& b) {
      return logits[a.token] > logits[b.token] || (logits[a.token] == logits[b.token] && a.token < b.token);
    };
    for (int32_t token = 0; token < op.logits.cols; ++token) {
      const TopToken entry{token, logits[token] - softmax.top - softmax.log_sum};
      const auto end = top.begin() + std::min<int64_t>(token + 1, op.count());
      if (token >= op.count() && !before(entry, end[-1])) continue;
      end[-1] = entry;
      std::rotate(std::upper_bound(top.begin(), end - 1, entry, before), end - 1, end);
    }
  });
}

void run(const Context& /*context*/, const EditLogits& op) {
  for (const LogitEdit& edit : std::span(op.edits.row<LogitEdit>(), op.edits.rows)) {
    float& logit = op.logits.row<float>(edit.row)[edit.token];
    logit = edit.apply(logit);
  }
}

void run(const Context& context, const MaskLogits& op) {
  context.pool.run(op.masks.rows, [&op](int64_t index, int /*thread*/) {
    const uint32_t* mask = op.masks.row<uint32_t>(index);
    auto* logits = op.logits.row<float>(mask[0]);
    for (int64_t token = 0; token < op.logits.cols; ++token) {
      if (!MaskLogits::allows(mask, token)) logits[token] = kLowest;
    }
  });
}

void run(const Context& context, const Sample& op) {
  context.pool.run(op.logits.rows, [&](int64_t row, int thread) {
    const std::span<const float> logits(op.logits.row<float>(row), op.logits.cols);
    const Sampler& sampler = *op.samplers.row<Sampler>(row);
    if (!can_sample(logits)) {
      *op.tokens.row<int32_t>(row) = kNoToken;
      return;
    }
    const std::span values(context.scratch(thread), logits.size());
    if (sampler.truncates()) std::ranges::copy(logits, values.begin());
    *op.tokens.row<int32_t>(row) =
        gumbel_max(logits, sampler, sampler.truncates() ? threshold(values, sampler) : kLowest);
  });
}

}  // namespace onefit::cpu
