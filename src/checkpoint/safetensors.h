// The safetensors format: where each tensor lies in a set of files, and the header of a new one.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "checkpoint/files.h"

namespace onefit {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  fs::path file;
  int64_t offset = 0;
  Shape shape;
  std::string type;            ///< As the file spells it.
  std::optional<DType> dtype;  ///< None for types that are not read.
};

struct TensorIndex {
  std::string origin;  ///< The file or folder, for messages.
  std::map<std::string, StoredTensor> tensors;

  /// Also finds a tensor of a base model that was saved without its "model." prefix. Null if it is not there.
  const StoredTensor* find(const std::string& name) const;
};

/// Reads the header, and checks that the file holds all that it promises.
TensorIndex index_file(const fs::path& path);

/// Whether the folder has model.safetensors or an index of shards.
bool has_weights(const fs::path& folder);
TensorIndex index_weights(const fs::path& folder);

struct HeaderEntry {
  std::string name;
  DType dtype;
  Shape shape;
};

/// The bytes before the data of a file that holds these tensors, in this order.
std::string make_header(const std::vector<HeaderEntry>& entries);

}  // namespace onefit
