#include "generate/sequence.h"

#include <algorithm>

#include "model/headroom.h"

namespace onefit {
namespace {

bool contains(const Tokens& tokens, int32_t token) { return std::ranges::find(tokens, token) != tokens.end(); }

uint64_t request_key(const SamplingParams& params, uint64_t key, int64_t request_id) {
  return params.seed ? derive_key(*params.seed, Stream::requests) : derive_key(key, request_id);
}

}  // namespace

void add_sequences(std::deque<Sequence>& sequences, int64_t request_id, const Request& request, Result& result,
                   const Vocabulary& vocabulary, int64_t max_length, uint64_t key) {
  result.completions.resize(request.params.n);
  for (int index = 0; index < request.params.n; ++index) {
    sequences.emplace_back(request_id, request, result, index, vocabulary, max_length, key);
  }
}

Sequence::Sequence(int64_t request_id, const Request& request, Result& result, int index, const Vocabulary& vocabulary,
                   int64_t max_length, uint64_t key)
    : request_id_(request_id),
      request_(request),
      result_(result),
      index_(index),
      vocabulary_(vocabulary),
      limit_(std::min(max_length,
                      std::ssize(request.prompt) + std::min(max_length, params().max_tokens.value_or(max_length)))),
      key_(derive_key(request_key(params(), key, request_id), index)),
      tokens_(request.prompt) {
  for (const int32_t token : completion().tokens) {
    tokens_.push_back(token);
    if (!params().stop.empty() && token < std::ssize(vocabulary.bytes)) text_ += vocabulary.bytes[token];
  }
}

int64_t Sequence::positions_to_score() const {
  return index_ == 0 && params().prompt_logprobs ? std::ssize(request_.prompt) - 1 : 0;
}

int64_t Sequence::common_tokens() const {
  constexpr int64_t kLongestGenerationPrompt = 64;
  const Tokens& prompt = request_.prompt;
  const int64_t last = std::ssize(prompt) - 1;  // which each sequence computes itself
  // A generation prompt is what follows the token that ends the last turn.
  for (int64_t end = last; end > std::max<int64_t>(0, last - kLongestGenerationPrompt); --end) {
    if (contains(vocabulary_.end_tokens, prompt[end - 1])) return end;
  }
  return last;
}

/// The endings that `min_tokens` rules out for the next token.
Tokens Sequence::held_back() const {
  if (std::ssize(completion().tokens) >= params().min_tokens) return {};
  Tokens endings = vocabulary_.end_tokens;
  endings.insert(endings.end(), params().stop_token_ids.begin(), params().stop_token_ids.end());
  std::ranges::sort(endings);
  endings.erase(std::ranges::unique(endings).begin(), endings.end());
  return endings;
}

void Sequence::add_mask(const Tokens& held_back, std::vector<uint32_t>& masks) {
  if (!masker_) masker_.emplace(params(), vocabulary_);
  const auto [bits, dead_end] = masker_->next(completion().tokens, held_back);
  dead_end_ = dead_end;
  if (!dead_end.empty()) return;
  masks.push_back(sampled_row_);
  masks.insert(masks.end(), bits.begin(), bits.end());
}

void Sequence::steer(std::vector<LogitEdit>& edits, std::vector<uint32_t>& masks) {
  if (finished()) return;  // its last token came while this step was already queued
  const Tokens endings = held_back();
  if (TokenMasker::applies_to(params())) add_mask(endings, masks);
  if (!LogitEditor::applies_to(params())) return;
  if (!editor_) editor_.emplace(params(), request_.prompt);
  editor_->append(sampled_row_, completion().tokens, endings, edits);
}

Sampler Sequence::sampler(int64_t position) const {
  const SamplingParams& given = params();
  return {.key = derive_key(key_, position),
          .temperature = given.is_greedy() ? 0 : static_cast<float>(given.temperature),
          .top_p = static_cast<float>(given.top_p),
          .min_p = static_cast<float>(given.min_p),
          .top_k = std::max(given.top_k, 0)};
}

void Sequence::await_sample(int32_t row) {
  ++in_flight_;
  sampled_row_ = row;
}

/// Of the stop strings that end within this token, the one that starts first.
std::optional<std::string> Sequence::match_stop_string(int32_t token) {
  if (params().stop.empty() || token >= std::ssize(vocabulary_.bytes)) return {};
  const size_t before = text_.size();
  text_ += vocabulary_.bytes[token];
  if (std::ssize(completion().tokens) <= params().min_tokens) return {};
  std::optional<std::string> match;
  size_t start = std::string::npos;
  for (const std::string& stop : params().stop) {
    if (const size_t at = text_.find(stop, before - std::min(before, stop.size() - 1)); at < start) {
      start = at;
      match = stop;
    }
  }
  return match;
}

void Sequence::fail(std::string reason) {
  completion().finish_reason = "error";
  completion().error = std::move(reason);
}

void Sequence::accept(int32_t token, LogProbs logprobs) {
  Completion& made = completion();
  --in_flight_;
  if (!dead_end_.empty()) return fail(dead_end_);
  if (token == kNoToken) return fail(concat("The model's logits are not finite. ", kOverflowAdvice));
  tokens_.push_back(token);
  made.tokens.push_back(token);
  if (params().logprobs) made.logprobs.push_back(std::move(logprobs));

  const bool is_end = !params().ignore_eos && contains(vocabulary_.end_tokens, token);
  if (!is_end && contains(params().stop_token_ids, token)) made.stop_token = token;
  if (!is_end && !made.stop_token) made.stop_string = match_stop_string(token);
  if (is_end || made.stop_token || made.stop_string) {
    made.finish_reason = "stop";
  } else if (std::ssize(tokens_) == limit_) {
    made.finish_reason = "length";
  }
  if (!finished()) return;
  editor_.reset();
  masker_.reset();
}

}  // namespace onefit
