#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace onefit {

namespace fs = std::filesystem;

/// An open file whose errors name it.
class File {
 public:
  File(fs::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void read(int64_t offset, std::span<std::byte> into) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void sync() const;

 private:
  fs::path path_;
  int descriptor_;
};

/// A matrix in a file. Strides count elements, which have `size` bytes.
struct FileRegion {
  std::string path;
  int64_t offset = 0;
  int64_t size = 1;
  int64_t rows = 1;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  int64_t bytes() const { return rows * cols * size; }
  FileRegion part(int64_t first_row, int64_t row_count, int64_t first_col, int64_t col_count) const;

  /// Row after row, with no gaps.
  void read(const File& file, std::byte* into) const;
  void write(const File& file, const std::byte* from) const;
};

}  // namespace onefit
