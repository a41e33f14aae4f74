// Collectives between GPUs. NCCL is opened at the first use, so that one GPU runs without it.
#pragma once

#include <map>

#include "backends/cuda/kernels.h"
#include "ops/team.h"

struct ncclComm;  // NOLINT(readability-identifier-naming)

namespace onefit::cuda {

class Collectives {
 public:
  void join(const Membership& member);
  void run(const Context& context, const Collective& op) const;

 private:
  std::map<Team, std::shared_ptr<ncclComm>> teams_;
};

}  // namespace onefit::cuda
