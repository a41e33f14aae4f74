#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "weights/sharding.h"

namespace onefit {

class Device;
struct Quantized;

/// What a tensor has for each of several experts, which lie one after the other along its rows.
enum class ExpertStack : uint8_t {
  none,
  matrices,  ///< [experts x rows, cols]. Files have [experts, rows, cols], or tensors for each expert.
  lora_a,    ///< [experts, rank x inputs]. Files have [experts x rank, inputs].
  lora_b,    ///< [experts, rank x outputs]. Files have [outputs, rank x experts].
};

/// A contiguous tensor with a row for each expert.
inline Tensor by_expert(const Tensor& t, int64_t experts) { return t.view(0, experts, t.count() / experts); }

/// An entry of a state dict: a shard's part of a tensor, with what files call the whole.
struct NamedTensor {
  std::string name;
  Tensor tensor;                         ///< Only a shape if it is quantised.
  const Quantized* quantized = nullptr;  ///< Owned by its `Weight`.
  bool is_vector = false;                ///< Files have [cols].
  bool is_transposed = false;            ///< Files have [cols, rows].
  bool is_filter = false;                ///< Files have [rows, 1, cols].
  float scale = 1;                       ///< Applied when it is loaded.
  AxisSharding row_sharding{}, col_sharding{};
  bool has_partial_gradient = false;  ///< Shards that hold the same elements each have a part of their gradient.
  ExpertStack stack = ExpertStack::none;
  int64_t experts = 0;           ///< Of a stack, on all shards together.
  int64_t rank = 0;              ///< Of stacked LoRA.
  std::optional<Shape> shape{};  ///< What files have, if it is none of those. See `StoredTensor::region`.

  int64_t stacked_matrices() const { return stack == ExpertStack::matrices ? experts : 0; }
  bool is_sharded() const { return !row_sharding.empty() || !col_sharding.empty(); }
  int64_t whole_rows() const { return whole_extent(row_sharding, tensor.rows); }
  int64_t whole_cols() const { return whole_extent(col_sharding, tensor.cols); }

  Shape stored_shape() const {
    if (shape) return *shape;
    if (is_vector) return {whole_cols()};
    if (is_filter) return {whole_rows(), 1, whole_cols()};
    if (stack == ExpertStack::lora_a) return {experts * rank, tensor.cols / rank};
    if (stack == ExpertStack::lora_b) return {tensor.cols / rank, rank * experts};
    const int64_t rows = whole_rows() / std::max<int64_t>(experts, 1);
    Shape extents = is_transposed ? Shape{whole_cols(), rows} : Shape{rows, whole_cols()};
    if (stack == ExpertStack::matrices) extents.insert(extents.begin(), experts);
    return extents;
  }

  std::vector<ShardBlock> blocks(int shard) const {
    std::vector<ShardBlock> all;
    for (const ShardRange& rows : ranges_of(row_sharding, tensor.rows, shard)) {
      for (const ShardRange& cols : ranges_of(col_sharding, tensor.cols, shard)) {
        all.push_back({rows, cols, (row_sharding.empty() ? cols : rows).is_first_copy});
      }
    }
    return all;
  }
};

/// Bytes that go to a file as they are: those of a contiguous tensor, or else of `text`.
struct RawTensor {
  HeaderEntry entry;
  Tensor data;
  std::string text{};
};

/// One shard's part of a tensor, on its way from a file.
struct Destination {
  Device& device;
  const NamedTensor& named;
  int shard;
  Tensor scratch;  ///< u8, of the size that the tensor's format asks for.
};

}  // namespace onefit
