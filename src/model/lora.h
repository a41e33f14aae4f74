#pragma once

#include <set>
#include <string>

#include "model/spec.h"
#include "onefit/options.h"

namespace onefit {

/// An adapter's settings, and the modules of one model that they select.
struct AdapterSpec {
  LoraOptions options;
  std::set<std::string> modules;

  /// Products want multiples of 8. The extra ranks start at zero, and their gradient keeps them there.
  int64_t padded_rank() const { return round_up(options.r, 8); }

  /// What multiplies B · A.
  float scale() const;
};

/// Selects modules by PEFT's rules. A target that selects nothing is an error.
AdapterSpec select_modules(const ModelSpec& model, LoraOptions options);

}  // namespace onefit
