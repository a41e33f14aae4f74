#include "checkpoint/adapters.h"

#include <fstream>
#include <set>
#include <utility>

#include "base/json.h"
#include "checkpoint/load.h"
#include "checkpoint/naming.h"
#include "checkpoint/new_weights.h"
#include "checkpoint/passthrough.h"
#include "io/staged_path.h"
#include "model/state_dict.h"

namespace onefit {
namespace {

/// When the embedding or the head is a target, or was resized, PEFT adds copies of both and loads them over the base's.
constexpr const char* kCopyEndings[] = {".weight", ".base_layer.weight", ".token_adapter.base_layer.weight"};

/// With them come these, which only repeat other tensors.
constexpr const char* kRepeatedEndings[] = {".original_module.weight", ".modules_to_save.weight",
                                            ".token_adapter.trainable_tokens_original"};

/// With bias="all", PEFT also saves the biases of both versions of each of the modules_to_save.
bool is_repeated_bias(const std::string& name) {
  return name.ends_with(".bias") &&
         (name.find(".original_module.") != std::string::npos || name.find(".modules_to_save.") != std::string::npos);
}

std::string without_peft_prefix(const std::string& name) {
  return name.starts_with(kPeftPrefix) ? name.substr(kPeftPrefix.size()) : name;
}

/// An adapter's tensors, under the names that they have in our model.
struct AdapterFile {
  TensorIndex index;
  Naming naming;              ///< The file's own.
  int64_t tower_tensors = 0;  ///< Of towers that are not loaded.
  bool adapts_vision = false;

  AdapterFile(const ModelSpec& model, const fs::path& folder, const std::vector<TensorEntry>& entries) {
    const Naming ours = Naming::of({model.embedding().name()});
    const TensorIndex file = entries.empty() ? index_file(folder / kAdapterWeights) : index_entries(folder, entries);
    std::vector<std::string> names;
    names.reserve(file.tensors.size());
    for (const auto& [name, stored] : file.tensors) names.push_back(without_peft_prefix(name));
    naming = Naming::of(names);
    index.origin = file.origin;
    for (const auto& [name, stored] : file.tensors) {
      if (is_passed_through(model, name)) {
        ++tower_tensors;
        continue;
      }
      adapts_vision = adapts_vision || is_of_vision_tower(name);
      const std::string own = without_peft_prefix(name);
      const std::string key =
          concat(kPeftPrefix, is_of_vision_tower(own) ? todays_tower_name(own) : naming.rename(own, ours));
      require(index.tensors.emplace(key, stored).second, stored.where(), " is there under two names.");
    }
  }
};

/// PEFT's fields that are read here, or that say nothing of the arithmetic. Any other must be off.
const std::set<std::string> kUnderstoodFields{
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "target_modules",
    "target_parameters",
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
    "trainable_token_indices",
};

void read_selection(const JsonFile& config, const char* key, std::vector<std::string>& names, std::string& pattern) {
  if (config.has(key) && config.object()[key].is_string()) {
    pattern = config.get<std::string>(key);
  } else {
    names = config.get<std::vector<std::string>>(key, {});
  }
}

bool is_wrapped(const ModelSpec& spec) { return Naming::of({spec.embedding().name()}).body != Naming{}.body; }

/// The shortest list that selects exactly the adapter's modules. In a wrapper, endings would select the towers' too.
std::set<std::string> target_list(const ModelSpec& spec, const AdapterSpec& adapter) {
  const auto ending = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
  std::set<std::string> incomplete;
  if (spec.mixture.has_module_names) incomplete = {"gate_proj", "up_proj", "down_proj"};
  std::vector<std::string> names;
  for (const ModuleSpec& module : spec.table) {
    if (module.is_bare) continue;
    for (const Slice& slice : module.slices) {
      if (adapter.modules.contains(slice.name)) {
        names.push_back(slice.name);
      } else {
        incomplete.insert(ending(slice.name));
      }
    }
  }
  std::set<std::string> targets;
  for (const std::string& name : names)
    targets.insert(is_wrapped(spec) || incomplete.contains(ending(name)) ? name : ending(name));
  return targets;
}

/// The adapter's routers and experts, which PEFT takes for parameters: by the last two parts of their names where all
/// layers are alike, and else by the whole names.
std::map<std::string, LoraShape> target_parameters(const ModelSpec& spec, const AdapterSpec& adapter) {
  std::map<std::string, std::map<std::string, LoraShape>> by_ending;  // of rank zero where it has none
  for (const ModuleSpec& module : spec.table) {
    if (!module.is_bare) continue;
    const std::string name = module.weight_name(module.slices[0]);
    const auto found = adapter.modules.find(module.name());
    by_ending[name.substr(name.rfind('.', name.rfind('.') - 1) + 1)][name] =
        found == adapter.modules.end() ? LoraShape{} : found->second;
  }
  std::map<std::string, LoraShape> targets;
  for (const auto& [ending, shapes] : by_ending) {
    const LoraShape& first = shapes.begin()->second;
    if (std::ranges::all_of(shapes, [&first](const auto& each) { return each.second == first; })) {
      targets[ending] = first;
    } else {
      targets.insert(shapes.begin(), shapes.end());
    }
  }
  std::erase_if(targets, [](const auto& each) { return each.second.rank == 0; });
  return targets;
}

/// In a wrapper by their full names, or PEFT would look in the file for the towers' modules of the same ending.
Json modules_to_save(const ModelSpec& spec, const AdapterSpec& adapter) {
  if (adapter.whole.empty()) return nullptr;
  if (!is_wrapped(spec)) return adapter.options.modules_to_save;
  std::set<std::string> parents;
  for (const std::string& name : adapter.whole) {
    for (const std::string& ending : adapter.options.modules_to_save) {
      if (const size_t first = concat(".", name, ".").find(concat(".", ending, ".")); first != std::string::npos)
        parents.insert(name.substr(0, first + ending.size()));
    }
  }
  return parents;
}

/// In the order of the file, since the first that matches counts.
template <class T>
std::vector<std::pair<std::string, T>> read_overrides(const JsonFile& config, const char* key) {
  const JsonFile table(concat(config.origin(), ": ", key), config.get<Json::object_t>(key, {}));
  std::vector<std::pair<std::string, T>> overrides;
  if (table.object().empty()) return overrides;
  const auto ordered = nlohmann::ordered_json::parse(std::ifstream(config.origin()));
  for (const auto& [pattern, value] : ordered.at(key).items()) overrides.emplace_back(pattern, table.get<T>(pattern));
  return overrides;
}

/// A list is for the embedding.
std::map<std::string, Tokens> read_tokens(const JsonFile& config) {
  const char* key = "trainable_token_indices";
  if (!config.is_on(key)) return {};
  if (!config.object()[key].is_object()) return {{"", config.get<Tokens>(key)}};
  const JsonFile table(concat(config.origin(), ": ", key), config.object()[key]);
  std::map<std::string, Tokens> tokens;
  for (const auto& [name, value] : table.object().items()) tokens[name] = table.get<Tokens>(name);
  return tokens;
}

Json write_tokens(const ModelSpec& spec, const AdapterSpec& adapter) {
  if (adapter.tokens.empty()) return nullptr;
  return adapter.tokens.contains(spec.head().name()) ? Json(adapter.tokens) : Json(adapter.tokens.begin()->second);
}

/// Our base stays as its files have it, so a copy that differs is refused.
void check_copies(const ModelSpec& model, const AdapterSpec& adapter, const TensorIndex& index) {
  for (const auto& [module, stored] :
       {std::pair{&model.embedding(), &model.stored_embedding}, {&model.head(), &model.stored_head}}) {
    if (!*stored || adapter.whole.contains(module->name())) continue;
    const auto trained = adapter.tokens.find(model.tied ? model.embedding().name() : module->name());
    for (const char* ending : kCopyEndings) {
      const StoredTensor* copy = index.find(concat(kPeftPrefix, module->name(), ending));
      if (copy == nullptr) continue;
      require(copy->shape.empty() || copy->shape[0] == model.vocabulary, copy->where(),
              " has another count of tokens than the ", model.vocabulary,
              " of this base. Call resize_token_embeddings on the base first, as for training.");
      require(is_copy_of(model, *copy, **stored, trained == adapter.tokens.end() ? Tokens() : trained->second),
              copy->where(), " differs from the ", model.is_head(*module) ? "head" : "embedding",
              " of this base. Use the base that it was trained on, or merge it with PEFT.");
    }
  }
}

std::string escape_dots(const std::string& name) {
  std::string escaped;
  for (const char letter : name) escaped += letter == '.' ? std::string("\\.") : std::string(1, letter);
  return escaped;
}

/// For `auto_mapping`, which says how to open the base. PEFT keeps that field, but reads it only without a task_type.
Json describe_base(const ModelConfig& model_config) {
  if (model_config.quantized.empty()) return nullptr;
  const Format& format = model_config.quantized.begin()->second;
  const std::vector<std::string> skipped = dense_linear_names(model_config);
  const bool has_four_bits = format.index() == format_for(least_quantization()).index();
  // The compute dtype is a matter of the device, not of the weights.
  if (has_four_bits) return {{"quantization_config", to_config(format, skipped, {})}};
  // Files in another format need no option to be opened again.
  if (model_config.spec.declared_quantization) return nullptr;
  return {{"quantization_config", {{"quant_method", "fp8"}, {"modules_to_not_convert", skipped}}}};
}

/// One exact pattern for each module that differs, since a file keeps no order among patterns.
template <class T>
Json write_overrides(const std::map<std::string, LoraShape>& shapes, T LoraShape::*field, T usual) {
  Json overrides = Json::object();
  for (const auto& [name, shape] : shapes) {
    if (shape.*field != usual) overrides[escape_dots(name)] = shape.*field;
  }
  return overrides;
}

}  // namespace

LoraOptions read_adapter_config(const fs::path& folder) {
  const JsonFile config(folder / kAdapterConfig);
  if (config.get<std::string>("peft_type", "LORA") != "LORA") config.refuse("peft_type", "only LoRA is built");
  const Json start = config.object().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    config.refuse("init_lora_weights",
                  "that start changes the base weights; convert the adapter to plain LoRA with PEFT");
  }
  for (const auto& [key, value] : config.object().items()) {
    if (!kUnderstoodFields.contains(key) && config.is_on(key)) config.refuse(key, "this option of PEFT is not built");
  }

  LoraOptions options;
  options.r = config.get("r", options.r);
  options.lora_alpha = config.get("lora_alpha", options.lora_alpha);
  options.lora_dropout = config.get("lora_dropout", options.lora_dropout);
  options.use_rslora = config.is_on("use_rslora");
  options.use_dora = config.is_on("use_dora");
  options.bias = config.get("bias", options.bias);
  read_selection(config, "target_modules", options.target_modules, options.target_pattern);
  read_selection(config, "exclude_modules", options.exclude_modules, options.exclude_pattern);
  options.target_parameters = config.get<std::vector<std::string>>("target_parameters", {});
  options.default_targets = options.target_parameters.empty();
  options.rank_pattern = read_overrides<int>(config, "rank_pattern");
  options.alpha_pattern = read_overrides<double>(config, "alpha_pattern");
  options.modules_to_save = config.get<std::vector<std::string>>("modules_to_save", {});
  options.trainable_token_indices = read_tokens(config);
  const char* layers = "layers_to_transform";
  const bool one_layer = config.has(layers) && config.object()[layers].is_number();
  options.layers_to_transform =
      one_layer ? std::vector{config.get<int>(layers)} : config.get<std::vector<int>>(layers, {});
  return options;
}

AdapterSpec read_adapter(const ModelSpec& model, const fs::path& folder, const std::vector<TensorEntry>& entries) {
  const LoraOptions options = read_adapter_config(folder);
  const Naming ours = Naming::of({model.embedding().name()});
  const AdapterFile file(model, folder, entries);

  // The settings name modules as the model did that the adapter was trained on.
  ModelSpec trained_on = model;
  for (ModuleSpec& module : trained_on.table) {
    for (Slice& slice : module.slices) slice.name = ours.rename(slice.name, file.naming);
  }
  // Its endings, such as q_proj, may name modules of a tower that it was trained without.
  if (!file.adapts_vision && model.vision)
    std::erase_if(trained_on.table, [](const ModuleSpec& module) { return is_of_vision_tower(module.name()); });
  AdapterSpec adapter = select_modules(trained_on, options);
  for (const auto& [name, shape] : std::exchange(adapter.modules, {}))
    adapter.modules[file.naming.rename(name, ours)] = shape;
  for (const std::string& name : std::exchange(adapter.whole, {})) adapter.whole.insert(file.naming.rename(name, ours));
  for (std::string& name : adapter.options.modules_to_save) name = file.naming.rename(name, ours);
  for (const auto& [name, tokens] : std::exchange(adapter.tokens, {}))
    adapter.tokens[file.naming.rename(name, ours)] = tokens;
  for (const std::string& stored : std::exchange(adapter.biases, {})) {
    const std::string name = file.naming.rename(stored, ours);
    // The file has none of a part of the tower that was frozen.
    if (!is_of_vision_tower(name) || file.index.find(adapter_bias_name(adapter, name)) != nullptr)
      adapter.biases.insert(name);
  }
  check_copies(model, adapter, file.index);
  if (file.tower_tensors > 0)
    adapter.unused.insert(adapter.unused.begin(), concat(file.tower_tensors, " tensors outside the text model"));
  return adapter;
}

TensorIndex index_adapter(const ModelSpec& model, const std::vector<NamedTensor>& wanted, const fs::path& folder,
                          const std::vector<TensorEntry>& entries) {
  std::set<std::string> used;
  for (const ModuleSpec* module : {&model.embedding(), &model.head()}) {
    for (const char* ending : kCopyEndings) used.insert(concat(kPeftPrefix, module->name(), ending));
    for (const char* ending : kRepeatedEndings) used.insert(concat(kPeftPrefix, module->name(), ending));
  }
  if (model.tied) used.insert(concat(kPeftPrefix, model.head().name(), ".token_adapter.trainable_tokens_delta"));
  for (const NamedTensor& named : wanted) used.insert(named.name);
  TensorIndex index = AdapterFile(model, folder, entries).index;
  for (const auto& [name, stored] : index.tensors) {
    require(
        !name.ends_with(".experts.0.down_proj.lora_A.weight") && !name.ends_with(".experts.0.up_proj.lora_A.weight"),
        index.origin, " has LoRA for each expert as a module. Open it with today's PEFT, and save it again.");
  }
  check_tensors(index, wanted);
  for (const auto& [name, stored] : index.tensors) {
    require(used.contains(name) || is_repeated_bias(name), index.origin, " holds the tensor ", stored.name,
            ", for which its config has no place in this model.",
            is_of_vision_tower(name)
                ? " An adapter that holds part of the tower cannot be trained with that part frozen."
                : "");
  }
  return index;
}

void write_adapter_config(const Model& model, const ModelOptions& source, const fs::path& folder) {
  const AdapterSpec& adapter = model.config().adapter.value();
  std::map<std::string, LoraShape> shapes = adapter.modules;
  bool is_transposed = false;
  for (const ModuleSpec& module : model.spec().table) {
    if (module.is_bare) shapes.erase(module.name());
    is_transposed |= module.is_transposed && !module.is_bare;
  }
  Json parameters;
  for (const auto& [name, shape] : target_parameters(model.spec(), adapter)) {
    parameters.push_back(name);
    shapes[name] = shape;
  }
  Json base = describe_base(model.config());
  if (model.spec().stored_vocabulary > 0) base["vocab_size"] = model.spec().vocabulary;
  write_json(folder / kAdapterConfig,
             {{"peft_type", "LORA"},
              {"task_type", model.spec().task == Task::reward ? "SEQ_CLS" : "CAUSAL_LM"},
              {"base_model_name_or_path", source.name},
              {"revision", source.revision.empty() ? Json() : Json(source.revision)},
              {"auto_mapping", base},
              {"inference_mode", true},
              {"r", adapter.options.r},
              {"lora_alpha", adapter.options.lora_alpha},
              {"lora_dropout", adapter.options.lora_dropout},
              {"use_rslora", adapter.options.use_rslora},
              {"use_dora", adapter.options.use_dora},
              {"bias", adapter.options.bias},
              {"fan_in_fan_out", is_transposed},
              {"rank_pattern", write_overrides<int64_t>(shapes, &LoraShape::rank, adapter.options.r)},
              {"alpha_pattern", write_overrides(shapes, &LoraShape::alpha, adapter.options.lora_alpha)},
              {"modules_to_save", modules_to_save(model.spec(), adapter)},
              {"target_parameters", parameters},
              {"trainable_token_indices", write_tokens(model.spec(), adapter)},
              {"target_modules", target_list(model.spec(), adapter)}});
}

}  // namespace onefit
