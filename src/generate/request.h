// Checks that requests pass before any of them starts.
#pragma once

#include <string>

#include "generate/settings.h"

namespace onefit {

/// Refuses an id that the model has no row for. `what` names the list in the message.
void check_ids(const std::string& what, const Tokens& ids, int64_t vocabulary);

/// Refuses an empty prompt, and one that leaves no room for a new token within `length`.
void check_prompt(const std::string& what, const Tokens& prompt, int64_t vocabulary, int64_t length);

/// The ranges of the parameters, and the ids in them.
void check_params(const SamplingParams& params, int64_t vocabulary);

void check_requests(const std::vector<Request>& requests, const Vocabulary& vocabulary,
                    const GenerationSettings& settings);

}  // namespace onefit
