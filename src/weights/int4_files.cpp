#include "weights/int4_files.h"

#include <fcntl.h>

#include <algorithm>
#include <cctype>

#include "base/json.h"
#include "base/random.h"

namespace onefit {
namespace {

using Files = Int4Format::Files;
using Order = Int4Format::Order;

std::string part_name(const std::string& name, const char* suffix) {
  return name.substr(0, name.rfind('.') + 1) + suffix;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

/// Libraries and their versions have several names for a field. It is the first that the scheme has, or else the last.
const char* field_among(const JsonFile& scheme, std::initializer_list<const char*> names) {
  return *std::find_if(names.begin(), names.end() - 1, [&scheme](const char* name) { return scheme.has(name); });
}

void require_four_bits(const JsonFile& scheme, const char* field) {
  if (scheme.get(field, 4) != 4) scheme.refuse(field, "of integer weights only those of four bits are read");
}

int64_t declared_group(const JsonFile& scheme, const char* field) {
  const int group = scheme.get(field, 128);
  if (group != -1 && (group <= 0 || group % 8 != 0)) scheme.refuse(field, "it must be -1 or a multiple of 8");
  return std::max(group, 0);
}

Int4Format declared_awq(const JsonFile& scheme) {
  require_four_bits(scheme, field_among(scheme, {"bits", "w_bit"}));
  for (const char* field : {"version", "format", "checkpoint_format"}) {
    if (lower_case(scheme.get<std::string>(field, "gemm")) != "gemm")
      scheme.refuse(field, "of AWQ's layouts only GEMM is read");
  }
  return {.files = Files::awq, .group = declared_group(scheme, field_among(scheme, {"group_size", "q_group_size"}))};
}

Int4Format declared_gptq(const JsonFile& scheme) {
  require_four_bits(scheme, "bits");
  const char* field = field_among(scheme, {"checkpoint_format", "format"});
  const std::string version = lower_case(scheme.get<std::string>(field, "gptq"));
  if (version != "gptq" && version != "gptq_v2") scheme.refuse(field, "it must be gptq or gptq_v2");
  for (const char* unread : {"is_marlin_format", "rotation", "adapter"}) {
    if (scheme.is_on(unread)) scheme.refuse(unread, "such files are not read");
  }
  // A symmetric file needs no zero points, so it does no harm if it names the wrong version.
  const bool may_differ = Json(scheme.get<Json::object_t>("dynamic", {})).dump().find("\"sym\"") != std::string::npos;
  return {.files = version == "gptq" ? Files::gptq : Files::gptq_v2,
          .group = declared_group(scheme, "group_size"),
          .is_symmetric = scheme.is_on("sym") && !may_differ,
          .order = scheme.is_on("desc_act") ? Order::permuted : Order::natural};
}

std::optional<Int4Format> declared_compressed(const JsonFile& scheme) {
  const JsonFile weights(scheme.origin() + ": weights", scheme.get<Json::object_t>("weights", {}));
  if (!scheme.is_on("weights") || weights.get<std::string>("type", "int") != "int") return {};
  if (weights.get("num_bits", 8) != 4) weights.refuse("num_bits", "of integer weights only four bits are read");
  for (const char* field : {"input_activations", "output_activations"}) {
    if (scheme.is_on(field)) scheme.refuse(field, "beside four-bit weights, activations keep their 16 bits (W4A16)");
  }
  const auto strategy = weights.get<std::string>("strategy", weights.has("group_size") ? "group" : "tensor");
  if (strategy != "group" && strategy != "channel") weights.refuse("strategy", "it must be group or channel");
  const Json ordering = weights.object().value("actorder", Json());
  const bool is_permuted = ordering == "group" || ordering == "dynamic" || ordering == true;
  return Int4Format{.files = Files::compressed_tensors,
                    .group = strategy == "group" ? declared_group(weights, "group_size") : 0,
                    .is_symmetric = weights.get("symmetric", true),
                    .order = is_permuted ? Order::permuted : Order::natural};
}

const StoredTensor* matrix_at(const TensorIndex& index, const std::string& name) {
  const StoredTensor& stored = index.at(name);
  require(stored.shape.size() == 2 && stored.shape[0] > 0 && stored.shape[1] > 0, stored.where(),
          " must be a matrix, not [", join(stored.shape), "].");
  return &stored;
}

/// The declared size, unless the files give this module another.
int64_t stored_group(const Int4Part& scales, int64_t cols, int64_t declared) {
  const int64_t count = scales.stored->shape[scales.layout.is_transposed ? 0 : 1];
  if (count == 1) return 0;
  if (declared > 0 && ceil_div(cols, declared) == count) return declared;
  require(cols % (8 * count) == 0, scales.stored->where(), " has ", count, " groups, which do not fit the ", cols,
          " columns of its codes.");
  return cols / count;
}

void set_order(Int4Format& format, std::vector<int32_t> groups) {
  const auto is_natural = [&] {
    for (int64_t col = 0; col < std::ssize(groups); ++col) {
      if (groups[col] != col / format.group) return false;
    }
    return true;
  };
  if (is_natural()) return;
  for (const int32_t group : groups) format.order_key = derive_key(format.order_key, group);
  std::ranges::sort(groups);
  format.order = is_natural() ? Order::permuted : Order::uneven;
}

}  // namespace

void Int4Part::check(int64_t rows, int64_t cols) const {
  Shape shape{ceil_div(rows, row_step()), ceil_div(cols, col_step())};
  if (layout.is_transposed) std::ranges::reverse(shape);
  const bool has_type = stored->dtype && (is_packed ? stored->dtype == DType::i32 : is_float(*stored->dtype));
  require(has_type && stored->shape == shape, stored->where(), " is [", join(stored->shape), "] of ", stored->type,
          ", but the config calls for [", join(shape), "] of ", is_packed ? "I32" : "floats", ".");
}

Int4Parts::Int4Parts(const TensorIndex& index, const std::string& name, const Int4Format& format) {
  const auto matrix = [&](const char* suffix) { return matrix_at(index, part_name(name, suffix)); };
  const auto find = [&](const char* suffix) { return index.find(part_name(name, suffix)); };
  const bool is_compressed = format.files == Files::compressed_tensors;
  if (is_compressed) {
    codes = {matrix("weight_packed"), {}};
    scales = {matrix("weight_scale"), {}, false};
    if (!format.is_symmetric || find("weight_zero_point") != nullptr)
      zeros = {matrix("weight_zero_point"), {.packs_rows = true}};
  } else {
    const bool is_awq = format.files == Files::awq;
    const uint32_t ones = format.files == Files::gptq ? 0x11111111U : 0;
    codes = {matrix("qweight"), {.packs_rows = is_awq, .is_transposed = true, .is_interleaved = is_awq}};
    scales = {matrix("scales"), {.is_transposed = true}, false};
    zeros = {matrix("qzeros"), {.packs_rows = true, .is_transposed = true, .is_interleaved = is_awq, .addend = ones}};
  }
  const char* suffix = is_compressed ? "weight_g_idx" : "g_idx";
  groups = format.order == Order::natural ? find(suffix) : &index.at(part_name(name, suffix));
}

std::vector<int32_t> Int4Parts::read_groups(int64_t cols, int64_t count) const {
  require(groups->dtype == DType::i32 && groups->shape == Shape{cols}, groups->where(), " is [", join(groups->shape),
          "] of ", groups->type, ", but its codes call for [", cols, "] of I32.");
  std::vector<int32_t> values(cols);
  groups->region(false).read(File(groups->file, O_RDONLY), reinterpret_cast<std::byte*>(values.data()));
  const auto [low, high] = std::ranges::minmax(values);
  require(low >= 0 && high < count, groups->where(), " is damaged: it names the group ", low < 0 ? low : high, ", of ",
          count, ".");
  return values;
}

std::optional<Int4Format> Int4Format::declared(const JsonFile& scheme) {
  const std::string method = lower_case(scheme.get<std::string>("quant_method", ""));
  if (method == "awq") return declared_awq(scheme);
  if (method == "gptq") return declared_gptq(scheme);
  return method == "compressed-tensors" ? declared_compressed(scheme) : std::nullopt;
}

bool Int4Format::is_stored(const TensorIndex& index, const std::string& name) {
  return index.find(part_name(name, "qweight")) != nullptr || index.find(part_name(name, "weight_packed")) != nullptr;
}

std::vector<std::string> Int4Format::stored_suffixes() {
  return {"qweight",      "qzeros",       "scales",           "g_idx", "weight_packed", "weight_scale",
          "weight_shape", "weight_g_idx", "weight_zero_point"};
}

Shape Int4Format::stored_shape(const TensorIndex& index, const std::string& name) const {
  const Int4Parts parts(index, name, *this);
  return {parts.scales.stored->shape[parts.scales.layout.is_transposed ? 1 : 0], whole_cols};
}

Int4Format Int4Format::stored(const TensorIndex& index, const std::string& name, const Int4Format* declared,
                              const Int4Format* /*sibling*/) {
  const StoredTensor* packed = index.find(part_name(name, "weight_packed"));
  require(declared != nullptr, (packed != nullptr ? *packed : index.at(part_name(name, "qweight"))).where(),
          " is quantised, but config.json has no quantization_config that says how.");
  const Int4Parts parts(index, name, *declared);
  const int64_t cols = parts.codes.stored->shape[parts.codes.layout.is_transposed ? 0 : 1] * parts.codes.col_step();
  require(cols % 8 == 0, parts.codes.stored->where(), " has ", cols, " inputs, which must be a multiple of 8.");
  const bool is_compressed = declared->files == Files::compressed_tensors;
  Int4Format format{.files = declared->files,
                    .group = stored_group(parts.scales, cols, declared->group),
                    .is_symmetric = is_compressed ? parts.zeros.stored == nullptr : declared->is_symmetric,
                    .whole_cols = cols};
  if (parts.groups != nullptr && format.group > 0)
    set_order(format, parts.read_groups(cols, ceil_div(cols, format.group)));
  return format;
}

}  // namespace onefit
