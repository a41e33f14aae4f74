#pragma once

#include <filesystem>
#include <limits>
#include <memory>

#include "ops/backend.h"

namespace onefit::cpu {

struct Allowance {
  int64_t total = std::numeric_limits<int64_t>::max();
  int64_t free = std::numeric_limits<int64_t>::max();
};

/// The memory that this process's control groups allow. `root` is that of the file system.
Allowance container_allowance(const std::filesystem::path& root);

/// The processor and its memory, within this process's affinity mask and its container's limit.
DeviceState probe();

std::unique_ptr<Backend> make_backend(const Target& target);

}  // namespace onefit::cpu
