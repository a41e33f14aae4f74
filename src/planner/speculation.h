// Speculative decoding's part of a job and of its plan.
#pragma once

#include "planner/dry_run.h"

namespace onefit {

/// Checks the options, and reads the config of what drafts, if the job generates.
void open_drafter(Job& job);

/// For steps within `settings`, of which the device runs at most `most_rows` rows about as fast as one. They have no
/// costs yet.
SpeculationSettings speculation_for(const Job& job, const GenerationSettings& settings, int64_t most_rows);

/// The pages that drafting has a use for, beside those of sequences with `length` tokens.
int64_t drafting_pages(const Job& job, const GenerationSettings& settings, int64_t length);

/// Fills in the costs by which the engine chooses how much to draft.
void price_drafts(const Job& job, GenerationSettings& settings);

}  // namespace onefit
