#include "ops/target.h"

#include "base/numeric.h"

namespace onefit {

int64_t Target::overhead() const {
  // OpenBLAS packs its operands into a buffer of its own for each thread.
  // Gloo sums through two segments of 1 MiB.
  if (!is_gpu()) return 2 * kMiB * (processors + process_groups);
  // A context reserves a stack for every thread that can be resident. Libraries, kernels and graphs come on top.
  const int64_t threads_per_sm = sm == 75 ? 1024 : (sm == 80 || sm == 90 || sm / 10 == 10) ? 2048 : 1536;
  // NCCL loads its kernels once, and has buffers for each communicator and channel.
  const int64_t nccl = process_groups > 0 ? (512 + 512 * process_groups) * kMiB : 0;
  return processors * threads_per_sm * 1600 + 200 * kMiB + nccl;
}

}  // namespace onefit
