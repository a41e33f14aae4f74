// A vision tower as data: a ViT over an image's patches, and the projectors from squares of patches to tokens.
#pragma once

#include "model/sublayer.h"
#include "model/vision/clipped_layer.h"
#include "model/vision/format.h"

namespace onefit {

/// How a patch finds its learned position.
enum class PatchPositions : uint8_t {
  grid,     ///< The table is a square grid, which is stretched over the image by bilinear interpolation.
  by_axis,  ///< It has a row for each column and then one for each row, and the two are added.
};

/// Joins the patches of each token, and takes them to the text model's width.
struct Projector {
  int after_layers = 0;  ///< How many of the tower's it follows.
  float pool_scale = 0;  ///< It takes the patches' mean times this, or if that is zero, all side by side.
  std::optional<ModuleId> mean{}, gain{};  ///< Standardise what is pooled.
  std::optional<ModuleId> norm{};          ///< Of each run of its width,
  std::optional<ModuleSpec> plain_norm{};  ///< or else one that has no weights.
  std::optional<ModuleId> inner{};         ///< Followed by GELU.
  ModuleId out = 0;
};

using TowerLayer = std::variant<Layer, ClippedLayer>;

struct VisionTower {
  ImageFormat format;
  int64_t frames = 1;          ///< A patch holds each colour so many times, as for a video.
  bool channels_last = false;  ///< A patch holds each pixel's colours side by side.
  std::array<float, 3> pixel_scale{}, pixel_shift{};
  ModuleId patch_embedding = 0;      ///< The first of the tower's modules in the table,
  ModuleId first_of_projectors = 0;  ///< and the first after them.
  ModuleId position_table = 0;
  PatchPositions positions = PatchPositions::grid;
  std::vector<TowerLayer> layers{};
  std::optional<ModuleId> final_norm{};
  /// The first gives the tokens' embeddings. The others are DeepStack's: the text model adds one after each layer.
  std::vector<Projector> projectors{};
  int64_t max_image_tokens = 0;  ///< In a request.
};

}  // namespace onefit
