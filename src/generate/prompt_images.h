#pragma once

#include "generate/settings.h"

namespace onefit {

/// The images of a sequence's prompt.
class PromptImages {
 public:
  /// The request must have passed `check_images`, and outlive it.
  PromptImages(const Request& request, const Vocabulary& vocabulary);

  /// Null if the model takes no images.
  const ImageFormat* format() const { return format_; }
  const std::vector<ImageSpan>& spans() const { return spans_; }

  /// What the prefix cache knows the sequence's tokens by. In an image's positions that is a number of its content,
  /// which no token and no other image has.
  const Tokens& cache_keys(const Tokens& tokens) const;

  /// Where an image's tokens see each other, a chunk must not end within it. These give the nearest end at or before
  /// `end`, and the nearest one after `begin`.
  int64_t end_before(int64_t end) const;
  int64_t end_after(int64_t begin) const;

 private:
  const ImageFormat* format_;
  std::vector<ImageSpan> spans_;
  mutable Tokens keys_;  // follows the tokens, which only grow
};

/// Refuses images that the model or the plan cannot take, and those that the prompt has no place for.
void check_images(const std::string& what, const Request& request, const Vocabulary& vocabulary,
                  const GenerationSettings& settings);

}  // namespace onefit
