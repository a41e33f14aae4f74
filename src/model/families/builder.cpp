#include "model/families/builder.h"

#include <algorithm>
#include <map>

namespace onefit {

int64_t size_field(const JsonFile& config, const std::string& key, int64_t most) {
  const auto value = config.get<int64_t>(key);
  if (value < 1 || value > most) config.refuse(key, concat("it must be from 1 to ", most));
  return value;
}

float positive_field(const JsonFile& config, const std::string& key) {
  if (config.get(key, 1.F) <= 0) config.refuse(key, "it must be above 0");
  return config.get(key, 0.F);
}

Activation activation_field(const JsonFile& config, const std::string& key) {
  static const std::map<std::string, Activation> known{{"silu", Activation::silu},
                                                       {"swish", Activation::silu},
                                                       {"relu", Activation::relu},
                                                       {"gelu", Activation::gelu},
                                                       {"gelu_new", Activation::gelu_tanh},
                                                       {"gelu_fast", Activation::gelu_tanh},
                                                       {"gelu_pytorch_tanh", Activation::gelu_tanh}};
  const auto found = known.find(config.get<std::string>(key));
  if (found == known.end()) config.refuse(key, "only silu, relu and gelu are built");
  return found->second;
}

ExpertActivation expert_activation_field(const JsonFile& config, const std::string& key) {
  const Activation function = activation_field(config, key);
  if (!has_fused_glu(function)) config.refuse(key, "experts are built with silu and gelu_pytorch_tanh");
  return function == Activation::silu ? ExpertActivation::swiglu : ExpertActivation::geglu;
}

Heads heads_of(const JsonFile& config, int64_t hidden, const std::string& count_key) {
  const int64_t query = size_field(config, count_key, 4096);
  const auto field_or = [&config](const char* key, int64_t fallback) {
    return static_cast<int>(config.has(key) ? size_field(config, key) : fallback);
  };
  const Heads heads{static_cast<int>(query), field_or("num_key_value_heads", query),
                    field_or("head_dim", hidden / query)};
  if (heads.query % heads.kv != 0) config.refuse("num_key_value_heads", concat("it must divide ", count_key));
  require(heads.dim > 0 && heads.dim % 2 == 0 && heads.dim <= kMaxHeadDim, config.origin(), ": head_dim is ", heads.dim,
          "; it must be even and from 2 to ", kMaxHeadDim, ".");
  return heads;
}

void SpecBuilder::begin(const std::string& embedding, int64_t hidden_size, int64_t embedding_size,
                        const std::string& positions_key) {
  spec.hidden_size = hidden_size;
  spec.vocabulary = size_field(config, "vocab_size", kMaxTokens);
  spec.max_positions = size_field(config, positions_key, kMaxTokens);
  spec.tied = config.is_on("tie_word_embeddings");
  spec.lookup.padding_token = config.get("pad_token_id", -1);
  writer().add({.kind = ModuleKind::embedding,
                .slices = {{embedding, spec.vocabulary}},
                .cols = embedding_size,
                .row_multiple = kVocabularyStep});
}

void SpecBuilder::read_mixture(const char* count_key, const char* top_k_key) {
  MixtureSpec& mixture = spec.mixture;
  mixture.experts = size_field(config, count_key, kMaxExperts);
  mixture.top_k = size_field(config, top_k_key, std::min<int64_t>(kMaxTopK, mixture.experts));
  mixture.aux_loss_coef = config.find<double>("router_aux_loss_coef");
}

TableWriter SpecBuilder::layer_writer(const std::string& prefix) {
  const auto layer = static_cast<int>(spec.layers.size());
  return {spec.table, concat(prefix, layer, "."), spec.hidden_size, norm, layer};
}

void SpecBuilder::add_layer(Layer layer) {
  size_t index = spec.layers.empty() ? 0 : spec.layers.back().back().index + 1;
  for (Sublayer& sublayer : layer) sublayer.index = index++;
  spec.layers.push_back(std::move(layer));
}

void SpecBuilder::end(const std::string& final_norm) {
  if (!final_norm.empty()) spec.final_norm = writer().add_norm(final_norm);
  const ModuleId head = writer().add_linear({{"lm_head", spec.vocabulary}}, spec.embedding().cols);
  spec.table[head].row_multiple = kVocabularyStep;
  for (const std::optional<ModuleId>& id : {spec.final_norm, spec.project_out, std::optional(head)}) {
    if (id) spec.table[*id].follows_layers = true;
  }
}

void SpecBuilder::add_rope(Json parameters, int head_dim) {
  const JsonFile rope(concat(config.origin(), ": RoPE"), std::move(parameters));
  const RopeTable& table =
      spec.rope_tables.emplace_back(make_rope_table(rope, head_dim, spec.max_positions, max_model_len));
  spec.max_positions = table.max_positions;
  if (!table.note.empty()) spec.notes.push_back(table.note);
}

void SpecBuilder::add_rope(int head_dim) {
  const Json rope = rope_parameters(config);
  // transformers' own code for these families rotates whole heads, whatever the config says.
  if (rope.value("partial_rotary_factor", Json(1)) != 1)
    fail(config.origin(), ": partial_rotary_factor must be 1 in this family.");
  add_rope(rope, head_dim);
}

void SpecBuilder::add_rope_of(const char* layer_type, double theta, const Json::object_t& scaling, int head_dim) {
  const JsonFile by_type(config.origin() + ": rope_parameters", config.get<Json::object_t>("rope_parameters", {}));
  for (const auto& [key, value] : by_type.object().items()) {
    if (!value.is_object() && !value.is_null())
      config.refuse("rope_parameters", "in this family its fields must be under full_attention or sliding_attention");
  }
  if (scaling.contains("type") && !scaling.contains("rope_type"))
    config.refuse("rope_scaling", "in this family transformers ignores its type, so rename that to rope_type");
  Json rope{{"rope_theta", theta}};
  if (const char* key = "partial_rotary_factor"; config.has(key)) rope[key] = config.object()[key];
  rope.update(by_type.get<Json::object_t>(layer_type, {}));
  rope.update(scaling);
  if (rope.value("truncate", Json(true)) != true)
    fail(config.origin(), ": YaRN's truncate must be true in this family, since transformers ignores it.");
  if (rope.value("partial_rotary_factor", Json(1)) != 1 && rope.value("rope_type", Json()) != "proportional")
    fail(config.origin(), ": partial_rotary_factor must be 1 in this family, unless RoPE is proportional.");
  add_rope(rope_parameters({config.origin(), {{"rope_parameters", rope}}}), head_dim);
}

}  // namespace onefit
