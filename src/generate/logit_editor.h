#pragma once

#include <unordered_map>
#include <vector>

#include "onefit/generation.h"
#include "ops/formulas.h"

namespace onefit {

/// Follows one completion, and keeps the `LogitEdit`s of its penalties and its `logit_bias`. A new token changes only
/// one of them.
class LogitEditor {
 public:
  static bool applies_to(const SamplingParams& params) {
    return is_penalised(params) || !params.logit_bias.empty() || params.min_tokens > 0;
  }

  LogitEditor(const SamplingParams& params, const Tokens& prompt);

  /// Appends the edits to row `row` of the logits, from which the token after `completion` is sampled. The tokens in
  /// `held_back`, which must all differ, may not come yet.
  void append(int32_t row, const Tokens& completion, const Tokens& held_back, std::vector<LogitEdit>& edits);

 private:
  struct Entry {
    size_t index = 0;  ///< In `edits_`.
    int count = 0;     ///< In the completion.
  };

  static bool is_penalised(const SamplingParams& params) {
    return params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
  }

  Entry& entry_of(int32_t token);

  const SamplingParams& params_;
  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, Entry> entries_;
  size_t counted_ = 0;  // of the completion's tokens
};

}  // namespace onefit
