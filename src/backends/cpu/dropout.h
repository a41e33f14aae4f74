// The CPU's dropout masks. A checkpoint resumes bit for bit only while they stay the same, so they do not follow the
// GPU's, whose generator is chosen for speed.
#pragma once

#include "base/random.h"

namespace onefit::cpu {

/// What an element is multiplied by. `key` is derived from the op's and the row's.
ONEFIT_SHARED float mask_factor(uint64_t key, uint32_t col, float rate) {
  return random_unit(key, col) < rate ? 0 : 1 / (1 - rate);
}

}  // namespace onefit::cpu
