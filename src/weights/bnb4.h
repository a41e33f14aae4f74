// bitsandbytes' 4-bit format, NF4 or FP4: its config, its tensors in files, and its matrices in memory.
#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "io/read_ahead.h"
#include "ops/experts.h"
#include "weights/named_tensor.h"

namespace onefit {

class Bnb4Weight;

struct Bnb4Format {
  using Weight = Bnb4Weight;

  bool fp4 = false;     ///< Otherwise NF4.
  bool nested = false;  ///< Double quantisation: its scales have 8 bits.
  int block = 64;

  bool operator==(const Bnb4Format&) const = default;

  static Bnb4Format from_options(const QuantizationOptions& options);

  // See `Format` for what each function does.
  static std::optional<Bnb4Format> declared(const JsonFile& scheme);
  static bool is_stored(const TensorIndex& index, const std::string& name);
  static Bnb4Format stored(const TensorIndex& index, const std::string& name, const Bnb4Format* declared,
                           const Bnb4Format* sibling);
  static Shape stored_shape(const TensorIndex& index, const std::string& name);
  static std::vector<std::string> stored_suffixes();

  std::string describe() const;
  Json to_config(const std::vector<std::string>& skipped, std::optional<DType> compute_dtype) const;
  void check_shard(const std::string& name, int64_t cols, int shards) const;
};

/// See `Quantized` for what each function does.
///
/// Nested scales depend on the whole matrix. So a shard computes all of them while it loads, and keeps the values of
/// its own in fp32.
class Bnb4Weight {
 public:
  Bnb4Weight(Arena& arena, const Bnb4Format& format, int64_t rows, int64_t cols, int shards);

  void set_constants(Device& device) const;
  void dequantize(Device& device, const Tensor& out, int64_t first_row) const;
  void attach(FusedLinear& op) const { op.quantized.emplace_back(matrix_); }
  ExpertMatrices as_experts(int64_t experts) const;

  int64_t row_step() const;
  int64_t scratch_bytes(const NamedTensor& named) const;
  void quantize(const Destination& to, const Tensor& rows, int64_t first_row) const;

  bool check_stored(const TensorIndex& index, const NamedTensor& named) const;
  bool add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const;
  std::vector<RawTensor> to_stored(Device& device, const std::string& name, DType dtype) const;

 private:
  /// The unsharded matrix as files have it, with its scales in scratch memory. Its codes are only a shape.
  struct Whole {
    Bnb4Matrix matrix;
    Tensor scales;  ///< fp32 [1, blocks]
  };

  bool widens_scales() const { return format_.nested && !matrix_.nested_scales; }
  Whole whole(const NamedTensor& named, Arena& scratch) const;
  Whole whole(const Destination& to) const;

  /// Calls `body(block, own, in the whole)` with the fp32 scales of each of the shard's blocks.
  void for_scales(const Destination& to,
                  const std::function<void(const ShardBlock&, const Tensor&, const Tensor&)>& body) const;
  void round_scales(const Destination& to) const;
  void keep_own_scales(const Destination& to) const;

  Bnb4Format format_;
  Bnb4Matrix matrix_;
};

}  // namespace onefit
