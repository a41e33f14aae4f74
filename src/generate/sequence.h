#pragma once

#include <deque>
#include <string>
#include <vector>

#include "cache/prefix_cache.h"
#include "generate/logit_editor.h"
#include "generate/prompt_images.h"
#include "generate/settings.h"
#include "generate/slots.h"
#include "generate/token_masker.h"

namespace onefit {

/// One completion in the making: how its next token is sampled, and when it ends.
class Sequence {
 public:
  /// Makes `result.completions[index]`, within `max_length`. The first one also scores the prompt, if that is asked.
  /// `key` seeds a request that brings no seed. It goes on from the tokens that the completion has.
  Sequence(int64_t request_id, const Request& request, Result& result, int index, const Vocabulary& vocabulary,
           int64_t max_length, uint64_t key);

  int64_t request_id() const { return request_id_; }
  const Adapter* adapter() const { return request_.adapter.get(); }
  const SamplingParams& params() const { return request_.params; }
  Result& result() const { return result_; }
  Completion& completion() const { return result_.completions[index_]; }
  int index() const { return index_; }

  /// The prompt and the new tokens that the host has read.
  const Tokens& tokens() const { return tokens_; }

  const PromptImages& images() const { return images_; }

  /// With the tokens that are sampled but still on the device.
  int64_t length() const { return std::ssize(tokens_) + in_flight_; }

  bool finished() const { return !completion().finish_reason.empty(); }
  bool wants_more() const { return !finished() && length() < limit_; }

  /// How many more tokens it may sample.
  int64_t room() const { return limit_ - length(); }

  /// The positions below this are to be scored for the prompt token that follows each.
  int64_t positions_to_score() const;

  /// How much of the prompt later sequences are likely to start with: the request's other completions, and the next
  /// turn of a chat, whose template may write the generation prompt differently once it has been answered.
  int64_t common_tokens() const;

  /// How the token at that position is sampled.
  Sampler sampler(int64_t position) const;

  /// Takes the other's random numbers, so that alike logits give the same tokens.
  void share_noise(const Sequence& other) { key_ = other.key_; }

  /// Says that the next token is being sampled from row `row` of a step's logits.
  void await_sample(int32_t row);

  /// Whether its logits are changed before each sample, by rules that read the tokens so far.
  bool is_steered() const { return TokenMasker::applies_to(params()) || LogitEditor::applies_to(params()); }

  /// Appends the changes to that row, and its row of a `MaskLogits` if some tokens are ruled out. All earlier tokens
  /// must have been accepted by now.
  void steer(std::vector<LogitEdit>& edits, std::vector<uint32_t>& masks);

  /// The row of the last sample.
  int32_t sampled_row() const { return sampled_row_; }

  /// Takes the result of the oldest sample. `logprobs` is dropped unless it was asked for.
  void accept(int32_t token, LogProbs logprobs);

  void fail(std::string reason);

  // The scheduler's accounts.
  int slot = kNoSlot;
  SequencePages held;
  int64_t computed = 0;  ///< Positions whose keys are in `held`, or on their way there.
  int64_t furthest = 0;  ///< The most that `computed` has been; a preemption does not undo it.
  Tokens drafts;         ///< Guesses of its next tokens, which the step under way has yet to check.

 private:
  Tokens held_back() const;
  void add_mask(const Tokens& held_back, std::vector<uint32_t>& masks);
  std::optional<std::string> match_stop_string(int32_t token);

  int64_t request_id_;
  const Request& request_;
  Result& result_;
  int index_;
  const Vocabulary& vocabulary_;
  int64_t limit_;
  uint64_t key_;
  Tokens tokens_;
  PromptImages images_{request_, vocabulary_};
  int in_flight_ = 0;
  int32_t sampled_row_ = -1;
  std::string text_;  // for stop strings
  std::optional<LogitEditor> editor_;
  std::optional<TokenMasker> masker_;
  std::string dead_end_;  // why the sampling under way had no token to choose
};

/// Adds a sequence for each completion of the request.
void add_sequences(std::deque<Sequence>& sequences, int64_t request_id, const Request& request, Result& result,
                   const Vocabulary& vocabulary, int64_t max_length, uint64_t key);

}  // namespace onefit
