// Collectives between GPUs, by NCCL.
#pragma once

#include <map>

#include "backends/cuda/kernels.h"
#include "ops/team.h"

namespace onefit::cuda {

class Collectives {
 public:
  void join(const Membership& member);
  void run(const Context& context, const Collective& op) const;

 private:
  std::map<Team, std::shared_ptr<void>> teams_;
};

}  // namespace onefit::cuda
