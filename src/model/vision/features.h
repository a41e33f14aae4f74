// Where the vision tower's outputs enter the text model. Both work in place on the residual stream.
#pragma once

#include "model/batch.h"

namespace onefit {

/// Puts the images' embeddings in the place of their tokens'.
void merge_images(const NnContext& context, const ImageFeatures& images, Value& embedded);

/// DeepStack: adds to the images' rows what the tower has for the stream after so many layers, if it has any.
void add_deepstack(const NnContext& context, const ImageFeatures& images, int layers, Value& stream);

}  // namespace onefit
