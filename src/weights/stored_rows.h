// Where files hold a tensor's rows. Those of stacked experts lie in several runs, and maybe in several tensors.
#pragma once

#include <functional>

#include "weights/named_tensor.h"

namespace onefit {

/// What files with a tensor for each expert call the parts of a stack, in the order of its rows.
std::vector<std::string> per_expert_names(const std::string& name, int64_t experts);

/// The weights of these files that stand for `name`: those above if that is how they hold it, else itself.
std::vector<std::string> stored_names(const TensorIndex& index, const std::string& name, int64_t experts);

/// One of so many equal runs of a stack's rows, as an unsharded matrix with a name of its own. It is only a shape.
NamedTensor part_of(const NamedTensor& stack, std::string name, int64_t parts);

/// A run of rows in a file.
struct StoredRows {
  FileRegion region;
  DType dtype;
};

/// Equal runs that make up the whole tensor. For `ExpertStack::lora_b` it is the file's matrix as it is.
std::vector<StoredRows> rows_of(const NamedTensor& named, const StoredTensor& stored);

/// The same for files that hold it dense. Throws, naming the tensor, unless they have it with its shape.
std::vector<StoredRows> find_rows(const TensorIndex& index, const NamedTensor& named);

/// Calls `body(part, its first row within the block)` for each run's part of a block.
void for_stored_rows(const std::vector<StoredRows>& runs, const ShardBlock& block,
                     const std::function<void(const StoredRows&, int64_t)>& body);

/// Some outputs of an `ExpertStack::lora_b`: rows of the file, which are columns in memory.
struct LoraBChunk {
  FileRegion region;  ///< [rank x experts, outputs], of all shards
  int64_t first_output = 0;

  /// The shard's [experts, outputs] of one rank: in memory, and within the region.
  Tensor in_memory(const NamedTensor& named, int64_t rank) const;
  static int64_t first_row(const NamedTensor& named, int64_t rank, int shard);
};

/// Each has at most so many elements, or else one output.
std::vector<LoraBChunk> lora_b_chunks(const FileRegion& stored, int64_t elements);

}  // namespace onefit
