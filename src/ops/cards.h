// The cards that are known by name, and how fast a device is taken to be.
#pragma once

#include "ops/target.h"

namespace onefit {

/// What a device sustains, a second. The figures are fixed, so that a plan does not depend on the day.
struct Speeds {
  double tensor_flops;  ///< In 16 bits.
  double f32_flops;
  double bytes;       ///< Read from its memory.
  double link_bytes;  ///< To or from the host.
};

/// Those of the known card that is most like it, in proportion to its SMs.
Speeds speeds_of(const Target& target);

}  // namespace onefit
