#pragma once

#include "model/batch.h"
#include "model/vision/format.h"

namespace onefit {

/// A run of an image's tokens that a batch holds. In training that is all of them.
struct ImageUse {
  const Image* image = nullptr;
  int64_t first_token = 0;
  int64_t tokens = 0;
  int64_t row = 0;  ///< Of the first, in the batch.
};

/// What images change about the rows of a batch, as the arrays that the device reads.
struct ImageLayout {
  /// The next rows are the positions from `begin` to `end` of a sequence with these images.
  void add(const ImageFormat& format, std::span<const ImageSpan> spans, int64_t begin, int64_t end);

  /// Gives the images' rows the token that tables are to be asked for.
  void replace_tokens(const ImageFormat& format, std::vector<int32_t>& tokens) const;

  /// Sets the batch's RoPE positions and look-ahead, and returns `ImageFeatures::sources`. Any rows beyond its own are
  /// padding. It takes the same room whatever the batch holds, and a batch with no image reads only the first array.
  Tensor stage(const ImageFormat& format, StagingBuffer& staging, Batch& batch) const;

  std::vector<ImageUse> uses;
  // One a row.
  std::vector<std::array<int32_t, 3>> positions;  ///< Time, row and column.
  std::vector<int32_t> lookahead, sources;

 private:
  int32_t image_rows_ = 0;
};

}  // namespace onefit
