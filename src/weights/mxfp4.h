// MXFP4, as gpt-oss ships its experts: E2M1 codes, and a power of two for each 32 of them.
#pragma once

#include <optional>

#include "base/json_fwd.h"
#include "io/read_ahead.h"
#include "ops/experts.h"
#include "weights/named_tensor.h"

namespace onefit {

class Mxfp4Weight;

/// Only of stacked experts, whose tensors are NAME_blocks and NAME_scales.
struct Mxfp4Format {
  using Weight = Mxfp4Weight;

  bool operator==(const Mxfp4Format&) const = default;

  // See `Format` for what each function does.
  static std::optional<Mxfp4Format> declared(const JsonFile& scheme);
  static bool is_stored(const TensorIndex& index, const std::string& name);
  static Mxfp4Format stored(const TensorIndex& /*index*/, const std::string& /*name*/, const Mxfp4Format* /*declared*/,
                            const Mxfp4Format* /*sibling*/) {
    return {};
  }
  static Shape stored_shape(const TensorIndex& /*index*/, const std::string& /*name*/) { return {}; }
  static std::vector<std::string> stored_suffixes() { return {"_blocks", "_scales"}; }

  static std::string describe() { return "mxfp4"; }
  static Json to_config(const std::vector<std::string>& skipped, std::optional<DType> compute_dtype);
  static void check_shard(const std::string& /*name*/, int64_t /*cols*/, int /*shards*/) {}
};

/// See `Quantized` for what each function does.
class Mxfp4Weight {
 public:
  Mxfp4Weight(Arena& arena, const Mxfp4Format& format, int64_t rows, int64_t cols, int shards);

  static void set_constants(Device& /*device*/) {}
  void dequantize(Device& device, const Tensor& out, int64_t first_row) const;
  static void attach(FusedLinear& /*op*/) {}
  ExpertMatrices as_experts(int64_t experts) const;

  static int64_t row_step() { return 1; }
  static int64_t scratch_bytes(const NamedTensor& named);

  /// Serves random weights alone, since no option asks for this format: all blocks get one fixed scale.
  void quantize(const Destination& to, const Tensor& rows, int64_t first_row) const;

  static bool check_stored(const TensorIndex& index, const NamedTensor& named);
  bool add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const;
  std::vector<RawTensor> to_stored(const NamedTensor& named) const;

 private:
  Tensor codes_;   // u8 [rows, cols / 2], the even column in the low half
  Tensor scales_;  // u8 [rows, cols / 32]: an exponent, plus 127
};

}  // namespace onefit
