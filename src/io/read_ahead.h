// From files to a device, through one fixed buffer.
#pragma once

#include <functional>
#include <vector>

#include "onefit/engine.h"
#include "ops/device.h"

namespace onefit {

struct Chunk {
  FileRegion region;
  std::function<void(std::byte*)> consume;  ///< In order. Its ops may read the bytes where they lie.
};

constexpr int64_t kMostChunkBytes = 4 * kMiB;

/// The size that chunks should keep to, and that of the whole buffer.
int64_t chunk_bytes(const Target& target);
int64_t read_buffer_bytes(const Target& target);

void read_ahead(Device& device, const std::vector<Chunk>& chunks, const LoadListener& listener);

}  // namespace onefit
