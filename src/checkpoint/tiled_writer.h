// Writing a matrix to a file in large runs, whichever way round the file has it.
#pragma once

#include "base/file.h"

namespace onefit {

/// Rows come a few at a time. Where the file has the matrix transposed, they would be a short piece of each of its
/// rows. So the matrix is cut into bands of columns, each of which is one run of the file. A band is first filled tile
/// by tile in row-major order, and then transposed in place.
class TiledWriter {
 public:
  /// `whole` has no gaps, and the file is open for reading too. A band takes at most `band_bytes`, or else one column.
  TiledWriter(const File& file, FileRegion whole, int64_t band_bytes);

  /// Of a dense [rows, cols] part of the matrix.
  void write(int64_t first_row, int64_t rows, int64_t first_col, int64_t cols, const std::byte* from) const;

  /// Call once, after all parts are written.
  void finish() const;

 private:
  bool is_transposed() const { return whole_.col_stride != 1; }
  FileRegion band(int64_t first_col) const;

  const File& file_;
  FileRegion whole_;
  int64_t band_cols_;
};

}  // namespace onefit
