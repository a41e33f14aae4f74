// Finds the decoding rows that have a prompt in common, so that attention can read its pages once for all of them.
#pragma once

#include <span>
#include <vector>

#include "generate/scheduler.h"

namespace onefit {

/// Shared pages are read by a further launch in each layer, which pays only if it saves the reading of this much.
/// Up to about here the repeated reads are cheaper on an H100.
constexpr int64_t kLeastSharedBytes = 64 * kMiB;

/// The reads of a page that make `kLeastSharedBytes`. None would do for a model with no full attention.
int64_t least_shared_pages(const CacheLayout& cache);

/// If sharing saves at least `least_pages` reads, orders the chunks, which all decode, so that those with a prefix in
/// common are neighbours, and returns an entry for each of their rows. Otherwise it changes nothing and returns none.
/// Of nested prefixes, such as a system prompt and the questions after it, a row gets the one that saves the most in
/// all.
std::vector<SharedPrefix> find_shared_prefixes(std::span<ScheduledChunk> chunks, const CacheLayout& cache,
                                               int64_t least_pages);

}  // namespace onefit
