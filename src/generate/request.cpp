#include "generate/request.h"

#include <algorithm>
#include <cmath>

#include "generate/prompt_images.h"

namespace onefit {

void SamplingParams::check() const {
  constexpr int kMostCompletions = 16384;
  const auto check_penalty = [](const char* name, double value) {
    require(std::abs(value) <= 2, name, " must be from -2 to 2, not ", value, ".");
  };
  require(n >= 1 && n <= kMostCompletions, "n must be from 1 to ", kMostCompletions, ", not ", n, ".");
  require(temperature >= 0 && std::isfinite(static_cast<float>(temperature)),
          "temperature must be finite and at least 0, not ", temperature, ".");
  require(top_k >= -1, "top_k must be at least 1, or 0 to keep all tokens, not ", top_k, ".");
  require(top_p > 0 && top_p <= 1, "top_p must be above 0 and at most 1, not ", top_p, ".");
  require(min_p >= 0 && min_p <= 1, "min_p must be from 0 to 1, not ", min_p, ".");
  check_penalty("presence_penalty", presence_penalty);
  check_penalty("frequency_penalty", frequency_penalty);
  require(repetition_penalty > 0 && std::isnormal(static_cast<float>(repetition_penalty)),
          "repetition_penalty must be finite and above 0, not ", repetition_penalty, ".");
  for (const auto& [token, bias] : logit_bias) {
    require(!std::isnan(bias), "logit_bias of token ", token, " must be a number.");
  }
  require(std::ranges::none_of(stop, &std::string::empty), "stop cannot hold an empty string.");
  require(std::ranges::none_of(bad_words_ids, &Tokens::empty), "bad_words cannot hold a word of no tokens.");
  require(min_tokens >= 0, "min_tokens must be at least 0, not ", min_tokens, ".");
  if (max_tokens) {
    require(*max_tokens >= 1, "max_tokens must be at least 1, not ", *max_tokens, ".");
    require(min_tokens <= *max_tokens, "min_tokens (", min_tokens, ") must be at most max_tokens (", *max_tokens, ").");
  }
  require(!constraint || (min_tokens == 0 && !ignore_eos),
          "structured_outputs decides where the text may end, so leave out min_tokens and ignore_eos.");
  require(logprobs.value_or(0) >= 0, "logprobs must be at least 0, not ", logprobs.value_or(0), ".");
  require(prompt_logprobs.value_or(0) >= 0, "prompt_logprobs must be at least 0, not ", prompt_logprobs.value_or(0),
          ".");
}

void check_ids(const std::string& what, const Tokens& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    require(id >= 0 && id < vocabulary, what, " holds the token id ", id, ", but the model's ids go from 0 to ",
            vocabulary - 1, ". Use the model's own tokenizer.");
  }
}

void check_prompt(const std::string& what, const Tokens& prompt, int64_t vocabulary, int64_t length) {
  require(!prompt.empty(), what, " is empty; give it at least one token.");
  require(std::ssize(prompt) < length, what, " has ", prompt.size(), " tokens, which leaves no room for a new one ",
          "within max_model_len=", length, ". Shorten it, or raise max_model_len.");
  check_ids(what, prompt, vocabulary);
}

void check_params(const SamplingParams& params, int64_t vocabulary) {
  params.check();
  check_ids("stop_token_ids", params.stop_token_ids, vocabulary);
  check_ids("allowed_token_ids", params.allowed_token_ids, vocabulary);
  for (const Tokens& word : params.bad_words_ids) check_ids("bad_words", word, vocabulary);
  for (const auto& [token, bias] : params.logit_bias) check_ids("logit_bias", {token}, vocabulary);
}

void check_requests(const std::vector<Request>& requests, const Vocabulary& vocabulary,
                    const GenerationSettings& settings) {
  for (size_t index = 0; index < requests.size(); ++index) {
    const Tokens& prompt = requests[index].prompt;
    const SamplingParams& params = requests[index].params;
    check_prompt(concat("Prompt ", index), prompt, vocabulary.size, settings.length);
    check_images(concat("Prompt ", index), requests[index], vocabulary, settings);
    check_params(params, vocabulary.size);
    const int asked = std::max(params.logprobs.value_or(0), params.prompt_logprobs.value_or(0));
    require(asked <= settings.top_tokens, "Prompt ", index, " asks for ", asked, " logprobs a position, but at most ",
            settings.top_tokens, " were planned. Ask for fewer, or raise max_logprobs.");
    require(params.stop.empty() || !vocabulary.bytes.empty(),
            "stop strings need the bytes of each token; call set_token_bytes first.");
  }
}

}  // namespace onefit
