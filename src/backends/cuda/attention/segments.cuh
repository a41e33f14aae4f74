// Packed segments on the device, which alone knows their lengths: who sees whom.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

/// The last index below `count` whose `value_of` is at most `bound`, or zero. The values do not fall.
template <class ValueOf>
__device__ __forceinline__ int last_at_most(int count, int bound, const ValueOf& value_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (value_of(middle) <= bound ? low : high) = middle;
  }
  return low;
}

struct Segments {
  const int32_t *starts, *parents, *lookahead;
  int count;
  int window;  ///< Without one, longer than any sequence.

  explicit Segments(const Attention& op)
      : starts(op.sequences.starts.row<int32_t>()),
        parents(op.sequences.parents.row<int32_t>()),
        lookahead(op.lookahead.row<int32_t>()),
        count(narrow(op.sequences.count())),
        window(op.heads.window > 0 ? op.heads.window : 1 << 30) {}

  __device__ int length(int segment) const { return starts[segment + 1] - starts[segment]; }
  __device__ int parent(int segment) const { return parents == nullptr ? -1 : parents[segment]; }

  __device__ int segment_of(int row) const {
    return last_at_most(count, row, [this](int segment) { return starts[segment]; });
  }

  /// The segment after this one and its children.
  __device__ int end_of_family(int segment) const {
    int end = segment + 1;
    while (end < count && parent(end) == segment) ++end;
    return end;
  }

  /// How many later rows of its segment a query sees.
  __device__ int ahead(int row) const { return lookahead == nullptr ? 0 : lookahead[row]; }

  /// How many earlier rows of its segment see a key.
  __device__ int behind(int row, int segment) const {
    if (lookahead == nullptr) return 0;
    return last_at_most(row - starts[segment] + 1, 0, [&](int back) { return back - lookahead[row - back]; });
  }
};

}  // namespace onefit::cuda
