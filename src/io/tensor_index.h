// Where each tensor lies in a set of files, whatever their format.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/tensor.h"
#include "onefit/options.h"

namespace onefit {

/// What stands for "model." in the names of a text model that is part of a larger one.
constexpr const char* kLanguageModelPrefix = "model.language_model.";
constexpr const char* kTextModelPrefix = "model.text_model.";  ///< The same in SmolVLM.

/// What files call a parameter, where transformers renames it as it loads and saves.
std::string saved_name(const std::string& name);

using Shape = std::vector<int64_t>;

/// As safetensors spells it.
const char* type_of(DType dtype);

/// Those of a tensor with no gaps, the last index running fastest.
Shape dense_strides(const Shape& shape);

struct StoredTensor : TensorEntry {
  std::optional<DType> dtype;

  /// Checks that all of it lies before byte `end` of its file.
  StoredTensor(TensorEntry entry, int64_t end);

  std::string where() const { return concat(file.string(), ": tensor ", name); }
  int64_t bytes() const;
  bool is_dense() const;

  /// A vector is one row, and a filter of [rows, 1, cols] a matrix. So are, if they have no gaps, a stack of matrices
  /// and the kernel of a convolution, which has a row for each output. With `transposed` its columns count as rows.
  FileRegion region(bool transposed) const;
};

struct TensorIndex {
  std::string origin;  ///< The file or folder, for messages.
  std::map<std::string, StoredTensor> tensors;

  /// Refuses a second tensor of the same name.
  void add(const StoredTensor& stored);

  /// Also finds it under the names that other versions and classes of transformers give it. Null if it is not there.
  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& at(const std::string& name) const;
};

TensorIndex index_entries(const fs::path& folder, const std::vector<TensorEntry>& entries);

}  // namespace onefit
