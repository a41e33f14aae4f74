#pragma once

#include <cuda.h>

#include "ops/backend.h"

namespace onefit::cuda {

/// Host memory that kernels reach under the same address. It is taken and let go with the device's context current.
HostMemory allocate_pinned(CUdevice device, int64_t bytes);

}  // namespace onefit::cuda
