#include "generate/token_masker.h"

#include <algorithm>
#include <functional>

#include "ops/ops.h"

namespace onefit {
namespace {

using Bits = std::vector<uint32_t>;

/// A token past the bits' end is never sampled anyway.
void set(Bits& bits, int32_t token, bool allowed) {
  if (token / 32 >= std::ssize(bits)) return;
  uint32_t& word = bits[token / 32];
  word = allowed ? word | 1U << token % 32 : word & ~(1U << token % 32);
}

bool none(const Bits& bits) { return std::ranges::none_of(bits, std::identity()); }

void keep_only(Bits& bits, const Bits& others) { std::ranges::transform(bits, others, bits.begin(), std::bit_and()); }

bool lacks_only_its_last(const Tokens& word, const Tokens& completion) {
  return word.size() <= completion.size() + 1 && std::equal(word.rbegin() + 1, word.rend(), completion.rbegin());
}

}  // namespace

TokenMasker::TokenMasker(const SamplingParams& params, const Vocabulary& vocabulary)
    : params_(params), vocabulary_(vocabulary), filter_(params.constraint ? params.constraint() : nullptr) {}

TokenMasker::Choice TokenMasker::next(const Tokens& completion, const Tokens& held_back) {
  const auto dead_end = [](const char* option, const std::string& why = "it leaves no token of this model to sample.") {
    return Choice{{}, concat(option, ": ", why)};
  };
  Bits bits(MaskLogits::words(vocabulary_.sampled) - 1, ~0U);
  if (const int64_t last = vocabulary_.sampled % 32; last > 0) bits.back() = (1U << last) - 1;

  if (filter_) {
    TokenMask mask;
    for (; asked_ <= completion.size(); ++asked_)
      mask = filter_(asked_ == 0 ? std::nullopt : std::optional(completion[asked_ - 1]));
    auto& [own, may_end, error] = mask;
    if (!error.empty()) return dead_end("structured_outputs", error);
    own.resize(bits.size());
    for (const int32_t token : vocabulary_.end_tokens) set(own, token, may_end);
    keep_only(bits, own);
    if (none(bits)) return dead_end("structured_outputs");
  }
  for (const int32_t token : held_back) set(bits, token, false);
  if (!params_.allowed_token_ids.empty()) {
    Bits own(bits.size());
    for (const int32_t token : params_.allowed_token_ids) set(own, token, true);
    keep_only(bits, own);
    if (none(bits)) return dead_end("allowed_token_ids");
  }
  for (const Tokens& word : params_.bad_words_ids) {
    if (lacks_only_its_last(word, completion)) set(bits, word.back(), false);
  }
  return none(bits) ? dead_end("bad_words") : Choice{std::move(bits), {}};
}

}  // namespace onefit
