#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/numeric.h"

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

/// For a matrix that the file has transposed: calls `move(offset in the file, bytes, first column)` for each run of
/// whole columns that are neighbours there.
template <class Move>
void for_columns(const FileRegion& region, const Move& move) {
  constexpr int64_t kMostBytes = 256 * kKiB;
  const int64_t bytes = region.rows * region.size;
  if (bytes == 0) return;
  const int64_t each = region.col_stride == region.rows ? std::max<int64_t>(1, kMostBytes / bytes) : 1;
  std::vector<std::byte> columns(each * bytes);
  for (int64_t col = 0; col < region.cols; col += each) {
    move(region.offset + col * region.col_stride * region.size,
         std::span(columns).first(std::min(each, region.cols - col) * bytes), col);
  }
}

/// Calls `body(offset in the run, offset in a dense copy)` for each element of such a run.
template <class Body>
void for_elements(const FileRegion& region, std::span<std::byte> run, int64_t first_col, const Body& body) {
  for (int64_t col = first_col, at = 0; at < std::ssize(run); ++col) {
    for (int64_t row = 0; row < region.rows; ++row, at += region.size)
      body(at, (row * region.cols + col) * region.size);
  }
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
  for_columns(*this, [&](int64_t place, std::span<std::byte> run, int64_t col) {
    file.read(place, run);
    for_elements(*this, run, col, [&](int64_t at, int64_t dense) { std::memcpy(into + dense, &run[at], size); });
  });
}

void FileRegion::write(const File& file, const std::byte* from) const {
  if (col_stride == 1 || row_stride != 1) {
    return for_runs(*this,
                    [&](int64_t at, int64_t place, int64_t count) { file.write(at, std::span(from + place, count)); });
  }
  for_columns(*this, [&](int64_t place, std::span<std::byte> run, int64_t col) {
    for_elements(*this, run, col, [&](int64_t at, int64_t dense) { std::memcpy(&run[at], from + dense, size); });
    file.write(place, run);
  });
}

}  // namespace onefit
