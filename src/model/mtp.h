// Qwen3.5's multi-token prediction head: one more layer, which uses the model's embedding and language head.
#pragma once

#include "model/model.h"

namespace onefit {

/// The head as a model with neither of those two, which runs from `Batch::inputs`. Its sublayers are numbered after the
/// model's. A family that has no such head is refused.
ModelSpec read_mtp_spec(const ModelSpec& model, int64_t max_model_len);

/// [rows, 2 x hidden], from the arena: the normed embeddings of `next_tokens`, and the normed `hidden` states.
Tensor mtp_inputs(const Model& model, const Model& head, const Tensor& next_tokens, const Tensor& hidden,
                  int64_t capacity);

}  // namespace onefit
