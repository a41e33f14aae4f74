// Threads that read files into one fixed buffer, ahead of the device that takes the bytes from there.
#pragma once

#include <vector>

#include "base/file.h"

namespace onefit {

/// Region i goes through slot i modulo their number.
struct ReadPlan {
  std::vector<FileRegion> regions;
  std::byte* buffer = nullptr;  ///< From `Backend::host_memory`.
  int64_t slot_bytes = 0;
  int64_t slots = 0;
  int64_t threads = 0;

  std::byte* place_of(int64_t index) const { return buffer + index % slots * slot_bytes; }
};

/// Takes the regions in order.
class ReadRing {
 public:
  virtual ~ReadRing() = default;

  /// The ops that follow may read the region where it lies.
  virtual void await(int64_t index) = 0;

  /// A later region may have its slot once the ops so far have ended.
  virtual void give_back(int64_t index) = 0;
};

}  // namespace onefit
