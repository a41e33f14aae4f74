#include <algorithm>
#include <functional>

#include "model/families/builder.h"

namespace onefit {
namespace {

/// For each layer, whether it has attention and not Gated DeltaNet.
std::vector<bool> full_attention_layers(const JsonFile& config) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  std::vector<bool> attends;
  for (int64_t layer = 0; layer < size_field(config, "num_hidden_layers", kMaxLayers); ++layer) {
    if (!types) {
      attends.push_back((layer + 1) % size_field(config, "full_attention_interval") == 0);
      continue;
    }
    const std::string type = layer < std::ssize(*types) ? (*types)[layer] : "";
    if (type != "full_attention" && type != "linear_attention")
      config.refuse("layer_types", "each layer must be full_attention or linear_attention");
    attends.push_back(type == "full_attention");
  }
  if (std::ranges::count(attends, true) == 0)
    config.refuse(types ? "layer_types" : "full_attention_interval", "at least one layer must have full attention");
  return attends;
}

DeltaHeads delta_heads_of(const JsonFile& config, int64_t layers) {
  const auto field = [&config](const char* key, int64_t most) {
    return static_cast<int>(size_field(config, key, most));
  };
  const DeltaHeads heads{.key = field("linear_num_key_heads", 512),
                         .value = field("linear_num_value_heads", 512),
                         .key_dim = field("linear_key_head_dim", 512),
                         .value_dim = field("linear_value_head_dim", 512),
                         .taps = field("linear_conv_kernel_dim", 64)};
  if (heads.value % heads.key != 0) config.refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  if (layers * (heads.state_floats() + heads.tail_elements()) * size_of(DType::f32) > 2 * kGiB)
    config.refuse("linear_num_value_heads", "a sequence's recurrent state must be within 2 GiB");
  return heads;
}

/// transformers reads only the first of these, but other engines and forks read the rest.
void refuse_other_gates(const JsonFile& config) {
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    if (const auto name = config.get<std::string>(key, "silu"); name != "silu" && name != "swish")
      config.refuse(key, "Gated DeltaNet is built with silu alone");
  }
  if (!config.get("attn_output_gate", true)) config.refuse("attn_output_gate", "this family's attention is gated");
  if (config.is_on("linear_allow_neg_eigval"))
    config.refuse("linear_allow_neg_eigval", "Gated DeltaNet is built with beta below 1");
}

SublayerKind add_gated_attention(const TableWriter& writer, const Heads& heads, bool bias) {
  SelfAttention attention = SelfAttention::add(writer, heads, {.qkv_bias = bias, .out_bias = bias, .gated = true});
  attention.add_qk_norm(writer, "self_attn.q_norm", "self_attn.k_norm");
  attention.rope_table = 0;
  return attention;
}

void qwen3_5_with(SpecBuilder& builder, const std::function<SublayerKind(const TableWriter&)>& add_mlp) {
  const JsonFile& config = builder.config;
  refuse_other_gates(config);
  const int64_t hidden = size_field(config, "hidden_size");
  const std::vector<bool> layers = full_attention_layers(config);
  const Heads heads = heads_of(config, hidden);
  const DeltaHeads delta_heads = delta_heads_of(config, std::ssize(layers));

  builder.norm = {.epsilon = config.get("rms_norm_eps", 1e-6F), .gain_offset = 1};
  builder.begin(builder.prefix + "embed_tokens", hidden, hidden);
  for (const bool attends : layers) {
    const TableWriter writer = builder.layer_writer(builder.prefix + "layers.");
    const ModuleId mixer_norm = writer.add_norm("input_layernorm");
    const SublayerKind mixer = attends ? add_gated_attention(writer, heads, config.is_on("attention_bias"))
                                       : DeltaNetMixer::add(writer, delta_heads, "linear_attn.");
    const ModuleId mlp_norm = writer.add_norm("post_attention_layernorm");
    builder.add_layer({{mixer, mixer_norm}, {add_mlp(writer), mlp_norm}});
  }
  builder.end(builder.prefix + "norm");
  // Text has the same position on all three axes of M-RoPE, which is then plain RoPE.
  builder.add_rope(rope_parameters(config), heads.dim);
  builder.spec.default_targets = {};
}

Mlp::Options mlp_options(const std::string& prefix, int64_t width) {
  return {.in = {prefix + "gate_proj", prefix + "up_proj"}, .out = prefix + "down_proj", .width = width};
}

void qwen3_5(SpecBuilder& builder) {
  const Mlp::Options mlp = mlp_options("mlp.", size_field(builder.config, "intermediate_size"));
  qwen3_5_with(builder, [&mlp](const TableWriter& writer) { return Mlp::add(writer, mlp); });
}

void qwen3_5_moe(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  if (!config.get("norm_topk_prob", true)) config.refuse("norm_topk_prob", "this family's router always renormalises");
  if (config.is_on("mlp_only_layers")) config.refuse("mlp_only_layers", "all of this family's layers have experts");
  builder.read_mixture("num_experts", "num_experts_per_tok");
  const ExpertBlock::Options experts{
      .router = "mlp.gate", .experts = "mlp.experts", .width = size_field(config, "moe_intermediate_size")};
  const Mlp::Options shared = mlp_options("mlp.shared_expert.", size_field(config, "shared_expert_intermediate_size"));
  qwen3_5_with(builder, [&](const TableWriter& writer) {
    ExpertBlock block = ExpertBlock::add(writer, builder.spec.mixture, experts);
    block.add_shared_expert(writer, shared, "mlp.shared_expert_gate");
    return block;
  });
}

}  // namespace

extern const Family kQwen35Text{
    .model_type = "qwen3_5_text",
    .class_prefix = "Qwen3_5",
    .describe = qwen3_5,
    .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32})",
    .reward_class = "TextForSequenceClassification"};

extern const Wrapper kQwen35{.model_type = "qwen3_5",
                             .class_prefix = "Qwen3_5",
                             .text_families = {&kQwen35Text},
                             .reward_class = "ForSequenceClassification"};

extern const Family kQwen35MoeText{
    .model_type = "qwen3_5_moe_text",
    .class_prefix = "Qwen3_5Moe",
    .describe = qwen3_5_moe,
    .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
        "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "router_aux_loss_coef": 0.001})",
    .reward_class = nullptr};

extern const Wrapper kQwen35Moe{"qwen3_5_moe", "Qwen3_5Moe", {&kQwen35MoeText}};

}  // namespace onefit
