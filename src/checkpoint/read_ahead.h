// Threads that read files into one fixed buffer, ahead of the device that takes the bytes from there.
#pragma once

#include <functional>
#include <vector>

#include "onefit/engine.h"
#include "ops/device.h"

namespace onefit {

struct Chunk {
  int64_t bytes = 0;
  std::function<void(std::byte*)> read;     ///< On any thread.
  std::function<void(std::byte*)> consume;  ///< On the caller's, in order. Its ops may read the bytes where they lie.
};

/// The size that chunks should keep to, and that of the whole buffer.
int64_t chunk_bytes(const Target& target);
int64_t read_buffer_bytes(const Target& target);

void read_ahead(Device& device, const std::vector<Chunk>& chunks, const LoadListener& listener);

}  // namespace onefit
