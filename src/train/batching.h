#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/numeric.h"

namespace onefit {

/// Which examples each optimiser step takes. It is a pure function of the seed, the epoch and the step, so a run that
/// resumes needs no state from it.
struct Batching {
  int64_t examples = 0;
  int64_t batch_size = 1;
  int64_t accumulation = 1;
  bool drop_last = false;  ///< Leaves out an epoch's last batch if it is short.

  int64_t batches() const { return drop_last ? examples / batch_size : ceil_div(examples, batch_size); }
  int64_t steps_per_epoch() const { return ceil_div(batches(), accumulation); }
  int64_t examples_per_step() const { return batch_size * accumulation; }

  /// The examples of an epoch, in order. With no seed they keep their own.
  std::vector<int64_t> order(int64_t epoch, std::optional<uint64_t> seed) const;

  /// A step's part of `order`. The last step of an epoch takes what is left.
  std::span<const int64_t> of_step(std::span<const int64_t> order, int64_t step) const;

  /// The share of an epoch that so many steps cover.
  double progress(int64_t steps) const;
};

}  // namespace onefit
