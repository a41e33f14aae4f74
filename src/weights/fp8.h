// FP8 weights with scales by block, row or tensor: their configs, their tensors in files, and their matrices in memory.
#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "io/read_ahead.h"
#include "ops/experts.h"
#include "weights/named_tensor.h"

namespace onefit {

class Fp8Weight;

/// See `Format` for what each function does. Scales that files hold for activations are not used: those are computed
/// for each token.
struct Fp8Format {
  using Weight = Fp8Weight;

  int64_t block_rows = 1;
  int64_t block_cols = 0;  ///< Zero is the whole row. A tensor's one scale is kept as that of each row.

  bool operator==(const Fp8Format&) const = default;
  bool has_blocks() const { return block_cols > 0; }

  static std::optional<Fp8Format> declared(const JsonFile& scheme);
  static bool is_stored(const TensorIndex& index, const std::string& name);
  static Fp8Format stored(const TensorIndex& index, const std::string& name, const Fp8Format* declared,
                          const Fp8Format* sibling);
  static Shape stored_shape(const TensorIndex& index, const std::string& name);
  static std::vector<std::string> stored_suffixes();

  std::string describe() const;

  /// Blocks as transformers' "fp8" has them, and rows as compressed-tensors does.
  Json to_config(const std::vector<std::string>& skipped, std::optional<DType> compute_dtype) const;
  void check_shard(const std::string& name, int64_t cols, int shards) const;
};

/// See `Quantized` for what each function does.
class Fp8Weight {
 public:
  Fp8Weight(Arena& arena, const Fp8Format& format, int64_t rows, int64_t cols, int shards);

  const Fp8Matrix& matrix() const { return matrix_; }

  /// A view of some rows, of which the first starts a block.
  Fp8Weight row_range(int64_t first, int64_t rows) const;

  void set_constants(Device& /*device*/) const {}
  void dequantize(Device& device, const Tensor& out, int64_t first_row) const;
  void attach(FusedLinear& op) const { op.quantized.emplace_back(matrix_); }
  ExpertMatrices as_experts(int64_t experts) const;

  int64_t row_step() const { return matrix_.block_rows; }
  static int64_t scratch_bytes(const NamedTensor& /*named*/) { return 0; }
  void quantize(const Destination& to, const Tensor& rows, int64_t first_row) const;

  bool check_stored(const TensorIndex& index, const NamedTensor& named) const;
  bool add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const;
  std::vector<RawTensor> to_stored(Device& device, const std::string& name, DType dtype) const;

 private:
  /// That of the whole matrix's scales.
  Shape scales_shape(const NamedTensor& named) const;
  void check_cuts(const StoredTensor& codes, const NamedTensor& named) const;
  void add_scales(const Destination& to, const StoredTensor& scales, std::vector<Chunk>& chunks) const;

  Fp8Format format_;
  Fp8Matrix matrix_;
};

}  // namespace onefit
