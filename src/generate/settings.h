// What stays fixed while an engine generates.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "cache/layout.h"
#include "model/vision/format.h"
#include "onefit/generation.h"

namespace onefit {

struct Vocabulary {
  int64_t size = 0;     ///< Of the head.
  int64_t sampled = 0;  ///< Ids from here on are never sampled.
  Tokens end_tokens;
  std::vector<std::string> bytes;       ///< What each id adds to a text. Empty until the user gives it.
  std::optional<ImageFormat> images{};  ///< If the model is opened with its vision tower.
};

enum class DraftMethod : uint8_t { none, ngram, draft_model, mtp };

/// The planner's estimates, in seconds. They are fixed, so that which tokens are drafted does not depend on the day.
struct StepCosts {
  std::vector<double> step;   ///< Of a decoding step, by its rows.
  std::vector<double> draft;  ///< Of one further draft for each of so many sequences.
  double prefill = 0;         ///< Of a draft model's reading one token.
  double page = 0;            ///< Of attention's reading one.
  double wait = 0;            ///< For which the device idles if a step is made only after the one before it has ended.
};

struct SpeculationSettings {
  DraftMethod method = DraftMethod::none;
  int64_t drafts = 0;  ///< The most of a sequence in one step.
  int64_t rows = 0;    ///< The most in a step that checks drafts.
  int least_match = 0, most_match = 0;
  bool adaptive = true;
  StepCosts costs{};
};

struct GenerationSettings {
  int64_t length = 0;        ///< The most tokens in a sequence.
  int64_t sequences = 0;     ///< The most sequences in a step.
  int64_t tokens = 0;        ///< The most tokens in a step; at least `sequences`.
  int64_t top_tokens = 0;    ///< The most log-probabilities that a position may ask for.
  int64_t pages = 0;         ///< The most pages; at least those of one sequence.
  int64_t cache_offset = 0;  ///< Where in the arena they start.
  bool prefix_caching = true;
  int64_t image_tokens = 0;  ///< Of the largest image.
  SpeculationSettings speculation{};
  int64_t owner_length = 0;  ///< For a draft model: `length` in the settings of the model that it drafts for.

  bool is_of_draft_model() const { return owner_length > 0; }

  /// The most rows that decode in a step.
  int64_t rows() const { return std::max(sequences, speculation.rows); }

  /// The rows whose logits exist at a time. A step that scores its prompts reads the head once for so many.
  int64_t logit_rows() const {
    constexpr int64_t kMostReads = 128;
    return std::max(rows(), ceil_div(tokens, kMostReads));
  }

  /// The most sequences that have drafts in a step.
  int64_t most_drafting() const { return std::min(sequences, speculation.rows / 2); }

  /// Of the prefill chunks of a step.
  SequenceLimits attention() const { return {rows(), tokens, length}; }
};

}  // namespace onefit
