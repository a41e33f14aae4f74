#include "checkpoint/folders.h"

#include <set>

#include "base/json.h"
#include "checkpoint/stream.h"

namespace onefit {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

/// PEFT's fields that are read here, or that say nothing of the arithmetic. Any other must be off.
const std::set<std::string> kUnderstoodFields{
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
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
  for (const std::string& name : adapter.modules)
    targets.insert(incomplete.contains(ending(name)) ? name : ending(name));
  return targets;
}

}  // namespace

DType stored_dtype(const ModelSpec& spec, const TensorIndex& weights) {
  std::set<DType> dtypes;
  for (const ModuleSpec& module : spec.table) {
    for (const Slice& slice : module.slices) {
      const StoredTensor* stored = weights.find(slice.name + ".weight");
      if (module.kind != Kind::norm && stored != nullptr && stored->dtype) dtypes.insert(*stored->dtype);
    }
  }
  return dtypes.size() == 1 && *dtypes.begin() <= DType::f16 ? *dtypes.begin() : DType::f32;
}

void check_base(const Model& model, const ModelOptions& source) {
  if (!source.dummy && has_weights(source.folder)) check_tensors(index_weights(source.folder), model.base_tensors());
}

void load_base(Device& device, Model& model, const ModelOptions& source, uint64_t seed) {
  model.set_constants();
  if (source.dummy) return model.randomise_base(seed);
  load_tensors(device, index_weights(source.folder), model.base_tensors());
}

void prepare_model_folder(const fs::path& folder) {
  require(!exists(folder / kAdapterConfig), folder.string(),
          " holds an adapter, which transformers would apply on top of a model saved there. Choose another folder.");
  prepare_folder(folder);
}

void save_model(Device& device, const Model& model, const fs::path& folder) {
  prepare_model_folder(folder);
  const Blueprint& blueprint = model.blueprint();
  // An adapter on a tied head changes the head and not the embedding.
  const bool tied = model.spec().tied && !model.find(Role::head)->lora;
  std::vector<SavedTensor> tensors;
  for (const Module& module : model.modules()) {
    if (tied && module.spec->role == Role::head) continue;
    for (const bool bias : {false, true}) {
      for (const NamedTensor& slice : named_slices(module, bias)) {
        // Trained vectors are kept whole, though the matrices beside them may have 16 bits.
        tensors.push_back(merged(module, slice, module.weight.grad ? slice.tensor.dtype : blueprint.storage));
      }
    }
  }
  save_tensors(device, folder / "model.safetensors", tensors);

  Json config = Json::parse(model.spec().config);
  config["tie_word_embeddings"] = tied;
  config["dtype"] = config["torch_dtype"] = name_of(blueprint.storage);
  write_json(folder / "config.json", config);
  if (const std::string& generation = model.spec().generation_config; !generation.empty()) {
    write_json(folder / "generation_config.json", Json::parse(generation));
  }
}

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
      config.refuse(key, "only plain LoRA and rsLoRA are built");
  }

  LoraOptions options;
  options.r = config.get("r", options.r);
  options.lora_alpha = config.get("lora_alpha", options.lora_alpha);
  options.lora_dropout = config.get("lora_dropout", options.lora_dropout);
  options.use_rslora = config.is_on("use_rslora");
  read_selection(config, "target_modules", options.target_modules, options.target_pattern);
  read_selection(config, "exclude_modules", options.exclude_modules, options.exclude_pattern);
  const char* layers = "layers_to_transform";
  const bool one_layer = config.has(layers) && config.object()[layers].is_number();
  options.layers_to_transform =
      one_layer ? std::vector{config.get<int>(layers)} : config.get<std::vector<int>>(layers, {});
  return options;
}

TensorIndex index_adapter(const Model& model, const fs::path& folder) {
  TensorIndex index = index_file(folder / kAdapterWeights);
  const std::vector<NamedTensor> wanted = model.adapter_tensors();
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
  write_json(folder / kAdapterConfig, {{"peft_type", "LORA"},
                                       {"task_type", "CAUSAL_LM"},
                                       {"base_model_name_or_path", base_name},
                                       {"inference_mode", true},
                                       {"r", adapter.options.r},
                                       {"lora_alpha", adapter.options.lora_alpha},
                                       {"lora_dropout", adapter.options.lora_dropout},
                                       {"use_rslora", adapter.options.use_rslora},
                                       {"bias", "none"},
                                       {"target_modules", target_list(model.spec(), adapter)}});
}

void save_trained(Device& device, const Model& model, const std::string& base_name, const fs::path& folder) {
  if (model.blueprint().adapter) return save_adapter(device, model, base_name, folder);
  save_model(device, model, folder);
}

void load_trained(Device& device, Model& model, const fs::path& folder) {
  if (!model.blueprint().adapter) return load_tensors(device, index_weights(folder), model.base_tensors());
  const AdapterSpec saved{read_adapter_config(folder), {}};
  const AdapterSpec& own = *model.blueprint().adapter;
  require(saved.options.r == own.options.r && saved.scale() == own.scale(), folder.string(), " has r=", saved.options.r,
          " and lora_alpha=", saved.options.lora_alpha, ", but this run has ", own.options.r, " and ",
          own.options.lora_alpha, ".");
  load_tensors(device, index_adapter(model, folder), model.adapter_tensors());
  model.refresh_adapter();
}

}  // namespace onefit
