// Requests and their results.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "onefit/images.h"

namespace onefit {

using Tokens = std::vector<int32_t>;

/// The tokens that may come next.
struct TokenMask {
  std::vector<uint32_t> bits;  ///< Bit i % 32 of word i / 32 allows token i.
  bool may_end = false;        ///< Allows the model's end tokens too.
  std::string error;           ///< If there is one, the completion fails with it.
};

/// Follows one completion. It is given the token that came last, which the first call has not.
using TokenFilter = std::function<TokenMask(std::optional<int32_t>)>;

/// vLLM's sampling parameters.
struct SamplingParams {
  int n = 1;
  std::optional<int64_t> seed;
  double temperature = 1;  ///< Zero is greedy.
  int top_k = 0;           ///< Zero or -1 keeps all.
  double top_p = 1;
  double min_p = 0;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  double repetition_penalty = 1;
  std::map<int32_t, double> logit_bias;
  std::vector<std::string> stop;  ///< Needs `Engine::set_token_bytes`.
  Tokens stop_token_ids;
  bool ignore_eos = false;
  int64_t min_tokens = 0;
  std::optional<int64_t> max_tokens = 16;   ///< None runs to `max_model_len`.
  std::optional<int> logprobs;              ///< Report each sampled token and this many of the likeliest.
  std::optional<int> prompt_logprobs;       ///< The same for each prompt token after the first.
  std::function<TokenFilter()> constraint;  ///< Starts a filter for each completion.
  Tokens allowed_token_ids;                 ///< Empty allows all.
  std::vector<Tokens> bad_words_ids;        ///< Runs of tokens that no completion may hold.
  bool routed_experts = false;              ///< Report a mixture of experts' choices.

  /// As in vLLM, a temperature too small to divide by counts as zero.
  bool is_greedy() const { return temperature < 1e-5; }

  /// Throws an Error that names the first field out of range.
  void check() const;
};

/// A saved adapter that has been checked against an engine. See `Engine::open_adapter`.
struct Adapter;

struct Request {
  Tokens prompt;
  SamplingParams params;
  std::shared_ptr<const Adapter> adapter{};
  Images images{};  ///< In order. The prompt has the config's image_token_id in each position that they take.
};

/// Under the model's own distribution: before penalties, temperature and truncation.
struct LogProb {
  int32_t token = 0;
  float logprob = 0;
  int32_t rank = 0;  ///< One is the likeliest.
};

/// One position: the token that stands there, then the likeliest ones in order.
using LogProbs = std::vector<LogProb>;

/// For each of some positions, the experts that it went to: top k for each layer that has experts.
using RoutedExperts = std::vector<std::vector<int16_t>>;

struct Completion {
  Tokens tokens;                           ///< With the token that ended it.
  std::string finish_reason;               ///< "stop" or "length"; from a `Service` also "error".
  std::optional<int32_t> stop_token;       ///< Set if one of `stop_token_ids` ended it.
  std::optional<std::string> stop_string;  ///< Set if one of `stop` ended it.
  std::vector<LogProbs> logprobs;
  std::string error;
  int64_t draft_tokens = 0;        ///< That speculative decoding checked for it,
  int64_t accepted_tokens = 0;     ///< and those of them that were right.
  RoutedExperts routed_experts{};  ///< For each token: those of the position that it was sampled at.
};

struct Result {
  std::vector<Completion> completions;
  std::vector<LogProbs> prompt_logprobs;  ///< From the second token on.
  int64_t cached_tokens = 0;              ///< Of the prompt, found in the prefix cache.
};

struct NewToken {
  int64_t request = 0;
  int completion = 0;
  int32_t token = 0;
  bool last = false;
};

/// Called after each step with the tokens that it made. An exception from it abandons the requests.
using TokenListener = std::function<void(const std::vector<NewToken>&)>;

}  // namespace onefit
