#pragma once

#include <string>
#include <vector>

#include "generate/settings.h"
#include "onefit/generation.h"

namespace onefit {

/// Follows one completion, and says which tokens its constraint, allowed ids and bad words leave to sample from.
class TokenMasker {
 public:
  struct Choice {
    std::vector<uint32_t> bits;  ///< As in `TokenMask`, for the tokens that can be sampled.
    std::string dead_end;        ///< If no token is left: the option that is to blame, and why.
  };

  static bool applies_to(const SamplingParams& params) {
    return params.constraint || !params.allowed_token_ids.empty() || !params.bad_words_ids.empty();
  }

  TokenMasker(const SamplingParams& params, const Vocabulary& vocabulary);

  /// Once before each token, with those of the completion so far, and those that may not come yet. The first call may
  /// come in the middle of a completion.
  Choice next(const Tokens& completion, const Tokens& held_back);

 private:
  const SamplingParams& params_;
  const Vocabulary& vocabulary_;
  TokenFilter filter_;
  size_t asked_ = 0;  // of the filter
};

}  // namespace onefit
