// The language-model head: logits for the next token, and their scores and gradient.
#pragma once

#include "model/forward.h"

namespace onefit {

/// A softmax over the head's first `vocabulary` logits.
struct Distribution {
  int64_t vocabulary = 0;
  float temperature = 1;
  float beta = 1;             ///< Of its divergence from a teacher's. See `DivergenceTerm`.
  float label_smoothing = 0;  ///< Of the targets that it is scored against. See `ScoreLogits`.
};

/// Of all shards' logits, padding included.
int64_t logit_cols(const Model& model);

/// logits = those of the wanted rows from `first` on, gathered from all shards.
void compute_logits(const ForwardPass& pass, const Tensor& logits, int64_t first);

/// The same from any hidden states, which have the model's spare columns. See `Batch::adapters`.
void compute_logits(const Model& model, const Tensor& logits, const Tensor& hidden, const Tensor& adapters);

/// Each has a row for each wanted row.
struct Scoring {
  Tensor scores;     ///< The output: `TokenScore`s.
  Tensor targets;    ///< i32
  Tensor weights{};  ///< fp32. If given, the head's backward pass runs too, for the loss -sum(weights * logprob).
  Tensor entropy_weights{};  ///< fp32, optional beside those: the loss then also has -sum(entropy_weights * entropy).
  /// A pass over the same rows. If given, a row's `logprob` is minus its divergence from the teacher's distribution.
  const ForwardPass* teacher = nullptr;
};

/// Holds the logits of only `chunk` rows at a time, so [tokens, vocabulary] never exists.
void score_targets(const ForwardPass& pass, const Scoring& scoring, Distribution distribution, int64_t chunk);

/// The likeliest token after each wanted row. It takes no more memory than `score_targets`, and waits.
std::vector<int32_t> likeliest_tokens(const ForwardPass& pass, int64_t vocabulary, int64_t chunk);

}  // namespace onefit
