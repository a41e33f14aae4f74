#pragma once

#include <cstddef>
#include <cstdint>

namespace onefit::cuda {

/// Host memory that the current context's kernels reach under the same address. A forked child does not have it.
std::byte* allocate_pinned(int64_t bytes);

void free_pinned(std::byte* memory, int64_t bytes);

}  // namespace onefit::cuda
