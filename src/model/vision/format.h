// How a model takes images: the sizes that they may have, and what their tokens are to the text model.
#pragma once

#include <span>

#include "onefit/images.h"

namespace onefit {

/// Of patches or of tokens.
struct ImageGrid {
  int64_t rows = 0;
  int64_t cols = 0;

  int64_t count() const { return rows * cols; }
};

/// The most that one pass of the tower takes. Memory depends on this, not on the images.
struct ImageLimits {
  ImageLoad load;
  int64_t largest = 0;  ///< The tokens of one image.
};

struct ImageFormat {
  int32_t token = 0;              ///< The config's image_token_id.
  int32_t embedded_token = 0;     ///< What tables are asked for in an image's rows.
  int64_t patch = 0;              ///< The pixels on a patch's side.
  int64_t merge = 1;              ///< The patches on a token's side.
  int64_t fixed_side = 0;         ///< In patches, if the tower takes only squares of one size.
  int64_t longest_side = 0;       ///< In patches.
  bool has_mrope = false;         ///< An image's tokens have a time, a row and a column for their position.
  bool is_bidirectional = false;  ///< An image's tokens see each other, in some layers at least.

  int64_t patches_per_token() const { return merge * merge; }
  ImageGrid patches_of(const Image& image) const { return {image.height / patch, image.width / patch}; }
  ImageGrid tokens_of(const Image& image) const { return {image.height / patch / merge, image.width / patch / merge}; }

  /// Zero if images have any size.
  int64_t fixed_tokens() const { return fixed_side * fixed_side / patches_per_token(); }

  /// Refuses an image that the tower cannot take. `what` names its row or request.
  void check(const std::string& what, const Image& image) const;

  /// Images with no pixels, for dry runs and warm-up: at least one, and within the limits as many as fill `tokens`.
  Images blanks(int64_t tokens, const ImageLimits& limits) const;
};

/// An image within a sequence.
struct ImageSpan {
  const Image* image = nullptr;
  int64_t first = 0;

  int64_t end() const { return first + image->tokens; }
};

/// In training data. Refuses an image that has too few positions. The table must outlive the result.
std::vector<ImageSpan> find_images(std::span<const int32_t> ids, const ImageTable& table);

/// In a request, whose images have the runs of `token` in turn. Refuses a run of the wrong length. After the last image
/// the token is text.
std::vector<ImageSpan> place_images(const std::string& what, std::span<const int32_t> prompt, const Images& images,
                                    int32_t token);

}  // namespace onefit
