#include "checkpoint/quantized_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <limits>

#include "base/json.h"
#include "checkpoint/load.h"
#include "checkpoint/passthrough.h"
#include "io/staged_path.h"
#include "weights/loader.h"
#include "weights/stored_rows.h"

namespace onefit {
namespace {

/// Calls `body` for each stored matrix that is to be quantised, with a place for it in the arena.
void for_quantized_matrices(Device& device, const ModelConfig& config, const TensorIndex& weights,
                            const std::function<void(const NamedTensor&)>& body) {
  for (const ModuleSpec& module : config.spec.table) {
    for (const Slice& slice : module.slices) {
      const auto format = config.quantized.find(slice.name);
      if (format == config.quantized.end()) continue;
      const std::vector<std::string> names = stored_names(weights, module.weight_name(slice), module.experts);
      const int64_t rows = slice.rows / std::ssize(names);
      for (const std::string& name : names) {
        const Arena::Scope scope(device.arena());
        const Quantized quantized(device.arena(), format->second, rows, module.cols, 1);
        quantized.visit([&device](const auto& own) { own.set_constants(device); });
        body({.name = weights.at(name).name,
              .tensor = {nullptr, config.weight_dtype, rows, module.cols, module.cols},
              .quantized = &quantized,
              .is_transposed = module.is_transposed});
      }
    }
  }
}

/// Holds tensors until the header that goes before them is known.
class SpillFile {
 public:
  explicit SpillFile(const fs::path& path)
      : path_(path), file_(std::make_shared<const File>(path_.path(), O_RDWR | O_CREAT)) {}

  FileTensor append(Device& device, const RawTensor& raw) {
    const Shape& shape = raw.entry.shape;
    const StoredTensor stored({raw.entry.name, type_of(raw.entry.dtype), shape, dense_strides(shape), {}, size_},
                              std::numeric_limits<int64_t>::max());
    size_ += write_raw(device, raw, *file_, size_);
    return {stored, file_};
  }

 private:
  StagedPath path_;
  std::shared_ptr<const File> file_;
  int64_t size_ = 0;
};

}  // namespace

void check_saved_experts(const ModelConfig& model_config) {
  for (const ModuleSpec& module : model_config.spec.table) {
    const auto found = model_config.quantized.find(module.name());
    if (module.experts == 0 || found == model_config.quantized.end()) continue;
    const Format& format = found->second;
    // Under any other name transformers would pass them over, and make up random experts.
    const bool is_qwens = !module.is_transposed && module.name().find(".mlp.experts.") != std::string::npos;
    require(std::holds_alternative<Mxfp4Format>(format) || (std::holds_alternative<Fp8Format>(format) && is_qwens),
            "This model's experts are not written in ", describe(format), ", since transformers would not read them. ",
            is_qwens ? "Export it in fp8, or as GGUF in q4_0 or q8_0"
                     : "Only Qwen's are written in FP8. Export it as GGUF in q4_0 or q8_0",
            ", or write 16 bits with save_merged or dequantize(), and quantise those while they load.");
  }
}

TensorIndex with_experts_apart(const ModelConfig& model_config, TensorIndex weights) {
  for (const ModuleSpec& module : model_config.spec.table) {
    if (module.experts == 0 || !model_config.quantized.contains(module.name())) continue;
    const StoredTensor* found = weights.find(module.name());
    if (found == nullptr) continue;
    const StoredTensor stack = *found;
    const std::vector<std::string> names = per_expert_names(stack.name, module.experts);
    require(stack.dtype && stack.is_dense() && stack.shape == Shape{module.experts, module.expert_rows, module.cols},
            stack.where(), " is not a stack of the experts that the config calls for.");
    weights.tensors.erase(stack.name);
    StoredTensor part = stack;
    part.shape = {module.rows() / std::ssize(names), module.cols};
    part.strides = dense_strides(part.shape);
    for (const std::string& name : names) {
      part.name = name;
      weights.add(part);
      part.offset += part.bytes();
    }
  }
  return weights;
}

Json saved_quantization_config(const ModelConfig& model_config) {
  const ModelSpec& spec = model_config.spec;
  const Format& format = model_config.quantized.begin()->second;
  const Json method = to_config(format, {}, {})["quant_method"];
  for (const auto& [name, other] : model_config.quantized) {
    require(to_config(other, {}, {})["quant_method"] == method, name, " is in ", describe(other),
            ", and others are in ", describe(format), ", which are not saved together. Use save_merged or export.");
  }
  // That library takes a name for one module alone, and not for those within it.
  const bool is_exact = method == "compressed-tensors";
  std::vector<std::string> skipped = dense_linear_names(model_config);
  if (spec.wrapper_config.empty()) {
    for (std::string& name : skipped) name = Naming::of({spec.embedding().name()}).rename(name, {});
  }
  for (const std::string& tower : spec.passthrough ? tower_names(*spec.passthrough) : std::vector<std::string>())
    skipped.push_back(is_exact ? concat("re:", tower, R"(\.)") : tower);
  return to_config(format, skipped, model_config.saved_dtype.value_or(model_config.weight_dtype));
}

void write_quantized(Device& device, const ModelConfig& model_config, const fs::path& source,
                     const TensorIndex& weights, const fs::path& folder) {
  SpillFile spill(folder / "quantized");
  std::vector<FileTensor> tensors;
  TensorIndex dense = weights;
  for_quantized_matrices(device, model_config, weights, [&](const NamedTensor& named) {
    load_tensors(device, weights, {named});
    for (const RawTensor& raw : to_stored(device, named, model_config.weight_dtype))
      tensors.push_back(spill.append(device, raw));
    dense.tensors.erase(named.name);
  });
  std::vector<StoredTensor> kept;
  for (const auto& [name, stored] : dense.tensors) {
    require(stored.dtype && stored.is_dense(), stored.where(), " is in a form that is not read.");
    kept.push_back(stored);
  }
  std::ranges::move(hold_open(kept), std::back_inserter(tensors));
  save_tensors(device, folder / "model.safetensors", {}, {}, tensors);
  Json config = JsonFile(source / "config.json").object();
  config["quantization_config"] = saved_quantization_config(model_config);
  write_json(folder / "config.json", config);
  write_side_files(model_config.spec, folder);
}

void run_dummy_quantize(Device& device, const ModelConfig& model_config, const TensorIndex& weights) {
  for_quantized_matrices(device, model_config, weights, [&device](const NamedTensor& named) {
    const std::vector tensors{named};
    Loader(device, tensors).fill_random(tensors[0], 0, 0, 0, 1);
  });
}

}  // namespace onefit
