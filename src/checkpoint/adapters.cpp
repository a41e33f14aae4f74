#include "checkpoint/adapters.h"

#include <regex>
#include <set>

#include "base/json.h"
#include "checkpoint/files.h"
#include "checkpoint/load.h"
#include "checkpoint/stream.h"

namespace onefit {
namespace {

constexpr const char* kAdapterWeights = "adapter_model.safetensors";

/// PEFT's fields that are read here, or that say nothing of the arithmetic. Any other must be off.
const std::set<std::string> kUnderstoodFields{
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "init_lora_weights",
    "peft_type",
    "peft_version",
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
};

void read_selection(const JsonFile& config, const char* key, std::vector<std::string>& names, std::string& pattern) {
  if (config.has(key) && config.object()[key].is_string()) {
    pattern = config.get<std::string>(key);
  } else {
    names = config.get<std::vector<std::string>>(key, {});
  }
}

/// The shortest list that selects exactly the adapter's modules.
std::set<std::string> target_list(const ModelSpec& spec, const AdapterSpec& adapter) {
  const auto ending = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
  std::set<std::string> incomplete;
  for (const ModuleSpec& module : spec.table) {
    for (const Slice& slice : module.slices) {
      if (!adapter.modules.contains(slice.name)) incomplete.insert(ending(slice.name));
    }
  }
  std::set<std::string> targets;
  for (const auto& [name, shape] : adapter.modules)
    targets.insert(incomplete.contains(ending(name)) ? name : ending(name));
  return targets;
}

template <class T>
std::vector<std::pair<std::string, T>> read_overrides(const JsonFile& config, const char* key) {
  const JsonFile table(concat(config.origin(), ": ", key), config.get<Json::object_t>(key, {}));
  std::vector<std::pair<std::string, T>> overrides;
  for (const auto& [pattern, value] : table.object().items()) overrides.emplace_back(pattern, table.get<T>(pattern));
  return overrides;
}

/// One exact pattern for each module that differs, since a file keeps no order among patterns.
template <class T>
Json write_overrides(const AdapterSpec& adapter, T LoraShape::*field, T usual) {
  Json overrides = Json::object();
  for (const auto& [name, shape] : adapter.modules) {
    if (shape.*field != usual) overrides[std::regex_replace(name, std::regex(R"(\.)"), R"(\.)")] = shape.*field;
  }
  return overrides;
}

}  // namespace

LoraOptions read_adapter_config(const fs::path& folder) {
  const JsonFile config(folder / kAdapterConfig);
  if (config.get<std::string>("peft_type", "LORA") != "LORA") config.refuse("peft_type", "only LoRA is built");
  if (config.get<std::string>("bias", "none") != "none") config.refuse("bias", "only \"none\" is built");
  const Json start = config.object().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    config.refuse("init_lora_weights",
                  "that start changes the base weights; convert the adapter to plain LoRA with PEFT");
  }
  for (const auto& [key, value] : config.object().items()) {
    if (!kUnderstoodFields.contains(key) && config.is_on(key))
      config.refuse(key, "only LoRA, rsLoRA and DoRA are built");
  }

  LoraOptions options;
  options.r = config.get("r", options.r);
  options.lora_alpha = config.get("lora_alpha", options.lora_alpha);
  options.lora_dropout = config.get("lora_dropout", options.lora_dropout);
  options.use_rslora = config.is_on("use_rslora");
  options.use_dora = config.is_on("use_dora");
  read_selection(config, "target_modules", options.target_modules, options.target_pattern);
  read_selection(config, "exclude_modules", options.exclude_modules, options.exclude_pattern);
  options.rank_pattern = read_overrides<int>(config, "rank_pattern");
  options.alpha_pattern = read_overrides<double>(config, "alpha_pattern");
  options.modules_to_save = config.get<std::vector<std::string>>("modules_to_save", {});
  const char* layers = "layers_to_transform";
  const bool one_layer = config.has(layers) && config.object()[layers].is_number();
  options.layers_to_transform =
      one_layer ? std::vector{config.get<int>(layers)} : config.get<std::vector<int>>(layers, {});
  return options;
}

TensorIndex index_adapter(const std::vector<NamedTensor>& wanted, const fs::path& folder,
                          const std::vector<TensorEntry>& entries) {
  TensorIndex index = entries.empty() ? index_file(folder / kAdapterWeights) : index_entries(folder, entries);
  check_tensors(index, wanted);
  std::set<std::string> used;
  for (const NamedTensor& named : wanted) used.insert(named.name);
  for (const auto& [name, stored] : index.tensors) {
    // PEFT adds a copy of the frozen head when the head is a target.
    require(used.contains(name) || name.ends_with(".base_layer.weight"), index.origin, " holds the tensor ", name,
            ", for which its config has no place in this model.");
  }
  return index;
}

void save_adapter(Device& device, const Model& model, const std::string& base_name, const fs::path& folder) {
  const AdapterSpec& adapter = model.blueprint().adapter.value();
  prepare_folder(folder);
  save_tensors(device, folder / kAdapterWeights, as_they_are(model.adapter_tensors()));
  write_json(folder / kAdapterConfig,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_name},
              {"inference_mode", true},
              {"r", adapter.options.r},
              {"lora_alpha", adapter.options.lora_alpha},
              {"lora_dropout", adapter.options.lora_dropout},
              {"use_rslora", adapter.options.use_rslora},
              {"use_dora", adapter.options.use_dora},
              {"bias", "none"},
              {"fan_in_fan_out", model.find(Role::qkv, 0)->spec->transposed},
              {"rank_pattern", write_overrides<int64_t>(adapter, &LoraShape::rank, adapter.options.r)},
              {"alpha_pattern", write_overrides(adapter, &LoraShape::alpha, adapter.options.lora_alpha)},
              {"modules_to_save", adapter.whole.empty() ? Json() : Json(adapter.options.modules_to_save)},
              {"target_modules", target_list(model.spec(), adapter)}});
}

}  // namespace onefit
