// The model families. Adding one is adding a function and a row here; no forward or backward code.
#include "model/families.h"

#include <strings.h>

#include "base/json.h"
#include "model/rope.h"

namespace onefit {
namespace {

int64_t size_field(const JsonFile& config, const char* key, std::optional<int64_t> fallback = {}) {
  const int64_t value = fallback ? config.get<int64_t>(key, *fallback) : config.get<int64_t>(key);
  const int64_t most = std::string_view(key) == "num_hidden_layers" ? 4096 : int64_t{1} << 28;
  if (value < 1 || value > most) config.refuse(key, concat("it must be from 1 to ", most));
  return value;
}

Activation activation_field(const JsonFile& config, const char* key, const std::string& fallback) {
  const std::string name = config.get(key, fallback);
  if (name != "silu" && name != "swish" && name != "relu") config.refuse(key, "only silu and relu are built");
  return name == "relu" ? Activation::relu : Activation::silu;
}

Heads heads_of(const JsonFile& config, int64_t hidden, std::optional<int64_t> kv = {},
               std::optional<int64_t> dim = {}) {
  const int64_t query = size_field(config, "num_attention_heads");
  const Heads heads{static_cast<int>(query),
                    static_cast<int>(size_field(config, "num_key_value_heads", kv.value_or(query))),
                    static_cast<int>(size_field(config, "head_dim", dim.value_or(hidden / query)))};
  if (heads.query % heads.kv != 0) config.refuse("num_key_value_heads", "it must divide num_attention_heads");
  require(heads.dim % 2 == 0 && heads.dim <= kMaxHeadDim, config.origin(), ": head_dim is ", heads.dim,
          "; it must be even and at most ", kMaxHeadDim, ".");
  return heads;
}

/// Adds a layer's modules to the table, with their names under `prefix`.
void add_layer(ModelSpec& spec, const LayerSpec& layer, const std::string& prefix, std::vector<ModuleSpec> modules) {
  for (ModuleSpec& module : modules) {
    module.layer = static_cast<int>(spec.layers.size());
    for (Slice& slice : module.slices) slice.name = concat(prefix, module.layer, ".", slice.name);
    spec.table.push_back(std::move(module));
  }
  spec.layers.push_back(layer);
}

std::vector<Slice> qkv_slices(const Heads& heads) {
  return {{"self_attn.q_proj", heads.query_cols()},
          {"self_attn.k_proj", heads.kv_cols()},
          {"self_attn.v_proj", heads.kv_cols()}};
}

/// How a relative of Llama differs from it. The defaults stand in for fields that a config leaves out.
struct Variant {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  int window = 0;
  int64_t first_windowed_layer = 0;
  int64_t default_positions = 32768;
  std::optional<int64_t> default_kv_heads{};
  std::optional<int64_t> default_head_dim{};
};

bool is_windowed(const JsonFile& config, const Variant& variant, int64_t layer) {
  if (!config.has("layer_types")) return layer >= variant.first_windowed_layer;
  const auto types = config.get<std::vector<std::string>>("layer_types");
  if (layer >= std::ssize(types) || (types[layer] != "full_attention" && types[layer] != "sliding_attention")) {
    config.refuse("layer_types", "each layer must be full_attention or sliding_attention");
  }
  return types[layer] == "sliding_attention";
}

void llama_like(const JsonFile& config, const Variant& variant, ModelSpec& spec) {
  const int64_t hidden = size_field(config, "hidden_size");
  const int64_t inner = size_field(config, "intermediate_size");
  Heads heads = heads_of(config, hidden, variant.default_kv_heads, variant.default_head_dim);
  spec.vocabulary = size_field(config, "vocab_size");
  spec.max_positions = size_field(config, "max_position_embeddings", variant.default_positions);
  spec.frequencies = rope_frequencies(config, heads.dim);
  spec.norm_epsilon = config.get("rms_norm_eps", 1e-6F);
  spec.tied = config.get("tie_word_embeddings", false);
  spec.padding_token = config.get("pad_token_id", -1);

  spec.table.push_back({Role::embedding, Kind::embedding, {{"model.embed_tokens", spec.vocabulary}}, hidden});
  for (int64_t layer = 0; layer < size_field(config, "num_hidden_layers"); ++layer) {
    std::vector<ModuleSpec> modules{
        {Role::attention_norm, Kind::norm, {{"input_layernorm"}}, hidden},
        {Role::qkv, Kind::linear, qkv_slices(heads), hidden, variant.qkv_bias},
        {Role::attention_out, Kind::linear, {{"self_attn.o_proj", hidden}}, heads.query_cols(), variant.out_bias},
        {Role::mlp_norm, Kind::norm, {{"post_attention_layernorm"}}, hidden},
        {Role::mlp_in, Kind::linear, {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}, hidden, variant.mlp_bias},
        {Role::mlp_out, Kind::linear, {{"mlp.down_proj", hidden}}, inner, variant.mlp_bias},
    };
    if (variant.head_norms) {
      modules.push_back({Role::query_norm, Kind::norm, {{"self_attn.q_norm"}}, heads.dim});
      modules.push_back({Role::key_norm, Kind::norm, {{"self_attn.k_norm"}}, heads.dim});
    }
    heads.window = is_windowed(config, variant, layer) ? variant.window : 0;
    add_layer(spec, {heads, activation_field(config, "hidden_act", "silu")}, "model.layers.", std::move(modules));
  }
  spec.table.push_back({Role::final_norm, Kind::norm, {{"model.norm"}}, hidden});
  spec.table.push_back({Role::head, Kind::linear, {{"lm_head", spec.vocabulary}}, hidden});
}

/// A null window is none; an absent one is transformers' default.
int window_field(const JsonFile& config) {
  return config.object().contains("sliding_window") ? config.get("sliding_window", 0) : 4096;
}

Variant qwen_variant(const JsonFile& config) {
  return {.window = config.is_on("use_sliding_window") ? window_field(config) : 0,
          .first_windowed_layer = config.get("max_window_layers", 28),
          .default_kv_heads = 32};
}

void llama(const JsonFile& config, ModelSpec& spec) {
  const bool bias = config.is_on("attention_bias");
  llama_like(config,
             {.qkv_bias = bias, .out_bias = bias, .mlp_bias = config.is_on("mlp_bias"), .default_positions = 2048},
             spec);
}

void mistral(const JsonFile& config, ModelSpec& spec) {
  llama_like(config, {.window = window_field(config), .default_positions = 131072, .default_kv_heads = 8}, spec);
}

void qwen2(const JsonFile& config, ModelSpec& spec) {
  Variant variant = qwen_variant(config);
  variant.qkv_bias = true;
  llama_like(config, variant, spec);
}

void qwen3(const JsonFile& config, ModelSpec& spec) {
  Variant variant = qwen_variant(config);
  variant.qkv_bias = variant.out_bias = config.is_on("attention_bias");
  variant.head_norms = true;
  variant.default_head_dim = 128;
  llama_like(config, variant, spec);
}

void opt(const JsonFile& config, ModelSpec& spec) {
  if (!config.get("layer_norm_elementwise_affine", true))
    config.refuse("layer_norm_elementwise_affine", "norms need weights");
  const int64_t hidden = size_field(config, "hidden_size");
  const int64_t inner = size_field(config, "ffn_dim");
  const int64_t embedded = size_field(config, "word_embed_proj_dim", hidden);
  const bool bias = config.get("enable_bias", true);
  const LayerSpec layer{heads_of(config, hidden), activation_field(config, "activation_function", "relu"), false,
                        config.get("do_layer_norm_before", true)};
  spec.vocabulary = size_field(config, "vocab_size");
  spec.max_positions = size_field(config, "max_position_embeddings", 2048);
  spec.position_offset = 2;
  spec.norm_epsilon = 1e-5F;
  spec.centred_norms = true;
  spec.tied = config.get("tie_word_embeddings", true);
  spec.padding_token = config.get("pad_token_id", config.object().contains("pad_token_id") ? -1 : 1);

  const int64_t positions = spec.max_positions + spec.position_offset;
  spec.table.push_back({Role::embedding, Kind::embedding, {{"model.decoder.embed_tokens", spec.vocabulary}}, embedded});
  spec.table.push_back({Role::positions, Kind::embedding, {{"model.decoder.embed_positions", positions}}, hidden});
  if (embedded != hidden) {
    spec.table.push_back({Role::project_in, Kind::linear, {{"model.decoder.project_in", hidden}}, embedded});
    spec.table.push_back({Role::project_out, Kind::linear, {{"model.decoder.project_out", embedded}}, hidden});
  }
  for (int64_t i = 0; i < size_field(config, "num_hidden_layers"); ++i) {
    add_layer(spec, layer, "model.decoder.layers.",
              {
                  {Role::attention_norm, Kind::norm, {{"self_attn_layer_norm"}}, hidden, true},
                  {Role::qkv, Kind::linear, qkv_slices(layer.heads), hidden, bias},
                  {Role::attention_out, Kind::linear, {{"self_attn.out_proj", hidden}}, layer.heads.query_cols(), bias},
                  {Role::mlp_norm, Kind::norm, {{"final_layer_norm"}}, hidden, true},
                  {Role::mlp_in, Kind::linear, {{"fc1", inner}}, hidden, bias},
                  {Role::mlp_out, Kind::linear, {{"fc2", hidden}}, inner, bias},
              });
  }
  if (layer.norm_first && !config.is_on("_remove_final_layer_norm")) {
    spec.table.push_back({Role::final_norm, Kind::norm, {{"model.decoder.final_layer_norm"}}, hidden, true});
  }
  spec.table.push_back({Role::head, Kind::linear, {{"lm_head", spec.vocabulary}}, embedded});
}

struct Family {
  const char* model_type;
  const char* class_prefix;
  void (*describe)(const JsonFile&, ModelSpec&);
};

constexpr Family kFamilies[] = {
    {"llama", "Llama", llama}, {"mistral", "Mistral", mistral}, {"opt", "OPT", opt},
    {"qwen2", "Qwen2", qwen2}, {"qwen3", "Qwen3", qwen3},
};

void replace_head_with_score(const JsonFile& config, ModelSpec& spec) {
  const size_t labels = config.has("id2label") ? config.object()["id2label"].size() : config.get("num_labels", 2);
  require(labels == 1, config.origin(), " has ", labels, " labels, but a reward model must give one value.");
  spec.table.back().slices = {{"score", 1}};
  spec.tied = false;
}

}  // namespace

void describe_family(const JsonFile& config, Task task, ModelSpec& spec) {
  const auto architectures = config.get<std::vector<std::string>>("architectures", {});
  std::vector<std::string> known;
  for (const Family& family : kFamilies) {
    known.emplace_back(family.model_type);
    if (config.get<std::string>("model_type") != family.model_type) continue;
    const std::string wanted =
        concat(family.class_prefix, task == Task::reward ? "ForSequenceClassification" : "ForCausalLM");
    // Early Llama files spell it LLaMAForCausalLM.
    if (!architectures.empty() && strcasecmp(architectures[0].c_str(), wanted.c_str()) != 0) {
      config.refuse("architectures",
                    concat(task == Task::reward ? "a reward model" : "a model to train or generate with",
                           " of this model_type must be a ", wanted));
    }
    family.describe(config, spec);
    if (task == Task::reward) replace_head_with_score(config, spec);
    return;
  }
  config.refuse("model_type", concat(architectures.empty() ? "" : architectures[0] + " is not built. ",
                                     "The families are: ", join(known)));
}

}  // namespace onefit
