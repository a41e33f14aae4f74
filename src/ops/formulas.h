// The records that ops exchange and the scalar arithmetic on them, written once for every back end.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/numeric.h"
#include "base/random.h"

namespace onefit {

enum class Activation : uint8_t { silu, relu };

struct NormStats {
  float mean;
  float inverse_deviation;
};

struct TokenScore {
  float logprob;
  float entropy;
  int32_t rank;  ///< One is the likeliest. Among equals the lower id comes first.
};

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

struct Sampler {
  uint64_t key;
  float temperature;  ///< Zero is greedy.
  float top_p;
  float min_p;
  int32_t top_k;  ///< Zero keeps all.

  ONEFIT_SHARED bool truncates() const { return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0); }

  /// The token with the highest score is a draw from the softmax (the Gumbel-max trick), so nothing is sorted or
  /// summed.
  ONEFIT_SHARED float score(float logit, uint32_t token) const {
    return temperature > 0 ? logit / temperature - logf(-log1pf(-random_unit(key, token))) : logit;
  }
};

ONEFIT_SHARED float uniform_element(uint64_t row_key, uint32_t col, float centre, float radius) {
  return centre + radius * (2 * random_unit(row_key, col) - 1);
}

/// What dropout multiplies an element by.
ONEFIT_SHARED float dropout_factor(uint64_t row_key, uint32_t col, float rate) {
  return random_unit(row_key, col) < rate ? 0 : 1 / (1 - rate);
}

struct AdamSettings {
  float step_size;            ///< The learning rate over 1 - beta1^step.
  float variance_correction;  ///< 1 / sqrt(1 - beta2^step).
  float decay;                ///< The learning rate times the weight decay.
  float mean_rate;            ///< 1 - beta1.
  float variance_rate;        ///< 1 - beta2.
  float epsilon;
  float max_norm;  ///< Zero does not clip.

  ONEFIT_SHARED float clip_factor(float sum_squares) const {
    return max_norm > 0 ? fminf(1, max_norm / (sqrtf(sum_squares) + 1e-6F)) : 1;
  }

  /// Moves the two moments and returns the new value.
  ONEFIT_SHARED float update(float value, float grad, float& mean, float& variance) const {
    mean += mean_rate * (grad - mean);
    variance += variance_rate * (grad * grad - variance);
    return value - decay * value - step_size * mean / (sqrtf(variance) * variance_correction + epsilon);
  }
};

}  // namespace onefit
