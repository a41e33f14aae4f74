#pragma once

#include <vector>

#include "base/json_fwd.h"

namespace onefit {

/// The angle by which each pair of a head's dimensions turns per position, with the config's scaling applied.
std::vector<float> rope_frequencies(const JsonFile& config, int head_dim);

}  // namespace onefit
