#pragma once

#include "onefit/training.h"

namespace onefit {

// Each refuses by name a value that is out of range.
void check_count(const char* name, int64_t value);    ///< From one on.
void check_amount(const char* name, double value);    ///< From zero on.
void check_positive(const char* name, double value);  ///< Above zero.

/// Refuses by name an option that is out of range, or that disagrees with another.
void check_options(const TrainOptions& options);

}  // namespace onefit
