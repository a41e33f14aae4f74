#include "model/spec.h"

#include <algorithm>

#include "base/json.h"
#include "model/families/families.h"
#include "model/vision/towers.h"

namespace onefit {
namespace {

void add_end_tokens(const JsonFile& config, std::vector<int32_t>& tokens) {
  if (!config.has("eos_token_id")) return;
  if (!config.object()["eos_token_id"].is_array()) return tokens.push_back(config.get<int32_t>("eos_token_id"));
  for (const int32_t token : config.get<std::vector<int32_t>>("eos_token_id")) tokens.push_back(token);
}

Json& text_fields(Json& config) {
  return config.value("text_config", Json()).is_object() ? config["text_config"] : config;
}

/// The overrides are for the language model, if the file describes more than that.
JsonFile overridden(const JsonFile& config, const std::string& text) {
  if (text.empty()) return config;
  const JsonFile given("hf_overrides", parse_object("hf_overrides", text));
  Json changes = given.object();
  changes.erase("text_config");
  changes.update(given.get<Json::object_t>("text_config", {}));
  Json whole = config.object();
  Json& fields = text_fields(whole);
  // Files have either of two names for RoPE's settings, and only the newer holds its base.
  if (changes.contains("rope_parameters")) fields.erase("rope_scaling");
  if (const Json::json_pointer base("/rope_parameters/rope_theta"); fields.contains(base))
    fields["rope_theta"] = Json(fields[base]);
  fields.update(changes);
  return {config.origin() + " with hf_overrides", whole};
}

ModelSpec describe_resized(const JsonFile& config, Task task, int64_t max_model_len, int64_t vocab_size) {
  ModelSpec stored = describe_family(config, task, max_model_len);
  if (vocab_size == 0 || vocab_size == stored.vocabulary) return stored;
  require(!stored.per_layer, "A model with per-layer embeddings cannot be resized. Rename some of its unused tokens.");
  Json fields = config.object();
  text_fields(fields)["vocab_size"] = vocab_size;
  ModelSpec spec = describe_family({config.origin() + ", resized", fields}, task, max_model_len);
  spec.stored_vocabulary = stored.vocabulary;
  return spec;
}

/// Only in the saved config. As in TRL, the row of the embedding that gets no gradient stays the same.
void set_pad_token(ModelSpec& spec, int32_t token) {
  for (std::string* text : {&spec.config, &spec.wrapper_config}) {
    if (text->empty()) continue;
    Json fields = Json::parse(*text);
    text_fields(fields)["pad_token_id"] = token;
    *text = fields.dump();
  }
}

}  // namespace

std::vector<StateSpec> ModelSpec::states() const {
  std::vector<StateSpec> all;
  for (const Layer& layer : layers) {
    for (const Sublayer& sublayer : layer)
      all.push_back(std::visit([](const auto& kind) { return kind.state(); }, sublayer.kind));
  }
  return all;
}

int ModelSpec::first_stateless_layer() const {
  const auto is_stateless = [](const Sublayer& sublayer) {
    return std::visit([](const auto& kind) { return std::holds_alternative<NoState>(kind.state()); }, sublayer.kind);
  };
  auto first = static_cast<int>(layers.size());
  while (first > 0 && std::ranges::all_of(layers[first - 1], is_stateless)) --first;
  return first;
}

ModelSpec read_model_spec(const ModelOptions& source, Task task, int64_t max_model_len) {
  const JsonFile given = overridden(JsonFile(source.folder / "config.json"), source.config_overrides);
  const std::optional<JsonFile> converted = source.scalar_head ? as_classifier(given) : std::nullopt;
  const JsonFile& config = converted ? *converted : given;
  ModelSpec spec = describe_resized(config, source.scalar_head ? Task::reward : task, max_model_len, source.vocab_size);
  if (source.vision && spec.task == Task::language) add_vision_tower(spec, config, *source.vision);
  spec.has_new_head = converted.has_value();
  if (source.pad_token) set_pad_token(spec, *source.pad_token);
  spec.declared_quantization = declared_quantization(config);
  const auto weights = config.get<std::string>("transformers_weights", "model.safetensors");
  if (weights != "model.safetensors" && weights != "model.safetensors.index.json")
    config.refuse("transformers_weights", "name that file model.safetensors, and remove the field");
  const JsonFile text(config.origin(), Json::parse(spec.config));
  for (const char* field : {"dropout", "attention_dropout", "layerdrop", "attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (text.is_on(field))
      spec.notes.push_back(concat("The model's own ", field, " (", text.object()[field].dump(), ") stays off."));
  }

  const std::string dtype = text.get("dtype", text.get<std::string>("torch_dtype", "float32"));
  for (const DType known : {DType::bf16, DType::f16}) {
    if (dtype == name_of(known)) spec.declared_dtype = known;
  }

  add_end_tokens(text, spec.end_tokens);
  if (const auto path = source.folder / "generation_config.json"; exists(path) && spec.task == Task::language) {
    const JsonFile generation(path);
    spec.generation_config = generation.object().dump();
    add_end_tokens(generation, spec.end_tokens);
  }
  return spec;
}

void shard_model(ModelSpec& spec, int shards) {
  if (shards == 1) return;
  spec.shards = shards;
  for (ModuleSpec& module : spec.table) {
    if (spec.is_token_table(module) || (spec.is_head(module) && spec.task == Task::language))
      module.make_column_parallel({{module.rows(), round_up(ceil_div(module.rows(), shards), kVocabularyStep)}});
  }
  for (Layer& layer : spec.layers) {
    for (Sublayer& sublayer : layer) std::visit([&](auto& kind) { kind.shard(spec.table, shards); }, sublayer.kind);
  }
}

void add_end_token(ModelSpec& spec, int32_t token) {
  // transformers generates by generation_config.json if there is one.
  std::string& text = spec.generation_config.empty() ? spec.config : spec.generation_config;
  Json fields = Json::parse(text);
  std::vector<int32_t> ends;
  add_end_tokens(JsonFile("config", fields), ends);
  if (std::ranges::find(ends, token) != ends.end()) return;
  ends.insert(ends.begin(), token);
  fields["eos_token_id"] = ends;
  text = fields.dump();
  spec.end_tokens.push_back(token);
}

}  // namespace onefit
