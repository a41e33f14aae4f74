#include "checkpoint/folders.h"

#include <fcntl.h>

#include <set>

#include "base/json.h"
#include "checkpoint/load.h"
#include "checkpoint/new_weights.h"
#include "checkpoint/passthrough.h"
#include "checkpoint/quantized_folder.h"
#include "checkpoint/replace.h"
#include "checkpoint/stream.h"
#include "io/staged_path.h"
#include "model/adapter.h"
#include "model/state_dict.h"
#include "weights/stored_rows.h"

namespace onefit {
namespace {

/// A script may have left a config.json of its own.
bool holds_model(const fs::path& folder) {
  const std::optional<fs::path> config = find_saved(folder, "config.json");
  try {
    return config && JsonFile(*config).has("model_type");
  } catch (const Error&) {
    return false;
  }
}

/// A wrapper keeps the names that its files had.
Naming saved_naming(const ModelSpec& spec) {
  if (spec.wrapper_config.empty()) return {};
  const bool has_own = spec.passthrough && spec.passthrough->naming.body != Naming{}.body;
  return has_own ? spec.passthrough->naming : Naming::of({spec.embedding().name()});
}

std::string name_in_files(const ModelSpec& spec, const std::string& name) {
  if (spec.passthrough && spec.passthrough->tower_names.contains(name)) return spec.passthrough->tower_names.at(name);
  return Naming::of({spec.embedding().name()}).rename(name, saved_naming(spec));
}

Json saved_config(const ModelConfig& model_config, bool tied, DType dtype, bool is_quantized) {
  const ModelSpec& spec = model_config.spec;
  const auto update = [&](Json& fields) {
    fields["tie_word_embeddings"] = tied;
    fields["dtype"] = fields["torch_dtype"] = name_of(dtype);
    fields.erase("quantization_config");
  };
  const Json text = Json::parse(spec.config);
  const bool is_wrapped = !spec.wrapper_config.empty();
  Json config = is_wrapped ? Json::parse(spec.wrapper_config) : text;
  update(config);
  if (is_wrapped) update(config["text_config"]);
  if (text.contains("eos_token_id")) config["eos_token_id"] = text["eos_token_id"];
  if (is_quantized) config["quantization_config"] = saved_quantization_config(model_config);
  return config;
}

std::vector<RawTensor> stored_form(Device& device, const NamedTensor& named, DType dtype) {
  const auto* stack = std::get_if<Fp8Weight>(named.quantized);
  if (stack == nullptr || named.stacked_matrices() == 0) return to_stored(device, named, dtype);
  const std::vector<std::string> parts = per_expert_names(named.name, named.experts);
  const int64_t rows = named.tensor.rows / std::ssize(parts);
  std::vector<RawTensor> raw;
  for (int64_t part = 0; part < std::ssize(parts); ++part)
    std::ranges::move(stack->row_range(part * rows, rows).to_stored(device, parts[part], dtype),
                      std::back_inserter(raw));
  return raw;
}

}  // namespace

std::optional<TensorIndex> find_weights(const ModelOptions& source) {
  if (source.dummy) return {};
  if (!source.tensors.empty()) return index_entries(source.folder, source.tensors);
  return has_weights(source.folder) ? std::optional(index_weights(source.folder)) : std::nullopt;
}

DType stored_dtype(const ModelSpec& spec, const TensorIndex& weights) {
  std::set<DType> dtypes;
  for (const ModuleSpec& module : spec.table) {
    for (const Slice& slice : module.slices) {
      const StoredTensor* stored = weights.find(slice.name + ".weight");
      if (module.is_matrix() && !is_stored_quantized(weights, slice.name + ".weight") && stored != nullptr &&
          stored->dtype)
        dtypes.insert(*stored->dtype);
    }
  }
  return dtypes.size() == 1 && is_float(*dtypes.begin()) ? *dtypes.begin() : DType::f32;
}

Formats stored_formats(const ModelSpec& spec, const TensorIndex& weights) {
  Formats formats;
  for (const ModuleSpec& module : spec.table) {
    if (!spec.can_quantize(module)) continue;
    const Format* sibling = nullptr;
    for (const Slice& slice : module.slices) {
      const std::string name = stored_names(weights, module.weight_name(slice), module.experts)[0];
      if (const auto format = stored_format(weights, name, spec.declared_quantization, sibling))
        sibling = &(formats[slice.name] = *format);
    }
  }
  return formats;
}

void check_files(const Model& model, const ModelOptions& source) {
  if (const auto index = find_weights(source))
    check_tensors(without_lost_rows(model.spec(), *index), stored_base_tensors(model));
  if (!source.adapter.empty())
    index_adapter(model.spec(), adapter_tensors(model), source.adapter, source.adapter_tensors);
}

void load_base(Device& device, Model& model, const ModelOptions& source, uint64_t seed, const LoadListener& listener) {
  model.set_constants();
  if (source.dummy) return randomise_base(model, seed);
  const std::optional<TensorIndex> index = find_weights(source);
  const TensorIndex kept = without_lost_rows(model.spec(), index ? *index : index_weights(source.folder));
  load_tensors(device, kept, stored_base_tensors(model), listener);
  fill_new_weights(model, kept, seed);
}

void load_frozen(Model& model, const ModelOptions& source, uint64_t seed) {
  load_base(model.device(), model, source, seed);
  if (source.adapter.empty()) return;
  const std::vector<NamedTensor> tensors = adapter_tensors(model);
  load_tensors(model.device(), index_adapter(model.spec(), tensors, source.adapter, source.adapter_tensors), tensors);
  refresh_adapter(model);
}

void prepare_save(const ModelConfig& model_config, const ModelOptions& source, const fs::path& folder, bool whole) {
  if (const auto& passthrough = model_config.spec.passthrough; whole && passthrough) {
    require(passthrough->unreadable.empty(), passthrough->unreadable,
            " is in a form that is not read, so a whole model ",
            "would be saved without it. Save the model again with transformers first, or keep to an adapter.");
  }
  prepare_folder(folder);
  std::error_code absent;
  const bool is_base = equivalent(folder, source.folder, absent);
  require(!is_base || !model_config.adapter, folder.string(), " is the base of this adapter, and must stay as it is. ",
          "Choose another folder.");
  require(!is_base || model_config.quantized.empty(), folder.string(),
          " is the model that was quantised, and must stay ", "as it is. Choose another folder.");
  require(!whole || !find_saved(folder, kAdapterConfig), folder.string(),
          " holds an adapter, which transformers would apply on top of a model saved there. Choose another folder.");
  require(whole || !holds_model(folder), folder.string(),
          " holds a whole model, which would no longer open with an adapter beside it. Choose another folder.");
}

void write_model(Device& device, const Model& model, const MasterWeights& masters, const fs::path& folder,
                 bool keep_quantized) {
  const ModelConfig& model_config = model.config();
  // LoRA on a tied head or embedding changes that one alone.
  const bool tied = model_config.is_tied() && !(model_config.adapter && (model.head().lora || model.embedding().lora));
  const bool dequantizes = !model_config.quantized.empty() && !keep_quantized;
  require(dequantizes || model_config.quantized.empty() || model.spec().shards == 1,
          "A model in shards cannot be saved quantised. Use save_merged, or open it on one device.");
  if (!dequantizes) check_saved_experts(model_config);
  const DType frozen = model_config.saved_dtype.value_or(model_config.weight_dtype);
  const DType dtype = dequantizes && frozen == DType::f32 ? DType::bf16 : frozen;
  std::vector<SavedTensor> tensors;
  std::vector<RawTensor> raw;
  for (const Module& module : model.modules()) {
    if (tied && &module == &model.head()) continue;
    for (const std::vector<NamedTensor>& slices : {module.named_weights(), module.named_biases()}) {
      for (const NamedTensor& slice : slices) {
        // Trained vectors are kept whole, though the matrices beside them may have 16 bits.
        const bool is_kept_whole =
            module.spec->kind == ModuleKind::parameter || (module.weight_grad && !model_config.adapter);
        SavedTensor saved = merged(module, slice, is_kept_whole ? slice.tensor.dtype : dtype);
        use_master(saved, masters);
        saved.source.name = saved_name(name_in_files(model.spec(), slice.name));
        saved.per_expert = slice.stacked_matrices() > 0 && model.spec().mixture.is_saved_per_expert;
        if (dequantizes || slice.quantized == nullptr) {
          tensors.push_back(std::move(saved));
        } else {
          std::ranges::move(stored_form(device, saved.source, dtype), std::back_inserter(raw));
        }
      }
    }
  }
  const Passthrough passthrough = model.spec().passthrough ? *model.spec().passthrough : Passthrough{};
  for (const FileMatrix& matrix : passthrough.quantized) tensors.push_back(dequantized(matrix, dtype));
  save_tensors(device, folder / "model.safetensors", tensors, raw, passthrough.tensors);
  write_side_files(model.spec(), folder);

  const DType declared = masters.empty() || model_config.adapter ? dtype : DType::f32;
  write_json(folder / "config.json", saved_config(model_config, tied, declared, !raw.empty()));
}

void write_trained(Device& device, const Model& model, const ModelOptions& source, const MasterWeights& masters,
                   const fs::path& folder) {
  if (!model.config().adapter) return write_model(device, model, masters, folder, true);
  std::vector<SavedTensor> tensors = as_they_are(adapter_tensors(model));
  for (SavedTensor& saved : tensors) use_master(saved, masters);
  save_tensors(device, folder / kAdapterWeights, tensors);
  write_adapter_config(model, source, folder);
}

void load_trained(Device& device, Model& model, const MasterWeights& masters, const fs::path& folder) {
  if (!model.config().adapter) {
    const TensorIndex index = index_weights(folder);
    load_tensors(device, index, base_tensors(model));
    return load_masters(index, masters);
  }
  const AdapterSpec& own = *model.config().adapter;
  const AdapterSpec stored = select_modules(model.spec(), read_adapter_config(folder));
  require(stored.tokens == own.tokens, folder.string(), " has other trainable_token_indices than this run.");
  for (const auto& [name, saved] : stored.modules) {
    const LoraShape shape = own.modules.contains(name) ? own.modules.at(name) : saved;
    require(saved == shape, folder.string(), " has r=", saved.rank, " and lora_alpha=", saved.alpha, " for ", name,
            ", but this run has ", shape.rank, " and ", shape.alpha,
            saved.alpha == shape.alpha && saved.rank == shape.rank ? ", with another use_rslora." : ".");
  }
  const TensorIndex index = index_adapter(model.spec(), adapter_tensors(model), folder);
  load_tensors(device, index, adapter_tensors(model));
  load_masters(index, masters);
  refresh_adapter(model);
}

void load_first_masters(const Model& model, const ModelOptions& source, const MasterWeights& masters) {
  if (masters.empty() || !stores_masters(source)) return;
  if (!source.adapter.empty()) {
    load_masters(index_adapter(model.spec(), adapter_tensors(model), source.adapter, source.adapter_tensors), masters);
  } else if (const std::optional<TensorIndex> weights = find_weights(source); weights && !source.lora) {
    MasterWeights stored;
    for (const MasterWeight& master : masters) {
      if (auto part = stored_part(model.spec(), master.high)) stored.push_back({master.device, *part, master.low});
    }
    load_masters(*weights, stored);
  }
}

}  // namespace onefit
