// The records that ops exchange and the scalar arithmetic on them, written once for every back end.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/numeric.h"
#include "base/random.h"

namespace onefit {

enum class Activation : uint8_t { silu, relu, gelu, gelu_tanh };

/// An activation is x times a factor between 0 and 1.
struct Gate {
  float factor;
  float slope;  ///< Of the activation.
};

ONEFIT_SHARED Gate gelu_gate(float x) {
  const float factor = 0.5F * erfcf(-0.70710678F * x);
  return {factor, factor + 0.39894228F * x * expf(-0.5F * x * x)};
}

/// Each back end brings its own sigmoid, which also serves for tanh: (1 + tanh(u)) / 2 is sigmoid(2u).
template <Activation kFunction, class Sigmoid>
ONEFIT_SHARED Gate gate_of(float x, const Sigmoid& sigmoid) {
  if constexpr (kFunction == Activation::gelu) return gelu_gate(x);
  if constexpr (kFunction == Activation::relu) return {static_cast<float>(x > 0), static_cast<float>(x > 0)};
  constexpr float kLinear = kFunction == Activation::silu ? 1 : 1.59576912F;
  constexpr float kCubic = kFunction == Activation::silu ? 0 : 0.044715F * kLinear;
  const float square = kCubic > 0 ? kCubic * x * x : 0;
  const float factor = sigmoid(x * (kLinear + square));
  return {factor, factor * (1 + x * (1 - factor) * (kLinear + 3 * square))};
}

/// Calls `body.operator()<kFunction>()`.
template <class Body>
void with_activation(Activation function, const Body& body) {
  if (function == Activation::silu) return body.template operator()<Activation::silu>();
  if (function == Activation::relu) return body.template operator()<Activation::relu>();
  if (function == Activation::gelu) return body.template operator()<Activation::gelu>();
  body.template operator()<Activation::gelu_tanh>();
}

/// A cap of zero is none.
ONEFIT_SHARED float soft_cap(float x, float cap) { return cap > 0 ? cap * tanhf(x / cap) : x; }
ONEFIT_SHARED float soft_cap_slope(float capped, float cap) { return cap > 0 ? 1 - capped * capped / (cap * cap) : 1; }

struct NormStats {
  float mean;
  float inverse_deviation;
};

struct TokenScore {
  float logprob;
  float entropy;
  int32_t rank;  ///< One is the likeliest. Among equals the lower id comes first.
};

struct Softmax {
  float top;      ///< The largest logit.
  float log_sum;  ///< Of e^((logit - top) / temperature).
  float entropy;
};

/// Of the logits of one row that one shard has. The top and the target's are -inf if it does not have them.
struct ShardScore {
  Softmax softmax;
  float target_logit;
  float mean_logit;  ///< With label smoothing, the shard's part of the whole row's mean.
};

/// From a target's log-probability to its mean under smoothed labels.
ONEFIT_SHARED float smooth_logprob(float logprob, float target_logit, float mean_logit, float inverse_temperature,
                                   float smoothing) {
  return smoothing > 0 ? logprob + smoothing * (mean_logit - target_logit) * inverse_temperature : logprob;
}

/// From `count` shards' summaries, `stride` apart, to the whole row's softmax and score.
ONEFIT_SHARED Softmax join_shards(const ShardScore* shards, int count, int64_t stride, float inverse_temperature,
                                  TokenScore& score, float smoothing = 0) {
  float top = -INFINITY;
  float target = -INFINITY;
  float mean = 0;
  for (int i = 0; i < count; ++i) {
    top = fmaxf(top, shards[i * stride].softmax.top);
    target = fmaxf(target, shards[i * stride].target_logit);
    mean += shards[i * stride].mean_logit;
  }
  float sum = 0;
  float weighted = 0;
  for (int i = 0; i < count; ++i) {
    const Softmax& part = shards[i * stride].softmax;
    if (part.top == -INFINITY) continue;
    const float log_mass = (part.top - top) * inverse_temperature + part.log_sum;
    sum += expf(log_mass);
    weighted += expf(log_mass) * (part.entropy - log_mass);
  }
  score = {(target - top) * inverse_temperature - logf(sum), logf(sum) + weighted / sum, target < top ? 2 : 1};
  score.logprob = smooth_logprob(score.logprob, target, mean, inverse_temperature, smoothing);
  return {top, logf(sum), score.entropy};
}

struct TopToken {
  int32_t token;
  float logprob;
};

struct LogitEdit {
  int32_t row;
  int32_t token;
  float bias = 0;
  float repetition = 1;
  float penalty = 0;

  ONEFIT_SHARED float apply(float logit) const {
    const float biased = logit + bias;
    return (biased > 0 ? biased / repetition : biased * repetition) - penalty;
  }
};

/// In place of a sample, from logits that hold NaN or +inf.
constexpr int32_t kNoToken = -1;

struct Sampler {
  uint64_t key;
  float temperature;  ///< Zero is greedy.
  float top_p;
  float min_p;
  int32_t top_k;  ///< Zero keeps all.

  ONEFIT_SHARED bool truncates() const { return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0); }

  /// The token with the highest score is a sample from the softmax (the Gumbel-max trick), so nothing is sorted or
  /// summed.
  ONEFIT_SHARED float score(float logit, uint32_t token) const {
    return temperature > 0 ? logit / temperature - logf(-log1pf(-random_unit(key, token))) : logit;
  }
};

ONEFIT_SHARED float uniform_element(uint64_t row_key, uint32_t col, float mean, float radius) {
  return mean + radius * (2 * random_unit(row_key, col) - 1);
}

/// Dropout draws 15 bits for each element, and keeps those whose draw is at least this.
ONEFIT_SHARED uint32_t dropout_threshold(float rate) { return static_cast<uint32_t>(rintf(rate * 0x8000)); }

/// The draws of four adjacent elements, each in the low bits of 16. It is Philox2x32 with five rounds, of which the
/// first is the same all along a row: cheap enough for GEMM kernels to make their masks as they go.
ONEFIT_SHARED uint64_t dropout_draws(uint64_t key, uint32_t row_key, uint32_t quad) {
  uint32_t x = row_key ^ static_cast<uint32_t>(key);
  uint32_t y = quad;
  for (uint32_t round = 0; round < 5; ++round) {
    const uint64_t product = uint64_t{x} * 0xD256D193U;
    x = static_cast<uint32_t>(product >> 32) ^ y ^ (static_cast<uint32_t>(key >> 32) + round * 0x9E3779B9U);
    y = static_cast<uint32_t>(product);
  }
  return uint64_t{y} << 32 | x;
}

/// What dropout multiplies an element by.
ONEFIT_SHARED float dropout_factor(uint64_t key, uint32_t row_key, uint32_t col, float rate) {
  const auto draw = static_cast<uint32_t>(dropout_draws(key, row_key, col / 4) >> col % 4 * 16) & 0x7FFF;
  return draw < dropout_threshold(rate) ? 0 : 1 / (1 - rate);
}

struct AdamSettings {
  float step_size;            ///< The learning rate over 1 - beta1^step.
  float variance_correction;  ///< 1 / sqrt(1 - beta2^step).
  float decay;                ///< The learning rate times the weight decay.
  float mean_rate;            ///< 1 - beta1.
  float variance_rate;        ///< 1 - beta2.
  float epsilon;
  float max_norm;     ///< Zero does not clip.
  float unscale = 1;  ///< One over the loss scale that the gradients carry.

  /// What multiplies each gradient, to unscale and to clip it.
  ONEFIT_SHARED float gradient_factor(float sum_squares) const {
    return unscale * (max_norm > 0 ? fminf(1, max_norm / (unscale * sqrtf(sum_squares) + 1e-6F)) : 1);
  }

  /// Moves the two moments and returns the new value.
  ONEFIT_SHARED float update(float value, float grad, float& mean, float& variance) const {
    mean += mean_rate * (grad - mean);
    variance += variance_rate * (grad * grad - variance);
    return value - decay * value - step_size * mean / (sqrtf(variance) * variance_correction + epsilon);
  }
};

}  // namespace onefit
