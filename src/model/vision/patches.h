// Images as the rows that a vision tower reads: one for each patch, with those of a token side by side.
#pragma once

#include "model/batch.h"
#include "model/vision/tower.h"

namespace onefit {

class Model;

/// An image for the tower, with what LoRA needs to know of the row that it stands in.
struct TowerInput {
  const Image* image = nullptr;
  uint32_t dropout_key = 0;
  int32_t slot = -1;
};

/// One of the rows of the position table that each patch adds up.
struct PositionTap {
  Tensor indices;    ///< i32 [patches, 1]
  Tensor weights{};  ///< fp32 [patches, 1]. Absent means one.
};

/// Takes the arrays from the top of the arena, and uploads them.
struct PatchBatch {
  PatchBatch(const Model& model, std::span<const TowerInput> inputs, const ImageLimits& limits, bool drops);

  Batch batch;  ///< Each image is a segment, and sees all of itself. It has no tokens.
  std::vector<PositionTap> taps;
  Tensor token_dropout_keys, token_adapters;  ///< The same as the batch's, for the rows of the projectors.
};

/// Fills `out` [patches, the patch embedding's inputs] with the normalised pixels. `capacity` is its most rows.
void upload_pixels(Device& device, const VisionTower& tower, std::span<const TowerInput> inputs, const Tensor& out,
                   int64_t capacity);

}  // namespace onefit
