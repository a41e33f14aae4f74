#pragma once

#include <memory>

#include "ops/backend.h"

namespace onefit::cpu {

/// The processor and its memory, within this process's affinity mask and its container's limit.
DeviceState probe();

std::unique_ptr<Backend> make_backend(const Target& target);

}  // namespace onefit::cpu
