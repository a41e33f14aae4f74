#pragma once

#include <map>
#include <string>
#include <vector>

#include "generate/pages.h"

namespace onefit {

/// One completion in the making: how its next token is drawn, and when it ends.
class Sequence {
 public:
  /// Makes `result.completions[index]`, within `max_length`. The first one also scores the prompt, if that is asked.
  Sequence(const Request& request, Result& result, int index, const Vocabulary& vocabulary, int64_t max_length,
           uint64_t key);

  const SamplingParams& params() const { return request_.params; }
  Result& result() const { return result_; }
  int index() const { return index_; }

  /// The prompt and the new tokens that the host has read.
  const Tokens& tokens() const { return tokens_; }

  /// With the tokens that are drawn but still on the device.
  int64_t length() const { return std::ssize(tokens_) + in_flight_; }

  bool finished() const { return !completion().finish_reason.empty(); }
  bool wants_more() const { return !finished() && length() < limit_; }

  /// The positions below this are to be scored for the prompt token that follows each.
  int64_t positions_to_score() const;

  /// Whether a draw depends on the tokens before it, which the host must then have read.
  bool is_penalised() const;

  /// Starts the draw of the next token from row `row` of a step's logits, and appends the changes to that row.
  Sampler draw(int32_t row, std::vector<LogitEdit>& edits);

  /// The row of the last draw.
  int32_t drawn_row() const { return drawn_row_; }

  /// Takes the result of the oldest draw. `logprobs` is dropped unless it was asked for.
  void accept(int32_t token, LogProbs logprobs);

  // The scheduler's accounts.
  PageList held;
  int64_t computed = 0;  ///< Positions whose keys are in `held`, or on their way there.
  int64_t furthest = 0;  ///< The most that `computed` has been; a preemption does not undo it.

 private:
  Completion& completion() const { return result_.completions[index_]; }
  int64_t new_tokens() const { return length() - std::ssize(request_.prompt); }
  std::optional<std::string> match_stop_string(int32_t token);

  const Request& request_;
  Result& result_;
  int index_;
  const Vocabulary& vocabulary_;
  int64_t limit_;
  uint64_t key_;
  Tokens tokens_;
  int in_flight_ = 0;
  int32_t drawn_row_ = -1;
  std::map<int32_t, int> drawn_counts_;  // for penalties; a prompt's tokens are there with zero
  std::string text_;                     // for stop strings
};

}  // namespace onefit
