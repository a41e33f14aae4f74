// Accounts for every tensor in a model's files: each is used, or is known to have no effect, or the files are refused.
#pragma once

#include "io/tensor_index.h"
#include "model/spec.h"

namespace onefit {

/// The spec that the config gives, checked against the weights if there are any. As in transformers, a stored head that
/// differs from the embedding is not tied to it, whatever the config says.
ModelSpec read_checked_spec(const ModelOptions& source, Task task, int64_t max_model_len = 0);

/// Whether two matrices are equal, to within `tolerance` times each element. It holds a few rows of each at a time.
bool have_same_values(const TensorEntry& first, const TensorEntry& second, float tolerance = 0);

/// The mean of those rows of a matrix.
std::vector<float> mean_row(const TensorEntry& matrix, int64_t first, int64_t count);

}  // namespace onefit
