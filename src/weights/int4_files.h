// The tensors that stand for one matrix of grouped four-bit integers in a model's files.
#pragma once

#include "weights/int4.h"

namespace onefit {

/// A matrix in a file, with a number for each of a weight's elements or groups.
struct Int4Part {
  const StoredTensor* stored = nullptr;
  NibbleLayout layout;
  bool is_packed = true;  ///< Otherwise it holds floats, and its layout only says whether it is transposed.

  int64_t row_step() const { return is_packed && layout.packs_rows ? 8 : 1; }
  int64_t col_step() const { return is_packed && !layout.packs_rows ? 8 : 1; }

  /// Throws, naming the tensor, unless it holds so many rows and columns.
  void check(int64_t rows, int64_t cols) const;
};

struct Int4Parts {
  Int4Part codes, scales;
  Int4Part zeros;                        ///< compressed-tensors may have none.
  const StoredTensor* groups = nullptr;  ///< `g_idx`, if there is one.

  /// Throws, naming a tensor that is missing or is no matrix.
  Int4Parts(const TensorIndex& index, const std::string& name, const Int4Format& format);

  /// The group of each of so many columns. Throws unless all are below `count`.
  std::vector<int32_t> read_groups(int64_t cols, int64_t count) const;
};

}  // namespace onefit
