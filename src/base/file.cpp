#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace onefit {
namespace {

[[noreturn]] void fail_with_errno(const char* action, const fs::path& path) {
  fail("Cannot ", action, " ", path.string(), ": ", std::strerror(errno), ".");
}

/// Calls `move(offset in the file, offset in a dense copy, bytes)` for each run of neighbours.
template <class Move>
void for_runs(const FileRegion& region, const Move& move) {
  const auto& [path, offset, size, rows, cols, row_stride, col_stride] = region;
  if (col_stride == 1 && row_stride == cols) return move(offset, 0, region.bytes());
  const int64_t run = col_stride == 1 ? cols : 1;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += run) {
      move(offset + (row * row_stride + col * col_stride) * size, (row * cols + col) * size, run * size);
    }
  }
}

/// One column as a row, whose elements are neighbours if the file has the matrix transposed.
FileRegion column_of(const FileRegion& region, int64_t col) {
  return {{}, region.offset + col * region.col_stride * region.size, region.size, 1, region.rows, 0, region.row_stride};
}

}  // namespace

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("open", path_);
}

File::~File() { close(descriptor_); }

void File::read(int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, into.data(), into.size(), offset));
    if (count < 0) fail_with_errno("read", path_);
    require(count > 0, path_.string(), " ends too early, at byte ", offset, "; download or copy it again.");
    into = into.subspan(count);
    offset += count;
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), offset));
    if (count < 0) fail_with_errno("write", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_with_errno("write", path_);
}

FileRegion FileRegion::part(int64_t first_row, int64_t row_count, int64_t first_col, int64_t col_count) const {
  return {path,      offset + (first_row * row_stride + first_col * col_stride) * size,
          size,      row_count,
          col_count, row_stride,
          col_stride};
}

void FileRegion::read(const File& file, std::byte* into) const {
  if (col_stride == 1 || row_stride != 1) {
    return for_runs(*this,
                    [&](int64_t at, int64_t place, int64_t count) { file.read(at, std::span(into + place, count)); });
  }
  std::vector<std::byte> column(rows * size);
  for (int64_t col = 0; col < cols; ++col) {
    column_of(*this, col).read(file, column.data());
    for (int64_t row = 0; row < rows; ++row) std::memcpy(into + (row * cols + col) * size, &column[row * size], size);
  }
}

void FileRegion::write(const File& file, const std::byte* from) const {
  if (col_stride == 1 || row_stride != 1) {
    return for_runs(*this,
                    [&](int64_t at, int64_t place, int64_t count) { file.write(at, std::span(from + place, count)); });
  }
  std::vector<std::byte> column(rows * size);
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t row = 0; row < rows; ++row) std::memcpy(&column[row * size], from + (row * cols + col) * size, size);
    column_of(*this, col).write(file, column.data());
  }
}

}  // namespace onefit
