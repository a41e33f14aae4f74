#pragma once

#include "onefit/training.h"

namespace onefit {

/// Refuses by name an option that is out of range, or that disagrees with another.
void check_options(const TrainOptions& options);

}  // namespace onefit
