#include "model/vision/layout.h"

#include <algorithm>

namespace onefit {

void ImageLayout::add(const ImageFormat& format, std::span<const ImageSpan> spans, int64_t begin, int64_t end) {
  int64_t at = begin;
  int64_t shift = 0;  // M-RoPE's position less the index: text goes on after an image's longer side
  const auto add_text = [&](int64_t until) {
    for (; at < until; ++at) {
      const auto position = static_cast<int32_t>(at + shift);
      positions.push_back({position, position, position});
      lookahead.push_back(0);
      sources.push_back(-1);
    }
  };
  for (const ImageSpan& span : spans) {
    add_text(std::min(end, span.first));
    const ImageGrid grid = format.tokens_of(*span.image);
    const int64_t until = std::min(end, span.end());
    const auto origin = static_cast<int32_t>(span.first + shift);
    if (at < until) uses.push_back({span.image, at - span.first, until - at, std::ssize(sources)});
    for (; at < until; ++at) {
      const int64_t token = at - span.first;
      positions.push_back(
          {origin, origin + static_cast<int32_t>(token / grid.cols), origin + static_cast<int32_t>(token % grid.cols)});
      lookahead.push_back(static_cast<int32_t>(until - 1 - at));
      sources.push_back(image_rows_++);
    }
    shift += std::max(grid.rows, grid.cols) - grid.count();
  }
  add_text(end);
}

void ImageLayout::replace_tokens(const ImageFormat& format, std::vector<int32_t>& tokens) const {
  for (const ImageUse& use : uses) std::fill_n(tokens.begin() + use.row, use.tokens, format.embedded_token);
}

Tensor ImageLayout::stage(const ImageFormat& format, StagingBuffer& staging, Batch& batch) const {
  const int64_t rows = batch.tokens.rows;
  if (format.has_mrope) {
    // Text alone needs one axis, with which decoding fuses RoPE into attention.
    const int64_t axes = uses.empty() ? 1 : 3;
    std::vector<int32_t> words;
    for (const auto& position : positions) words.insert(words.end(), position.begin(), position.begin() + axes);
    words.resize(rows * axes);
    batch.rope_positions = staging.add(words, 3 * batch.capacity).view(0, rows, axes);
  }
  const std::vector<int32_t> none;
  if (format.is_bidirectional) {
    const Tensor staged = staging.add(uses.empty() ? none : lookahead, batch.capacity);
    if (!uses.empty()) batch.lookahead = staged;
  }
  return staging.add(uses.empty() ? none : sources, batch.capacity);
}

}  // namespace onefit
