#include "checkpoint/tiled_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace onefit {
namespace {

/// The same bytes of the file, before they are transposed.
FileRegion row_major(FileRegion band) {
  band.row_stride = band.cols;
  band.col_stride = 1;
  return band;
}

}  // namespace

TiledWriter::TiledWriter(const File& file, FileRegion whole, int64_t band_bytes)
    : file_(file),
      whole_(std::move(whole)),
      band_cols_(std::max<int64_t>(1, band_bytes / (whole_.rows * whole_.size))) {}

FileRegion TiledWriter::band(int64_t first_col) const {
  return whole_.part(0, whole_.rows, first_col, std::min(band_cols_, whole_.cols - first_col));
}

void TiledWriter::write(int64_t first_row, int64_t rows, int64_t first_col, int64_t cols, const std::byte* from) const {
  if (!is_transposed()) return whole_.part(first_row, rows, first_col, cols).write(file_, from);
  const int64_t size = whole_.size;
  std::vector<std::byte> tile;
  for (int64_t done = 0; done < cols;) {
    const int64_t col = first_col + done;
    const int64_t within = col % band_cols_;
    const int64_t width = std::min(band_cols_ - within, cols - done);
    tile.resize(rows * width * size);
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(&tile[row * width * size], from + (row * cols + done) * size, width * size);
    row_major(band(col - within)).part(first_row, rows, within, width).write(file_, tile.data());
    done += width;
  }
}

void TiledWriter::finish() const {
  if (!is_transposed()) return;
  std::vector<std::byte> bytes;
  for (int64_t col = 0; col < whole_.cols; col += band_cols_) {
    const FileRegion region = band(col);
    bytes.resize(region.bytes());
    row_major(region).read(file_, bytes.data());
    region.write(file_, bytes.data());
  }
}

}  // namespace onefit
