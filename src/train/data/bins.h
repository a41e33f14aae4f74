// Bin packing, for packs and for micro-batches.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "onefit/images.h"

namespace onefit {

/// What something takes of a micro-batch or a pack.
struct Load {
  int64_t rows = 0;
  int64_t sequences = 0;
  ImageLoad images{};

  Load operator+(const Load& other) const {
    return {rows + other.rows, sequences + other.sequences, images + other.images};
  }
  bool is_within(const Load& most) const {
    return rows <= most.rows && sequences <= most.sequences && images.is_within(most.images);
  }
};

/// Indices into a list of loads.
using Bin = std::vector<int64_t>;

/// Best-fit decreasing by rows. A load that alone is beyond `capacity` gets a bin of its own.
std::vector<Bin> fill_bins(std::span<const Load> loads, Load capacity);

/// The same for sequences that share nothing, of which a bin takes at most `most`.
std::vector<Bin> fill_bins(std::span<const int64_t> lengths, int64_t capacity, int64_t most);

}  // namespace onefit
