// The weights of a model that its files lack: the rows of new tokens, and the new head of a reward model.
#pragma once

#include <optional>
#include <vector>

#include "io/tensor_index.h"
#include "model/model.h"

namespace onefit {

/// What the files hold of one of the model's tensors.
std::optional<NamedTensor> stored_part(const ModelSpec& spec, NamedTensor named);

/// The same for all of the base.
std::vector<NamedTensor> stored_base_tensors(const Model& model);

/// Without the rows of the tokens that a resized model has lost.
TensorIndex without_lost_rows(const ModelSpec& spec, TensorIndex index);

/// As in transformers, a new token's row is the mean of the old ones, and a new head has a deviation of 0.02.
void fill_new_weights(const Model& model, const TensorIndex& index, uint64_t seed);

/// Whether `copy` is the `stored` embedding or head as the model has it, apart from the new ones of these rows.
bool is_copy_of(const ModelSpec& spec, TensorEntry copy, TensorEntry stored, const std::vector<int32_t>& ignored);

}  // namespace onefit
