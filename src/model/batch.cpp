#include "model/batch.h"

namespace onefit {

int32_t Segments::add(int64_t rows, int32_t parent) {
  starts.push_back(starts.back() + static_cast<int32_t>(rows));
  parents.push_back(parent);
  return size32(parents) - 1;
}

Sequences Segments::stage(StagingBuffer& staging, const SequenceLimits& limits, bool shared) const {
  return {staging.add(starts, limits.sequences + 1), shared ? staging.add(parents, limits.sequences) : Tensor{},
          limits};
}

}  // namespace onefit
