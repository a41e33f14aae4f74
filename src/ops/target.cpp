#include "ops/target.h"

#include <vector>

#include "base/numeric.h"

namespace onefit {
namespace {

/// Memory is what a process can get: the card's size less the driver's own share.
const std::vector<Target>& known_targets() {
  static const std::vector<Target> targets{
      {"t4", 75, 40, 15095 * kMiB},         {"a10", 86, 72, 22500 * kMiB},      {"a100-40gb", 80, 108, 40326 * kMiB},
      {"a100-80gb", 80, 108, 81037 * kMiB}, {"rtx3090", 86, 82, 24124 * kMiB},  {"l4", 89, 58, 22500 * kMiB},
      {"l40s", 89, 142, 45457 * kMiB},      {"rtx4090", 89, 128, 24080 * kMiB}, {"h100", 90, 132, 81079 * kMiB},
      {"h200", 90, 132, 143155 * kMiB},     {"b200", 100, 148, 182000 * kMiB},  {"rtx5090", 120, 170, 32000 * kMiB},
  };
  return targets;
}

}  // namespace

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

std::vector<std::string> list_targets() {
  std::vector<std::string> names;
  for (const Target& target : known_targets()) names.push_back(target.name);
  return names;
}

Target named_target(const std::string& name) {
  for (const Target& target : known_targets()) {
    if (target.name == name) return target;
  }
  fail("target=\"", name, "\" is not known; use one of: ", join(list_targets()), ".");
}

}  // namespace onefit
