#pragma once

#include <limits>
#include <vector>

#include "onefit/generation.h"

namespace onefit {

/// Has a batch of requests go on from the tokens that they have, and end before all of them have. An unfinished
/// completion has no `finish_reason`.
struct Continuation {
  std::vector<Result> results;                          ///< So far, for the first requests or for all.
  size_t awaited = std::numeric_limits<size_t>::max();  ///< The first so many requests run to their end,
  int64_t least_steps = 0;                              ///< and the others for at least so many steps.
};

inline bool is_finished(const Result& result) {
  for (const Completion& completion : result.completions) {
    if (completion.finish_reason.empty()) return false;
  }
  return !result.completions.empty();
}

}  // namespace onefit
