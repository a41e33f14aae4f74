// Stacked FP8 matrices, for device code.
#pragma once

#include "backends/cuda/e4m3.cuh"
#include "backends/cuda/fp8/fp8.h"

namespace onefit::cuda {

/// A kernel takes it as a `__grid_constant__`, since it is indexed at run time.
struct Fp8Stack {
  static constexpr int kSlices = FusedLinear::kMaxSlices;

  const uint8_t* codes[kSlices];
  const float* scales[kSlices];
  int first_rows[kSlices];
  int rows = 0, cols = 0, groups = 0;
  bool has_row_scales = false, has_block_scales = false;

  explicit Fp8Stack(const std::vector<Fp8Matrix>& slices = {}) {
    for (int i = 0; i < kSlices; ++i) {
      const bool real = i < std::ssize(slices);
      codes[i] = real ? slices[i].codes.row<uint8_t>() : nullptr;
      scales[i] = real ? slices[i].scales.row<float>() : nullptr;
      first_rows[i] = rows;
      rows += real ? narrow(slices[i].rows) : 0;
    }
    if (slices.empty()) return;
    cols = narrow(slices[0].cols);
    groups = narrow(ceil_div(cols, kFp8Block));
    has_row_scales = slices[0].scales && slices[0].has_row_scales();
    has_block_scales = slices[0].scales && !has_row_scales;
  }

  /// A row of the stack, as one of a slice.
  struct Place {
    int slice, row;
  };

  __device__ Place find(int row) const {
    const int slice = (row >= first_rows[1]) + (row >= first_rows[2]) + (row >= first_rows[3]);
    return {slice, row - first_rows[slice]};
  }

  __device__ const uint8_t* codes_of(Place place) const { return codes[place.slice] + int64_t{place.row} * cols; }

  /// The row's own scale, or those of its blocks.
  __device__ const float* scales_of(Place place) const {
    return scales[place.slice] + (has_row_scales ? place.row : place.row / kFp8Block * groups);
  }

  /// From `scales_of`, for a group of columns.
  __device__ float scale(const float* own, int group) const {
    return has_row_scales || has_block_scales ? own[has_block_scales ? group : 0] : 1;
  }
};

}  // namespace onefit::cuda
