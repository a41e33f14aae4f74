// Which libraries and builds are known to compute rightly. Plain functions of versions, so they are tested without a
// GPU.
#pragma once

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "ops/target.h"

namespace onefit::cuda {

inline void check_nccl(int version) {
  require(version >= 22800, "Several GPUs need NCCL 2.28 or later, and libnccl.so.2 is ", version / 10000, ".",
          version / 100 % 100, ". Install onefit[cuda].");
}

/// The capability that a card is planned and run as. If the build has nothing for it but the PTX for 7.5, which lacks
/// bf16, it is taken for a card of that generation.
inline int usable_capability(int card, const std::vector<int>& compiled) {
  const bool has_bf16 = std::ranges::any_of(compiled, [card](int each) { return each >= 80 && each <= card; });
  return has_bf16 || std::ranges::count(compiled, 75) == 0 ? card : std::min(card, 75);
}

/// `compiled_for` is the compute capability, times ten, of the kernels that the card would run; zero if there are none.
/// They must have bf16 if the plan does.
inline void check_kernels(const Target& target, int compiled_for) {
  require(compiled_for >= (target.has_bf16() ? 80 : 75), "onefit was built without kernels for ", target.name,
          ". Install it again with the default architectures, or with -Ccmake.define.ONEFIT_CUDA_ARCHS=", target.sm,
          target.sm == 90 ? "a" : "", "-real.");
}

}  // namespace onefit::cuda
