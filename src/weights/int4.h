// Grouped four-bit integers from AWQ's, GPTQ's and compressed-tensors' files: their configs, their tensors, and their
// matrices in memory.
#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "io/read_ahead.h"
#include "ops/experts.h"
#include "weights/named_tensor.h"

namespace onefit {

class Int4Weight;

struct Int4Format {
  using Weight = Int4Weight;

  /// The first version of GPTQ's files holds each zero point less one.
  enum class Files : uint8_t { awq, gptq, gptq_v2, compressed_tensors };

  /// How each group's columns lie in a row.
  enum class Order : uint8_t {
    natural,   ///< Side by side.
    permuted,  ///< Anywhere, as with GPTQ's `desc_act`.
    uneven,    ///< Anywhere, and the groups differ in size.
  };

  Files files = Files::awq;
  int64_t group = 0;          ///< Its columns. Zero is a whole row.
  bool is_symmetric = false;  ///< Every zero point is 8, and those in the files are not read.
  Order order = Order::natural;
  uint64_t order_key = 0;  ///< A hash of the columns' groups.
  int64_t whole_cols = 0;  ///< Of the unsharded matrix, once files were seen.

  bool operator==(const Int4Format&) const = default;

  // See `Format` for what each function does.
  static std::optional<Int4Format> declared(const JsonFile& scheme);
  static bool is_stored(const TensorIndex& index, const std::string& name);
  static Int4Format stored(const TensorIndex& index, const std::string& name, const Int4Format* declared,
                           const Int4Format* sibling);
  Shape stored_shape(const TensorIndex& index, const std::string& name) const;
  static std::vector<std::string> stored_suffixes();

  std::string describe() const;
  [[noreturn]] Json to_config(const std::vector<std::string>& skipped, std::optional<DType> compute_dtype) const;
  void check_shard(const std::string& name, int64_t cols, int shards) const;
};

/// See `Quantized` for what each function does. Only dummy weights are quantised here, and none are saved so.
class Int4Weight {
 public:
  Int4Weight(Arena& arena, const Int4Format& format, int64_t rows, int64_t cols, int shards);

  const Int4Matrix& matrix() const { return matrix_; }

  /// A view of some rows, which files hold as a matrix of their own.
  Int4Weight row_range(int64_t first, int64_t rows) const;

  void set_constants(Device& device) const;
  void dequantize(Device& device, const Tensor& out, int64_t first_row) const;
  void attach(FusedLinear& op) const { op.quantized.emplace_back(matrix_); }
  ExpertMatrices as_experts(int64_t experts) const;

  static int64_t row_step() { return 1; }
  static int64_t scratch_bytes(const NamedTensor& named);
  void quantize(const Destination& to, const Tensor& rows, int64_t first_row) const;

  bool check_stored(const TensorIndex& index, const NamedTensor& named) const;
  bool add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const;
  [[noreturn]] std::vector<RawTensor> to_stored(Device& device, const std::string& name, DType dtype) const;

 private:
  Int4Format format_;
  Int4Matrix matrix_;
};

}  // namespace onefit
