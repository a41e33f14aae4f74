#include "weights/bnb4.h"

#include <fcntl.h>

#include <bit>
#include <numeric>

#include "base/json.h"
#include "ops/codebooks.h"
#include "ops/ops.h"
#include "weights/dense.h"

namespace onefit {
namespace {

constexpr const char* kStateSuffix = ".quant_state.bitsandbytes__";

const char* quant_type(const Bnb4Format& format) { return format.fp4 ? "fp4" : "nf4"; }

/// What follows the weight's name, for each of its tensors.
std::vector<std::pair<const char*, Tensor>> parts_of(const Bnb4Matrix& matrix) {
  return {{"", matrix.codes},
          {".quant_map", matrix.codebook},
          {".absmax", matrix.scales},
          {".nested_quant_map", matrix.nested_codebook},
          {".nested_absmax", matrix.nested_scales}};
}

/// The JSON that lies beside a 4-bit weight, as a tensor of bytes.
std::optional<JsonFile> read_state(const TensorIndex& index, const std::string& name) {
  for (const char* type : {"nf4", "fp4"}) {
    const StoredTensor* stored = index.find(concat(name, kStateSuffix, type));
    if (stored == nullptr) continue;
    require(stored->dtype == DType::u8 && stored->is_dense() && stored->bytes() <= 4 * kKiB, stored->where(),
            " is damaged.");
    std::string text(stored->bytes(), ' ');
    File(stored->file, O_RDONLY).read(stored->offset, std::as_writable_bytes(std::span(text)));
    return JsonFile(stored->where(), parse_object(stored->where(), text));
  }
  return {};
}

void take_scales(Bnb4Matrix& matrix, Arena& arena, Purpose purpose, bool nested) {
  matrix.scales = arena.take(purpose, nested ? DType::u8 : DType::f32, 1, matrix.blocks());
  if (!nested) return;
  matrix.nested_codebook = arena.take(purpose, DType::f32, 1, 256);
  matrix.nested_scales = arena.take(purpose, DType::f32, 1, ceil_div(matrix.blocks(), kNestedBlock));
  matrix.offset = arena.take(purpose, DType::f32, 1, 1);
}

void add_codes(const Destination& to, const StoredTensor& stored, const Tensor& codes, std::vector<Chunk>& chunks) {
  const FileRegion whole{.path = stored.file, .offset = stored.offset, .row_stride = to.named.whole_cols() / 2};
  for_row_chunks(to, DType::f32, 1, [&](const ShardBlock& chunk) {
    chunks.push_back(raw_chunk(to.device,
                               whole.part(chunk.rows.whole, chunk.rows.size, chunk.cols.whole / 2, chunk.cols.size / 2),
                               codes.data + chunk.rows.own * chunk.cols.size / 2));
  });
}

}  // namespace

Bnb4Format Bnb4Format::from_options(const QuantizationOptions& options) {
  require_one_of("bnb_4bit_quant_type", options.quant_type, {"nf4", "fp4"});
  return {.fp4 = options.quant_type == "fp4", .nested = options.double_quant};
}

std::optional<Bnb4Format> Bnb4Format::declared(const JsonFile& scheme) {
  if (scheme.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes" || !scheme.is_on("load_in_4bit"))
    return {};
  return from_options({.quant_type = scheme.get<std::string>("bnb_4bit_quant_type", "fp4"),
                       .double_quant = scheme.is_on("bnb_4bit_use_double_quant")});
}

bool Bnb4Format::is_stored(const TensorIndex& index, const std::string& name) {
  return index.find(name + ".absmax") != nullptr;
}

std::vector<std::string> Bnb4Format::stored_suffixes() {
  std::vector<std::string> suffixes;
  for (const auto& [suffix, tensor] : parts_of({})) suffixes.push_back(concat("weight", suffix));
  for (const char* type : {"nf4", "fp4"}) suffixes.push_back(concat("weight", kStateSuffix, type));
  return suffixes;
}

Bnb4Format Bnb4Format::stored(const TensorIndex& index, const std::string& name, const Bnb4Format* /*declared*/,
                              const Bnb4Format* sibling) {
  const std::optional<JsonFile> state = read_state(index, name);
  require(state.has_value(), index.origin, " lacks the tensor ", name, kStateSuffix, "nf4, or the same with fp4.");
  const auto type = state->get<std::string>("quant_type");
  const Bnb4Format format{type == "fp4", state->has("nested_offset"), state->get<int>("blocksize")};
  if (type != "nf4" && type != "fp4") state->refuse("quant_type", "it must be nf4 or fp4");
  if (format.block < 32 || format.block > 4096 || !std::has_single_bit(static_cast<unsigned>(format.block)))
    state->refuse("blocksize", "it must be a power of two from 32 to 4096");
  if (state->get("nested_blocksize", kNestedBlock) != kNestedBlock) state->refuse("nested_blocksize", "it must be 256");
  if (sibling != nullptr && sibling->fp4 != format.fp4)
    state->refuse("quant_type", "the projections beside it have the other");
  return format;
}

Shape Bnb4Format::stored_shape(const TensorIndex& index, const std::string& name) {
  return read_state(index, name).value().get<Shape>("shape");
}

std::string Bnb4Format::describe() const {
  return concat(quant_type(*this), nested ? " with double quantisation" : "");
}

Json Bnb4Format::to_config(const std::vector<std::string>& skipped, std::optional<DType> compute_dtype) const {
  Json config{{"quant_method", "bitsandbytes"},
              {"load_in_4bit", true},
              {"bnb_4bit_quant_type", quant_type(*this)},
              {"bnb_4bit_use_double_quant", nested},
              {"llm_int8_skip_modules", skipped}};
  if (compute_dtype) config["bnb_4bit_compute_dtype"] = name_of(*compute_dtype);
  return config;
}

void Bnb4Format::check_shard(const std::string& name, int64_t cols, int shards) const {
  require(cols % block == 0, "tensor_parallel_size=", shards, " would cut through the four-bit blocks of ", name,
          ": a shard's ", cols, " columns must be a multiple of ", block, ".");
}

Bnb4Weight::Bnb4Weight(Arena& arena, const Bnb4Format& format, int64_t rows, int64_t cols, int shards)
    : format_(format), matrix_{rows, cols, format.block} {
  matrix_.codes = arena.take(Purpose::weights, DType::u8, 1, ceil_div(rows * cols, 2));
  matrix_.codebook = arena.take(Purpose::weights, DType::f32, 1, 16);
  take_scales(matrix_, arena, Purpose::weights, format.nested && shards == 1);
}

void Bnb4Weight::set_constants(Device& device) const {
  device.upload(matrix_.codebook, format_.fp4 ? fp4_codebook() : nf4_codebook());
  static const auto nested_codebook = dynamic_codebook(true);
  if (matrix_.nested_codebook) device.upload(matrix_.nested_codebook, nested_codebook);
}

void Bnb4Weight::dequantize(Device& device, const Tensor& out, int64_t first_row) const {
  device.run(Bnb4Dequantize{out, matrix_, first_row});
}

ExpertMatrices Bnb4Weight::as_experts(int64_t experts) const {
  const int64_t rows = matrix_.rows / experts;
  require(rows * matrix_.cols % matrix_.block == 0, "An expert of ", rows, " x ", matrix_.cols,
          " cannot have four bits, which come in blocks of ", matrix_.block, ".");
  return {.rows = rows,
          .cols = matrix_.cols,
          .values = by_expert(matrix_.codes, experts),
          .format = ExpertFormat::bnb4,
          .scales = by_expert(matrix_.scales, experts),
          .block_cols = matrix_.block,
          .codebooks = {matrix_.codebook, matrix_.nested_codebook, matrix_.nested_scales, matrix_.offset}};
}

int64_t Bnb4Weight::row_step() const { return matrix_.block / std::gcd<int64_t>(matrix_.block, matrix_.cols); }

Bnb4Weight::Whole Bnb4Weight::whole(const NamedTensor& named, Arena& scratch) const {
  Whole whole{matrix_, matrix_.scales};
  if (!format_.nested && !named.is_sharded()) return whole;
  Bnb4Matrix& matrix = whole.matrix;
  matrix.rows = named.whole_rows();
  matrix.cols = named.whole_cols();
  matrix.codes.cols = matrix.codes.stride = ceil_div(matrix.rows * matrix.cols, 2);
  whole.scales = scratch.take(Purpose::staging, DType::f32, 1, matrix.blocks());
  if (!format_.nested) matrix.scales = whole.scales;
  if (widens_scales()) take_scales(matrix, scratch, Purpose::staging, true);
  return whole;
}

Bnb4Weight::Whole Bnb4Weight::whole(const Destination& to) const {
  Arena scratch(to.scratch.data, to.scratch.bytes());
  return whole(to.named, scratch);
}

int64_t Bnb4Weight::scratch_bytes(const NamedTensor& named) const {
  Arena imagined = Arena::imagined();
  whole(named, imagined);
  return imagined.top();
}

void Bnb4Weight::quantize(const Destination& to, const Tensor& rows, int64_t first_row) const {
  const Tensor scales = matrix_.nested_scales ? whole(to).scales : matrix_.scales;
  const int64_t before = first_row * matrix_.cols;
  to.device.run(Bnb4Quantize{matrix_.codes.view(before / 2, 1, ceil_div(rows.count(), 2)),
                             scales.view(before / matrix_.block, 1, ceil_div(rows.count(), matrix_.block)), rows,
                             matrix_.codebook, matrix_.block});
  if (first_row + rows.rows < matrix_.rows) return;
  if (matrix_.nested_scales) to.device.run(Bnb4QuantizeScales{matrix_, scales});
  if (widens_scales()) round_scales(to);
}

void Bnb4Weight::for_scales(const Destination& to,
                            const std::function<void(const ShardBlock&, const Tensor&, const Tensor&)>& body) const {
  const Tensor own = matrix_.scales.view(0, matrix_.rows, matrix_.cols / matrix_.block);
  const Tensor all = whole(to).scales.view(0, to.named.whole_rows(), to.named.whole_cols() / matrix_.block);
  for (const ShardBlock& block : to.named.blocks(to.shard)) {
    body(block, own.row_range(block.rows.own, block.rows.size),
         all.row_range(block.rows.whole, block.rows.size).col_range(block.cols.whole / matrix_.block, own.cols));
  }
}

/// Gives the shard's scales the values that double quantisation of the whole matrix would leave.
void Bnb4Weight::round_scales(const Destination& to) const {
  Device& device = to.device;
  const auto [matrix, scales] = whole(to);
  device.run(Fill{scales});
  for_scales(to, [&device](const ShardBlock& block, const Tensor& own, const Tensor& place) {
    if (block.is_first_copy) device.run(Copy{place, own});
  });
  device.sum_over_shards(scales);
  device.upload(matrix.nested_codebook, dynamic_codebook(true));
  device.run(Bnb4QuantizeScales{matrix, scales});
  keep_own_scales(to);
}

void Bnb4Weight::keep_own_scales(const Destination& to) const {
  if (const auto [matrix, scales] = whole(to); matrix.nested_scales)
    to.device.run(Bnb4DequantizeScales{scales, matrix});
  for_scales(to, [&to](const ShardBlock& /*block*/, const Tensor& own, const Tensor& place) {
    to.device.run(Copy{own, place});
  });
}

bool Bnb4Weight::check_stored(const TensorIndex& index, const NamedTensor& named) const {
  const std::optional<JsonFile> state = read_state(index, named.name);
  if (!state) return false;
  Arena imagined = Arena::imagined();
  const Bnb4Matrix matrix = whole(named, imagined).matrix;
  if (state->get<Shape>("shape") != Shape{matrix.rows, matrix.cols})
    state->refuse("shape", concat("the config calls for [", matrix.rows, ", ", matrix.cols, "]"));
  state->get("nested_offset", 0.F);  // refuses what is no number
  for (const auto& [suffix, tensor] : parts_of(matrix)) {
    if (!tensor) continue;
    const StoredTensor& stored = index.at(named.name + suffix);
    // bnb_4bit_quant_storage may give the codes any type.
    const bool has_type = stored.dtype && (stored.dtype == tensor.dtype || *suffix == 0);
    require(has_type && stored.is_dense() && stored.bytes() == tensor.bytes(), stored.where(), " must be ", tensor.cols,
            " of ", type_of(tensor.dtype), ", not [", join(stored.shape), "] of ", stored.type, ".");
  }
  return true;
}

bool Bnb4Weight::add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const {
  const std::optional<JsonFile> state = read_state(index, to.named.name);
  if (!state) return false;
  const bool is_whole = !to.named.is_sharded() && !widens_scales();
  const Bnb4Matrix place = whole(to).matrix;
  for (const auto& [suffix, tensor] : parts_of(place)) {
    if (!tensor) continue;
    const StoredTensor& stored = index.at(to.named.name + suffix);
    is_whole || *suffix != 0 ? add_raw_chunks(to.device, stored, tensor, chunks)
                             : add_codes(to, stored, matrix_.codes, chunks);
  }
  const auto finish = [=, this, offset = state->get("nested_offset", 0.F)](std::byte* /*none*/) {
    if (place.offset) to.device.upload(place.offset, std::array{offset});
    if (!is_whole) keep_own_scales(to);
  };
  chunks.push_back({chunks.back().region.part(0, 1, 0, 0), finish});
  return true;
}

std::vector<RawTensor> Bnb4Weight::to_stored(Device& device, const std::string& name, DType dtype) const {
  Json state{{"quant_type", quant_type(format_)},
             {"blocksize", matrix_.block},
             {"dtype", name_of(dtype)},
             {"shape", {matrix_.rows, matrix_.cols}}};
  if (matrix_.offset) {
    state.update({{"nested_blocksize", kNestedBlock},
                  {"nested_dtype", "float32"},
                  {"nested_offset", device.download<float>(matrix_.offset).get()[0]}});
  }
  std::vector<RawTensor> tensors;
  for (const auto& [suffix, tensor] : parts_of(matrix_)) {
    const HeaderEntry entry{name + suffix, tensor.dtype, *suffix == 0 ? Shape{tensor.cols, 1} : Shape{tensor.cols}};
    if (tensor) tensors.push_back({entry, tensor});
  }
  const std::string text = state.dump();
  const HeaderEntry entry{concat(name, kStateSuffix, quant_type(format_)), DType::u8, {std::ssize(text)}};
  tensors.push_back({entry, {}, text});
  return tensors;
}

}  // namespace onefit
