#include "model/families/llama.h"

namespace onefit {
namespace {

void add_layer(SpecBuilder& builder, const LlamaVariant& variant, const Heads& heads) {
  const JsonFile& config = builder.config;
  SelfAttention::Options attention_options{.qkv_bias = variant.qkv_bias, .out_bias = variant.out_bias};
  if (variant.joined_qkv) attention_options.qkv = {"self_attn.qkv_proj"};
  const Mlp::Options mlp_options{.in = variant.mlp_in,
                                 .out = variant.mlp_out,
                                 .width = size_field(config, variant.width_key),
                                 .activation = activation_field(config, variant.activation_key),
                                 .bias = variant.mlp_bias};

  const TableWriter writer = builder.layer_writer(builder.prefix + "layers.");
  const auto input_norm = [&](const char* name) {
    return variant.input_norms ? std::optional(writer.add_norm(name)) : std::nullopt;
  };
  const auto attention_norm = input_norm("input_layernorm");
  SelfAttention attention = SelfAttention::add(writer, heads, attention_options);
  const auto mlp_norm = input_norm(variant.output_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm");
  const std::optional<ExpertBlock> experts = variant.experts ? variant.experts(writer) : std::nullopt;
  const SublayerKind mlp = experts ? SublayerKind(*experts) : Mlp::add(writer, mlp_options);
  if (variant.sinks) attention.sinks = writer.add_parameter("self_attn.sinks", heads.query);
  if (variant.qk_norm)
    attention.add_qk_norm(writer, "self_attn.q_norm", "self_attn.k_norm", variant.qk_norm_across_heads);
  attention.rope_table = 0;
  if (variant.adjust) variant.adjust(writer.layer, attention);
  Layer layer{{attention, attention_norm}, {mlp, mlp_norm}};
  if (variant.output_norms) {
    layer[0].out_norm = writer.add_norm("post_attention_layernorm");
    layer[1].out_norm = writer.add_norm("post_feedforward_layernorm");
  }
  builder.add_layer(std::move(layer));
}

void llama(SpecBuilder& builder) {
  LlamaVariant variant = LlamaVariant::with_biases(builder.config);
  variant.mlp_bias = builder.config.is_on("mlp_bias");
  builder.add_rope(llama_like(builder, variant));
}

}  // namespace

LlamaVariant LlamaVariant::with_biases(const JsonFile& config) {
  const bool bias = config.is_on("attention_bias");
  return {.qkv_bias = bias, .out_bias = bias};
}

bool LlamaVariant::is_sliding(const JsonFile& config, int64_t layer) const {
  if (!windowed) return false;
  if (!config.has("layer_types")) return windowed(layer);
  const auto types = config.get<std::vector<std::string>>("layer_types");
  if (layer >= std::ssize(types) || (types[layer] != "full_attention" && types[layer] != "sliding_attention"))
    config.refuse("layer_types", "each layer must be full_attention or sliding_attention");
  const bool slides = types[layer] == "sliding_attention";
  if (!reads_layer_types && slides != windowed(layer) && config.is_on("sliding_window"))
    config.refuse("layer_types", "in this family every layer has the sliding window");
  return slides;
}

int llama_like(SpecBuilder& builder, const LlamaVariant& variant) {
  const JsonFile& config = builder.config;
  const int64_t hidden = size_field(config, "hidden_size");
  Heads heads = heads_of(config, hidden);
  builder.norm.epsilon = config.get("rms_norm_eps", 1e-6F);
  builder.begin(builder.prefix + "embed_tokens", hidden, hidden);
  for (int64_t layer = 0; layer < size_field(config, "num_hidden_layers", kMaxLayers); ++layer) {
    const bool windowed = variant.is_sliding(config, layer) && config.is_on("sliding_window");
    heads.window = windowed ? static_cast<int>(size_field(config, "sliding_window", kMaxTokens)) : 0;
    add_layer(builder, variant, heads);
  }
  builder.end(builder.prefix + "norm");
  return heads.dim;
}

extern const Family kLlama{"llama", "Llama", llama, R"({"hidden_act": "silu", "max_position_embeddings": 2048})"};

}  // namespace onefit
