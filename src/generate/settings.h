// What stays fixed while an engine generates.
#pragma once

#include <string>
#include <vector>

#include "cache/layout.h"
#include "onefit/generation.h"

namespace onefit {

struct Vocabulary {
  int64_t size = 0;     ///< Of the head.
  int64_t sampled = 0;  ///< Ids from here on are never sampled.
  Tokens end_tokens;
  std::vector<std::string> bytes;  ///< What each id adds to a text. Empty until the user gives it.
};

struct GenerationSettings {
  int64_t length = 0;        ///< The most tokens in a sequence.
  int64_t sequences = 0;     ///< The most sequences in a step.
  int64_t tokens = 0;        ///< The most tokens in a step; at least `sequences`.
  int64_t top_tokens = 0;    ///< The most log-probabilities that a position may ask for.
  int64_t pages = 0;         ///< The most pages; at least those of one sequence.
  int64_t cache_offset = 0;  ///< Where in the arena they start.
  bool prefix_caching = true;

  /// Of the prefill chunks of a step.
  SequenceLimits attention() const { return {sequences, tokens, length}; }
};

}  // namespace onefit
