#include "weights/formats.h"

#include <algorithm>

#include "base/json.h"

namespace onefit {
namespace {

constexpr std::string_view kWeight = "weight";

/// Calls `body(a format)` for each kind in turn, until it returns true.
template <class Body>
bool any_format(const Body& body) {
  return [&body]<class... Each>(const std::variant<Each...>* /*kinds*/) {
    return (body(Each{}) || ...);
  }(static_cast<const Format*>(nullptr));
}

/// Only MXFP4 has stacked experts in one tensor, whose name has no ".weight".
template <class Own>
bool is_stored_as(const TensorIndex& index, const std::string& name) {
  return name.ends_with(kWeight) != std::is_same_v<Own, Mxfp4Format> && Own::is_stored(index, name);
}

std::vector<JsonFile> schemes_of(const JsonFile& given) {
  if (given.get<std::string>("quant_method", "") != "compressed-tensors") return {given};
  if (given.is_on("transform_config")) given.refuse("transform_config", "rotations of the weights are not built");
  const JsonFile sparsity(given.origin(), given.get<Json::object_t>("sparsity_config", {}));
  if (sparsity.get<std::string>("format", "dense") != "dense")
    given.refuse("sparsity_config", "sparse weights are not read");
  std::vector<JsonFile> schemes;
  for (auto& [name, group] : given.get<std::map<std::string, Json::object_t>>("config_groups")) {
    group["quant_method"] = "compressed-tensors";
    if (group["format"].is_null()) group["format"] = given.get<std::string>("format", "");
    schemes.emplace_back(concat(given.origin(), ": ", name), group);
  }
  if (schemes.empty()) given.refuse("config_groups", "it must have a group");
  return schemes;
}

Format declared_format(const JsonFile& scheme) {
  std::optional<Format> format;
  const auto declares = [&]<class Own>(const Own& /*kind*/) {
    if (const std::optional<Own> own = Own::declared(scheme)) format = *own;
    return format.has_value();
  };
  require(any_format(declares), scheme.origin(), " is ", scheme.object().dump(), ". Of quantised files only these are ",
          "read: ", kReadFormatsText, ".");
  return *format;
}

/// Only bitsandbytes' list can leave the head to be quantised.
std::optional<std::vector<std::string>> declared_skips(const JsonFile& given) {
  using Names = std::vector<std::string>;
  if (given.has(kSkipModulesOption)) return given.get<Names>(kSkipModulesOption);
  Names skipped;
  for (const char* field : {"modules_to_not_convert", "ignored_layers", "ignore"}) {
    for (const std::string& name : given.get<Names>(field, {}))
      skipped.push_back(name.starts_with("re:") ? name.substr(3) : concat(".*", name, R"((\.|$))"));
  }
  if (skipped.empty()) return {};
  skipped.emplace_back("lm_head");
  return skipped;
}

template <class Own>
const Own* first_declared(const std::optional<DeclaredQuantization>& declared) {
  if (!declared) return nullptr;
  const auto is_own = [](const Format& format) { return std::holds_alternative<Own>(format); };
  const auto found = std::ranges::find_if(declared->formats, is_own);
  return found == declared->formats.end() ? nullptr : &std::get<Own>(*found);
}

}  // namespace

Format format_for(const QuantizationOptions& options) {
  if (options.quant_type == "fp8") return Fp8Format{};
  return Bnb4Format::from_options(options);
}

std::optional<DeclaredQuantization> declared_quantization(const JsonFile& config) {
  if (!config.is_on("quantization_config")) return {};
  const JsonFile given(concat(config.origin(), ": quantization_config"),
                       config.get<Json::object_t>("quantization_config"));
  DeclaredQuantization declared{.formats = {}, .skip_modules = declared_skips(given)};
  for (const JsonFile& scheme : schemes_of(given)) declared.formats.push_back(declared_format(scheme));
  return declared;
}

bool is_stored_quantized(const TensorIndex& index, const std::string& name) {
  return any_format([&]<class Own>(const Own& /*kind*/) { return is_stored_as<Own>(index, name); });
}

std::vector<const StoredTensor*> stored_parts(const TensorIndex& index, const std::string& name) {
  std::vector<const StoredTensor*> parts;
  const std::string stem = name.substr(0, name.size() - (name.ends_with(kWeight) ? kWeight.size() : 0));
  any_format([&]<class Own>(const Own& /*kind*/) {
    if (!is_stored_as<Own>(index, name)) return false;
    for (const std::string& suffix : Own::stored_suffixes()) {
      if (const StoredTensor* part = index.find(stem + suffix)) parts.push_back(part);
    }
    return true;
  });
  return parts;
}

std::optional<std::string> quantized_weight_of(const TensorIndex& index, const std::string& tensor_name) {
  const std::string name =
      tensor_name.substr(0, std::min(tensor_name.rfind(".weight"), tensor_name.rfind('.'))) + ".weight";
  const auto is_it = [&tensor_name](const StoredTensor* part) { return part->name == tensor_name; };
  return std::ranges::any_of(stored_parts(index, name), is_it) ? std::optional(name) : std::nullopt;
}

std::optional<Format> stored_format(const TensorIndex& index, const std::string& name,
                                    const std::optional<DeclaredQuantization>& declared, const Format* sibling) {
  std::optional<Format> format;
  any_format([&]<class Own>(const Own& /*kind*/) {
    if (is_stored_as<Own>(index, name))
      format = Own::stored(index, name, first_declared<Own>(declared), std::get_if<Own>(sibling));
    return format.has_value();
  });
  return format;
}

std::string describe(const Format& format) {
  return std::visit([](const auto& own) { return own.describe(); }, format);
}

Json to_config(const Format& format, const std::vector<std::string>& skipped, std::optional<DType> compute_dtype) {
  return std::visit([&](const auto& own) { return own.to_config(skipped, compute_dtype); }, format);
}

void check_shard(const Format& format, const std::string& name, int64_t cols, int shards) {
  std::visit([&](const auto& own) { own.check_shard(name, cols, shards); }, format);
}

Quantized::Quantized(Arena& arena, const Format& format, int64_t rows, int64_t cols, int shards)
    : variant(std::visit(
          [&]<class Own>(const Own& own) -> variant { return typename Own::Weight(arena, own, rows, cols, shards); },
          format)) {}

}  // namespace onefit
