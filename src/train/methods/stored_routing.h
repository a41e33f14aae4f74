// The sampler's choices of experts in a checkpoint. A token has hundreds, so they are a string and no array of JSON.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "onefit/generation.h"

namespace onefit {

/// A string of numbers for each token.
std::vector<std::string> write_routed_experts(const RoutedExperts& experts);

/// The field routed_experts, if there is one.
RoutedExperts read_routed_experts(const JsonFile& fields);

}  // namespace onefit
