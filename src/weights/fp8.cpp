#include "weights/fp8.h"

#include <algorithm>

#include "base/json.h"
#include "ops/ops.h"
#include "weights/dense.h"

namespace onefit {
namespace {

/// Despite its name, the first is a factor as the second is.
constexpr const char* kBlockScales = "_scale_inv";
constexpr const char* kRowScales = "_scale";

const StoredTensor& stored_scales(const TensorIndex& index, const std::string& name) {
  const StoredTensor* inverse = index.find(name + kBlockScales);
  const StoredTensor* plain = index.find(name + kRowScales);
  require((inverse == nullptr) != (plain == nullptr), index.at(name).where(), " is in FP8, so exactly one of ", name,
          kBlockScales, " and ", name, kRowScales, " must lie beside it.");
  const StoredTensor& scales = inverse != nullptr ? *inverse : *plain;
  require(scales.dtype && is_float(*scales.dtype) && scales.is_dense(), scales.where(), " is ", scales.type,
          "; the scales of FP8 weights are read from F32, BF16 and F16.");
  return scales;
}

bool is_scalar(const StoredTensor& scales) { return scales.bytes() == size_of(*scales.dtype); }

Fp8Format with_blocks(const JsonFile& scheme, const std::string& field) {
  const auto sides = scheme.get<Shape>(field);
  if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > 4096)
    scheme.refuse(field, "it must be two numbers from 1 to 4096");
  return {sides[0], sides[1]};
}

std::optional<Fp8Format> declared_by_compressed_tensors(const JsonFile& scheme) {
  const JsonFile weights(concat(scheme.origin(), ": weights"), scheme.get<Json::object_t>("weights", {}));
  if (weights.get<std::string>("type", "") != "float" || weights.get("num_bits", 0) != 8) return {};
  if (!weights.get("symmetric", true)) weights.refuse("symmetric", "FP8 weights with zero points are not read");
  const auto strategy = weights.get<std::string>("strategy", "tensor");
  if (strategy == "block") return with_blocks(weights, "block_structure");
  if (strategy != "channel" && strategy != "tensor")
    weights.refuse("strategy", "FP8 weights are read with scales by block, channel or tensor");
  return Fp8Format{};
}

}  // namespace

std::optional<Fp8Format> Fp8Format::declared(const JsonFile& scheme) {
  const auto method = scheme.get<std::string>("quant_method", "");
  if (method == "compressed-tensors") return declared_by_compressed_tensors(scheme);
  if (method != "fp8" && method != "fbgemm_fp8") return {};
  if (scheme.get<std::string>("fmt", "e4m3") != "e4m3") scheme.refuse("fmt", "of FP8 only e4m3 is read");
  return scheme.has("weight_block_size") ? with_blocks(scheme, "weight_block_size") : Fp8Format{};
}

bool Fp8Format::is_stored(const TensorIndex& index, const std::string& name) {
  const StoredTensor* codes = index.find(name);
  return codes != nullptr && codes->dtype == DType::e4m3;
}

Fp8Format Fp8Format::stored(const TensorIndex& index, const std::string& name, const Fp8Format* declared,
                            const Fp8Format* /*sibling*/) {
  const StoredTensor& codes = index.at(name);
  require(codes.shape.size() == 2 && codes.is_dense(), codes.where(), " has the shape [", join(codes.shape),
          "], but must be a matrix that lies row by row.");
  const StoredTensor& scales = stored_scales(index, name);
  const int64_t rows = codes.shape[0];
  const bool declares_blocks = declared != nullptr && declared->has_blocks();
  const Fp8Format blocks = declares_blocks ? *declared : Fp8Format{kFp8Block, kFp8Block};
  const Shape by_block{ceil_div(rows, blocks.block_rows), ceil_div(codes.shape[1], blocks.block_cols)};
  if (scales.shape == by_block && (declares_blocks || !is_scalar(scales))) return blocks;
  require(is_scalar(scales) || scales.shape == Shape{rows, 1} || scales.shape == Shape{rows}, scales.where(),
          " has the shape [", join(scales.shape), "], but a weight of [", join(codes.shape), "] has one scale, [", rows,
          ", 1] by row, or [", join(by_block), "] for blocks of ", blocks.block_rows, " x ", blocks.block_cols, ".");
  return {};
}

std::vector<std::string> Fp8Format::stored_suffixes() {
  return {"weight", "weight_scale_inv", "weight_scale", "input_scale", "input_scale_ub", "activation_scale"};
}

Shape Fp8Format::stored_shape(const TensorIndex& index, const std::string& name) { return index.at(name).shape; }

std::string Fp8Format::describe() const {
  return has_blocks() ? concat("fp8 in blocks of ", block_rows, " x ", block_cols) : "fp8";
}

Json Fp8Format::to_config(const std::vector<std::string>& skipped, std::optional<DType> /*compute_dtype*/) const {
  if (has_blocks()) {
    return {{"quant_method", "fp8"},
            {"fmt", "e4m3"},
            {"activation_scheme", "dynamic"},
            {"weight_block_size", {block_rows, block_cols}},
            {"modules_to_not_convert", skipped}};
  }
  const auto numbers = [](const char* strategy, bool is_dynamic) {
    return Json{
        {"type", "float"}, {"num_bits", 8}, {"symmetric", true}, {"strategy", strategy}, {"dynamic", is_dynamic}};
  };
  const Json group{{"targets", Json::array({"Linear"})},
                   {"weights", numbers("channel", false)},
                   {"input_activations", numbers("token", true)}};
  return {{"quant_method", "compressed-tensors"},
          {"format", "float-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", skipped}};
}

void Fp8Format::check_shard(const std::string& name, int64_t cols, int shards) const {
  require(!has_blocks() || cols % block_cols == 0, "tensor_parallel_size=", shards,
          " would cut through the FP8 blocks of ", name, ": a shard's ", cols, " columns must be a multiple of ",
          block_cols, ".");
}

Fp8Weight::Fp8Weight(Arena& arena, const Fp8Format& format, int64_t rows, int64_t cols, int /*shards*/)
    : format_(format), matrix_{rows, cols, format.block_rows, format.has_blocks() ? format.block_cols : cols, {}, {}} {
  matrix_.codes = arena.take(Purpose::weights, DType::e4m3, rows, cols);
  matrix_.scales =
      arena.take(Purpose::weights, DType::f32, ceil_div(rows, matrix_.block_rows), ceil_div(cols, matrix_.block_cols));
}

Fp8Weight Fp8Weight::row_range(int64_t first, int64_t rows) const {
  require(first % matrix_.block_rows == 0, "Stacked FP8 matrices must have whole blocks of ", matrix_.block_rows,
          " rows each, but one starts at row ", first, ".");
  Fp8Weight view = *this;
  view.matrix_ = matrix_.row_range(first, rows);
  return view;
}

ExpertMatrices Fp8Weight::as_experts(int64_t experts) const {
  const int64_t rows = matrix_.rows / experts;
  require(rows % matrix_.block_rows == 0, "Experts in FP8 must have whole blocks of ", matrix_.block_rows,
          " rows, but these have ", rows, ".");
  return {.rows = rows,
          .cols = matrix_.cols,
          .values = by_expert(matrix_.codes, experts),
          .format = ExpertFormat::fp8,
          .scales = by_expert(matrix_.scales, experts),
          .block_rows = static_cast<int>(matrix_.block_rows),
          .block_cols = static_cast<int>(matrix_.block_cols)};
}

void Fp8Weight::dequantize(Device& device, const Tensor& out, int64_t first_row) const {
  device.run(Fp8Dequantize{out, matrix_, first_row});
}

void Fp8Weight::quantize(const Destination& to, const Tensor& rows, int64_t first_row) const {
  to.device.run(Fp8Quantize{row_range(first_row, rows.rows).matrix_, rows});
}

Shape Fp8Weight::scales_shape(const NamedTensor& named) const {
  return {ceil_div(named.whole_rows(), format_.block_rows),
          format_.has_blocks() ? ceil_div(named.whole_cols(), format_.block_cols) : 1};
}

void Fp8Weight::check_cuts(const StoredTensor& codes, const NamedTensor& named) const {
  for (const ShardSpec& run : named.row_sharding) {
    const bool is_replicated = run.share == named.whole_rows();
    require(is_replicated || run.share % format_.block_rows == 0,
            "tensor_parallel_size would cut through the FP8 blocks of ", codes.name, ": a shard's ", run.share,
            " rows must be a multiple of ", format_.block_rows, ".");
  }
}

bool Fp8Weight::check_stored(const TensorIndex& index, const NamedTensor& named) const {
  if (!Fp8Format::is_stored(index, named.name)) return false;
  const StoredTensor& codes = index.at(named.name);
  const Shape shape{named.whole_rows(), named.whole_cols()};
  require(codes.shape == shape, codes.where(), " has the shape [", join(codes.shape), "], but the config calls for [",
          join(shape), "].");
  // Of stacked matrices, the first has decided the format.
  require(Fp8Format::stored(index, named.name, &format_, nullptr) == format_, codes.where(),
          " has other scales than the matrices that it is stacked with, which are ", format_.describe(), ".");
  check_cuts(codes, named);
  return true;
}

void Fp8Weight::add_scales(const Destination& to, const StoredTensor& scales, std::vector<Chunk>& chunks) const {
  const DType dtype = *scales.dtype;
  const bool is_shared = is_scalar(scales);
  const FileRegion whole{
      .path = scales.file, .offset = scales.offset, .size = size_of(dtype), .row_stride = scales_shape(to.named)[1]};
  // No chunk has more scales than one of fp32 weights has elements.
  for_row_chunks(to, DType::f32, row_step(), [&](const ShardBlock& chunk) {
    const Tensor own = matrix_.row_range(chunk.rows.own, chunk.rows.size).scales;
    const int64_t first_col = format_.has_blocks() ? chunk.cols.whole / format_.block_cols : 0;
    const auto convert = [&device = to.device, own, dtype, is_shared](std::byte* bytes) {
      device.run(Copy{own, {bytes, dtype, own.rows, own.cols, is_shared ? 0 : own.cols}});
    };
    chunks.push_back({is_shared ? whole.part(0, 1, 0, 1)
                                : whole.part(chunk.rows.whole / format_.block_rows, own.rows, first_col, own.cols),
                      convert});
  });
}

bool Fp8Weight::add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const {
  if (!Fp8Format::is_stored(index, to.named.name)) return false;
  const FileRegion codes = index.at(to.named.name).region(false);
  for_row_chunks(to, DType::e4m3, 1, [&](const ShardBlock& chunk) {
    chunks.push_back(raw_chunk(to.device,
                               codes.part(chunk.rows.whole, chunk.rows.size, chunk.cols.whole, chunk.cols.size),
                               matrix_.codes.row<std::byte>(chunk.rows.own)));
  });
  add_scales(to, stored_scales(index, to.named.name), chunks);
  return true;
}

std::vector<RawTensor> Fp8Weight::to_stored(Device& /*device*/, const std::string& name, DType /*dtype*/) const {
  const auto raw = [](const std::string& own, const Tensor& t) {
    return RawTensor{{own, t.dtype, {t.rows, t.cols}}, t};
  };
  return {raw(name, matrix_.codes), raw(name + (format_.has_blocks() ? kBlockScales : kRowScales), matrix_.scales)};
}

}  // namespace onefit
