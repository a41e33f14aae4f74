// The head of a reward model: one value for each wanted row.
#pragma once

#include "base/json_fwd.h"
#include "model/heads/language.h"

namespace onefit {

/// Puts it in the place of the language-model head.
void use_scalar_head(const JsonFile& config, ModelSpec& spec);

/// Waits for them. `capacity` is the most rows that any batch wants.
std::vector<float> compute_values(const ForwardPass& pass, int64_t capacity);

/// As `score_targets`, with each row's value as its `logprob`. The targets are not read.
void score_values(const ForwardPass& pass, const Scoring& scoring, int64_t chunk);

}  // namespace onefit
