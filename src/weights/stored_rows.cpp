#include "weights/stored_rows.h"

#include <algorithm>

#include "weights/dense.h"
#include "weights/formats.h"

namespace onefit {

std::vector<std::string> per_expert_names(const std::string& name, int64_t experts) {
  const std::string parent = name.substr(0, name.rfind('.') + 1);
  const std::string own = name.substr(parent.size());
  std::vector<std::string> projections{own};
  if (own == "gate_up_proj") projections = {"gate_proj", "up_proj"};
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const std::string& projection : projections)
      names.push_back(concat(parent, expert, ".", projection, ".weight"));
  }
  return names;
}

std::vector<std::string> stored_names(const TensorIndex& index, const std::string& name, int64_t experts) {
  if (experts == 0) return {name};
  const std::string first = per_expert_names(name, 1)[0];
  if (index.find(first) == nullptr && !is_stored_quantized(index, first)) return {name};
  return per_expert_names(name, experts);
}

NamedTensor part_of(const NamedTensor& stack, std::string name, int64_t parts) {
  const int64_t cols = stack.tensor.cols;
  return {std::move(name), {nullptr, stack.tensor.dtype, stack.whole_rows() / parts, cols, cols}};
}

std::vector<StoredRows> rows_of(const NamedTensor& named, const StoredTensor& stored) {
  const DType dtype = stored.dtype.value();
  const int64_t size = size_of(dtype);
  const int64_t cols = named.whole_cols();
  if (named.stack == ExpertStack::lora_a) {
    require(stored.is_dense(), stored.where(), " must be contiguous.");
    return {{{stored.file, stored.offset, size, named.experts, cols, cols}, dtype}};
  }
  if (named.stack != ExpertStack::matrices) return {{stored.region(named.is_transposed), dtype}};
  const Shape& strides = stored.strides;
  std::vector<StoredRows> runs;
  runs.reserve(named.experts);
  for (int64_t expert = 0; expert < named.experts; ++expert) {
    runs.push_back({{stored.file, stored.offset + expert * strides[0] * size, size, named.whole_rows() / named.experts,
                     cols, strides[named.is_transposed ? 2 : 1], strides[named.is_transposed ? 1 : 2]},
                    dtype});
  }
  return runs;
}

std::vector<StoredRows> find_rows(const TensorIndex& index, const NamedTensor& named) {
  const std::vector<std::string> names = stored_names(index, named.name, named.stacked_matrices());
  if (names[0] == named.name) {
    check_dense(index.at(named.name), named);
    return rows_of(named, index.at(named.name));
  }
  require(!named.is_transposed, index.origin, " holds ", names[0], ", but this family's experts must be one tensor.");
  std::vector<StoredRows> runs;
  for (const std::string& name : names) {
    const StoredTensor& stored = index.at(name);
    check_dense(stored, part_of(named, name, std::ssize(names)));
    runs.push_back({stored.region(false), stored.dtype.value()});
  }
  return runs;
}

void for_stored_rows(const std::vector<StoredRows>& runs, const ShardBlock& block,
                     const std::function<void(const StoredRows&, int64_t)>& body) {
  const int64_t each = runs[0].region.rows;
  for (int64_t done = 0; done < block.rows.size;) {
    const int64_t row = block.rows.whole + done;
    const int64_t rows = std::min(block.rows.size - done, each - row % each);
    const StoredRows& run = runs[row / each];
    body({run.region.part(row % each, rows, block.cols.whole, block.cols.size), run.dtype}, done);
    done += rows;
  }
}

Tensor LoraBChunk::in_memory(const NamedTensor& named, int64_t rank) const {
  return named.tensor.col_range(rank * (named.tensor.cols / named.rank) + first_output, region.cols);
}

int64_t LoraBChunk::first_row(const NamedTensor& named, int64_t rank, int shard) {
  return rank * named.experts + named.blocks(shard)[0].rows.whole;
}

std::vector<LoraBChunk> lora_b_chunks(const FileRegion& stored, int64_t elements) {
  const int64_t each = std::max<int64_t>(1, elements / stored.cols);
  std::vector<LoraBChunk> chunks;
  for (int64_t first = 0; first < stored.rows; first += each) {
    FileRegion region = stored.part(first, std::min(each, stored.rows - first), 0, stored.cols);
    std::swap(region.rows, region.cols);
    std::swap(region.row_stride, region.col_stride);
    chunks.push_back({region, first});
  }
  return chunks;
}

}  // namespace onefit
