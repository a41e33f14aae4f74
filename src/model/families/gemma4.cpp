#include <algorithm>
#include <cmath>
#include <map>

#include "model/families/llama.h"

namespace onefit {
namespace {

/// The layers of one of the two kinds, sliding and full.
struct LayerType {
  Heads heads;
  size_t rope_table = 0;
  std::optional<size_t> last_with_kv{};  ///< A layer.
};

/// What the config says of this layer alone, in either of its two forms.
Json::object_t overrides_of(const JsonFile& config, int64_t layer, bool is_sliding) {
  if (!config.has("per_layer_config")) {
    if (is_sliding) return {};
    Json::object_t own{{"head_dim", size_field(config, "global_head_dim")}};
    if (config.is_on("attention_k_eq_v") && config.has("num_global_key_value_heads"))
      own["num_key_value_heads"] = size_field(config, "num_global_key_value_heads");
    return own;
  }
  for (const auto& [key, own] : config.get<std::map<std::string, Json::object_t>>("per_layer_config")) {
    // Keys are padded with zeros.
    if (key.empty() || key.substr(std::min(key.find_first_not_of('0'), key.size() - 1)) != std::to_string(layer))
      continue;
    if (own.size() != own.count("head_dim") + own.count("num_key_value_heads"))
      config.refuse("per_layer_config", "only head_dim and num_key_value_heads may differ between layers");
    return own;
  }
  return {};
}

Heads layer_heads(const JsonFile& config, int64_t layer, bool is_sliding) {
  Json fields = config.object();
  fields.update(overrides_of(config, layer, is_sliding));
  Heads heads = heads_of({config.origin(), fields}, size_field(config, "hidden_size"));
  heads.query_scale = 1;
  if (is_sliding) heads.window = static_cast<int>(size_field(config, "sliding_window", kMaxTokens));
  return heads;
}

class Gemma4Layers {
 public:
  Gemma4Layers(SpecBuilder& builder, int64_t input_width)
      : builder_(builder),
        config_(builder.config),
        input_width_(input_width),
        count_(size_field(config_, "num_hidden_layers", kMaxLayers)),
        first_shared_(count_ -
                      (config_.is_on("num_kv_shared_layers") ? size_field(config_, "num_kv_shared_layers") : 0)) {}

  int64_t count() const { return count_; }

  void add_next() {
    const TableWriter writer = builder_.layer_writer(builder_.prefix + "layers.");
    const Activation activation = activation_field(config_, "hidden_activation");
    const bool is_wide = writer.layer >= first_shared_ && config_.is_on("use_double_wide_mlp");
    const Mlp::Options mlp{.in = {"mlp.gate_proj", "mlp.up_proj"},
                           .out = "mlp.down_proj",
                           .width = (is_wide ? 2 : 1) * size_field(config_, "intermediate_size"),
                           .activation = activation};
    Layer layer;
    layer.push_back({.kind = add_attention(writer),
                     .norm = writer.add_norm("input_layernorm"),
                     .out_norm = writer.add_norm("post_attention_layernorm")});
    layer.push_back({.kind = add_mlp(writer, mlp),
                     .norm = writer.add_norm("pre_feedforward_layernorm"),
                     .out_norm = writer.add_norm("post_feedforward_layernorm")});
    if (input_width_ > 0) {
      layer.push_back({.kind = PerLayerInput::add(writer, input_width_, activation),
                       .out_norm = writer.add_norm("post_per_layer_input_norm")});
    }
    layer.back().factor = writer.add_buffer("layer_scalar", 1);
    builder_.add_layer(std::move(layer));
  }

 private:
  /// As in transformers, the last layer is full whatever layer_types says.
  bool is_sliding(int64_t layer) const {
    const LlamaVariant usual{.windowed = [](int64_t each) { return (each + 1) % 6 != 0; }};
    return usual.is_sliding(config_, layer) && layer + 1 < count_;
  }

  LayerType& type_of_layer(int64_t layer) {
    const bool slides = is_sliding(layer);
    const Heads heads = layer_heads(config_, layer, slides);
    const auto [place, is_new] = types_.try_emplace(slides, LayerType{heads, builder_.spec.rope_tables.size()});
    if (heads.dim != place->second.heads.dim || heads.kv != place->second.heads.kv)
      config_.refuse("per_layer_config", "layers of one type must have the same heads");
    if (!is_new) return place->second;
    const char* name = slides ? "sliding_attention" : "full_attention";
    if (!config_.get<Json::object_t>("rope_parameters").contains(name))
      config_.refuse("rope_parameters", concat("it must have ", name));
    builder_.add_rope_of(name, slides ? 1e4 : 1e6, {}, heads.dim);
    return place->second;
  }

  SublayerKind add_mlp(const TableWriter& writer, const Mlp::Options& options) {
    const Mlp mlp = Mlp::add(writer, options);
    if (!config_.is_on("enable_moe_block")) return mlp;
    MixtureSpec& mixture = builder_.spec.mixture;
    ExpertBlock block = ExpertBlock::add(writer, mixture,
                                         {.router = "router.proj",
                                          .experts = "experts",
                                          .width = size_field(config_, "moe_intermediate_size"),
                                          .activation = expert_activation_field(config_, "hidden_activation"),
                                          .router_is_linear = true});
    const ExpertBlock::DenseBranch& dense = block.dense.emplace(
        ExpertBlock::DenseBranch{.mlp = mlp,
                                 .mlp_out_norm = writer.add_norm("post_feedforward_layernorm_1"),
                                 .router_norm = writer.add_norm("router.scale"),
                                 .in_norm = writer.add_norm("pre_feedforward_layernorm_2"),
                                 .out_norm = writer.add_norm("post_feedforward_layernorm_2"),
                                 .expert_scales = writer.add_norm("router.per_expert_scale", mixture.experts)});
    writer.table[dense.router_norm].is_bare = writer.table[dense.expert_scales].is_bare = true;
    writer.table[dense.router_norm].norm.output_scale = 1 / std::sqrt(static_cast<float>(writer.hidden_size));
    return block;
  }

  SelfAttention add_attention(const TableWriter& writer) {
    LayerType& type = type_of_layer(writer.layer);
    const bool bias = config_.is_on("attention_bias");
    SelfAttention::Options options{.qkv_bias = bias, .out_bias = bias};
    if (writer.layer < first_shared_) {
      type.last_with_kv = writer.layer;
      if (type.heads.window == 0 && config_.is_on("attention_k_eq_v")) options.qkv.pop_back();
    } else {
      if (!type.last_with_kv)
        config_.refuse("num_kv_shared_layers", "each needs an earlier layer of its type that does not share");
      Sublayer& source = builder_.spec.layers[*type.last_with_kv].front();
      std::get<SelfAttention>(source.kind).exports_kv = true;
      options.kv_source = source.index;
      for (const char* name : {"k_proj", "v_proj", "k_norm"})
        builder_.spec.unused_modules.push_back(concat("layers.", writer.layer, ".self_attn.", name));
    }
    SelfAttention attention = SelfAttention::add(writer, type.heads, options);
    attention.add_qk_norm(writer, "self_attn.q_norm", "self_attn.k_norm");
    // The scores have no scale but the gains. With gains of one, attention would be so sharp that gradients explode.
    writer.table[*attention.query_norm].norm.dummy_gain = 1 / std::sqrt(static_cast<float>(type.heads.dim));
    attention.norms_values = true;
    attention.rope_table = type.rope_table;
    return attention;
  }

  SpecBuilder& builder_;
  const JsonFile& config_;
  int64_t input_width_, count_, first_shared_;
  std::map<bool, LayerType> types_;  // by whether they slide
};

/// `input_width` is that of the per-layer inputs, or zero.
void gemma4_with(SpecBuilder& builder, int64_t input_width) {
  const JsonFile& config = builder.config;
  ModelSpec& spec = builder.spec;
  if (config.is_on("enable_moe_block")) {
    if (config.is_on("num_kv_shared_layers"))
      config.refuse("enable_moe_block", "it does not go with shared keys and values");
    builder.read_mixture("num_experts", "top_k_experts");
    spec.mixture.aux_loss_coef.reset();
  }
  if (config.get<std::string>("use_bidirectional_attention", "vision") != "vision")
    config.refuse("use_bidirectional_attention", "attention over text is always causal");
  if (config.is_on("rope_scaling"))
    config.refuse("rope_scaling", "this family has rope_parameters for each layer type");
  const int64_t hidden = size_field(config, "hidden_size");
  builder.norm.epsilon = config.get("rms_norm_eps", 1e-6F);
  spec.fp16_headroom = {.stream = 64, .mlp = 16};  // as for Gemma 3
  spec.lookup.scale = std::sqrt(static_cast<float>(hidden));
  spec.logit_cap = positive_field(config, "final_logit_softcapping");
  builder.begin(builder.prefix + "embed_tokens", hidden, hidden);

  Gemma4Layers layers(builder, input_width);
  if (input_width > 0) {
    const int64_t vocabulary = size_field(config, "vocab_size_per_layer_input", kMaxTokens);
    if (vocabulary < spec.vocabulary) config.refuse("vocab_size_per_layer_input", "it must be at least vocab_size");
    TableWriter writer = builder.writer();
    writer.prefix = builder.prefix;
    spec.per_layer = PerLayerEmbedding::add(writer, vocabulary, layers.count(), input_width, spec.lookup.padding_token);
  }
  for (int64_t layer = 0; layer < layers.count(); ++layer) layers.add_next();
  builder.end(builder.prefix + "norm");
}

void gemma4(SpecBuilder& builder) {
  const char* key = "hidden_size_per_layer_input";
  gemma4_with(builder, builder.config.is_on(key) ? size_field(builder.config, key, 4096) : 0);
}

void gemma4_unified(SpecBuilder& builder) { gemma4_with(builder, 0); }

constexpr const char* kGemma4Defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
    "max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256, "pad_token_id": 0,
    "vocab_size_per_layer_input": 262144, "final_logit_softcapping": null, "use_bidirectional_attention": null,
    "per_layer_config": null, "num_experts": null, "rope_parameters": {"sliding_attention": {},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";

Json with_unified_defaults(const JsonFile& config) {
  Json fields{{"max_position_embeddings", 262144}, {"sliding_window", 1024}};
  fields.update(config.object());
  return fields;
}

}  // namespace

extern const Family kGemma4Text{.model_type = "gemma4_text",
                                .class_prefix = "Gemma4",
                                .describe = gemma4,
                                .defaults = kGemma4Defaults,
                                .reward_class = nullptr};

extern const Family kGemma4UnifiedText{.model_type = "gemma4_unified_text",
                                       .class_prefix = "Gemma4Unified",
                                       .describe = gemma4_unified,
                                       .defaults = kGemma4Defaults,
                                       .reward_class = nullptr,
                                       .rewrite = with_unified_defaults};

extern const Wrapper kGemma4{"gemma4", "Gemma4", {&kGemma4Text}};
extern const Wrapper kGemma4Unified{"gemma4_unified", "Gemma4Unified", {&kGemma4UnifiedText}};

}  // namespace onefit
