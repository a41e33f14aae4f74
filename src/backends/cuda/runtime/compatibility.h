// Which libraries and builds are known to compute rightly. Plain functions of versions, so they are tested without a
// GPU.
#pragma once

#include "base/error.h"
#include "ops/target.h"

namespace onefit::cuda {

inline void check_nccl(int version) {
  require(version >= 22800, "Several GPUs need NCCL 2.28 or later, and libnccl.so.2 is ", version / 10000, ".",
          version / 100 % 100, ". Install onefit[cuda].");
}

/// `compiled_for` is the compute capability, times ten, of the kernels that the card would run; zero if there are none.
/// Kernels are chosen by the card, and those compiled for 7.5 lack the bf16 instructions that a newer card is given.
inline void check_kernels(const Target& target, int compiled_for) {
  require(compiled_for >= (target.has_bf16() ? 80 : 75), "onefit was built without kernels for ", target.name,
          ". Install it again with the default architectures, or with -Ccmake.define.ONEFIT_CUDA_ARCHS=", target.sm,
          target.sm == 90 ? "a" : "", "-real.");
}

}  // namespace onefit::cuda
