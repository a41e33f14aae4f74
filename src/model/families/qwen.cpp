#include <algorithm>

#include "model/families/llama.h"

namespace onefit {
namespace {

void qwen(SpecBuilder& builder, LlamaVariant variant) {
  if (builder.config.is_on("use_sliding_window"))
    variant.windowed = [first = builder.config.get("max_window_layers", 28)](int64_t layer) { return layer >= first; };
  builder.add_rope(llama_like(builder, variant));
}

void qwen2(SpecBuilder& builder) { qwen(builder, {.qkv_bias = true}); }

void qwen3(SpecBuilder& builder) {
  LlamaVariant variant = LlamaVariant::with_biases(builder.config);
  variant.qk_norm = true;
  qwen(builder, variant);
}

void qwen3_moe(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  MixtureSpec& mixture = builder.spec.mixture;
  builder.read_mixture(config.has("num_local_experts") ? "num_local_experts" : "num_experts", "num_experts_per_tok");
  mixture.is_saved_per_expert = mixture.has_module_names = true;
  const ExpertBlock::Options experts{.router = "mlp.gate",
                                     .experts = "mlp.experts",
                                     .width = size_field(config, "moe_intermediate_size"),
                                     .activation = expert_activation_field(config, "hidden_act"),
                                     .renormalize = config.is_on("norm_topk_prob")};
  const auto dense_layers = config.get<std::vector<int64_t>>("mlp_only_layers", {});
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.qk_norm = true;
  if (config.is_on("use_sliding_window")) variant.windowed = every_layer;
  variant.reads_layer_types = false;
  variant.experts = [&](const TableWriter& writer) -> std::optional<ExpertBlock> {
    if (std::ranges::count(dense_layers, writer.layer) > 0) return {};
    if ((writer.layer + 1) % size_field(config, "decoder_sparse_step") != 0) return {};
    return ExpertBlock::add(writer, mixture, experts);
  };
  builder.add_rope(llama_like(builder, variant));
  builder.spec.default_targets = {};
}

}  // namespace

extern const Family kQwen2{
    "qwen2", "Qwen2", qwen2,
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096})"};

extern const Family kQwen3{
    "qwen3", "Qwen3", qwen3,
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
        "head_dim": 128})"};

extern const Family kQwen3Moe{
    "qwen3_moe", "Qwen3Moe", qwen3_moe,
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096,
        "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_local_experts": null,
        "num_experts_per_tok": 8, "decoder_sparse_step": 1, "router_aux_loss_coef": 0.001})"};

// Text has the same position on all three axes of M-RoPE, which is then plain RoPE.
extern const Family kQwen3VlText{
    "qwen3_vl_text", "Qwen3VLText", qwen3,
    R"({"hidden_act": "silu", "max_position_embeddings": 128000, "num_key_value_heads": 32, "head_dim": 128,
        "rope_theta": 500000})"};

extern const Wrapper kQwen3Vl{"qwen3_vl", "Qwen3VL", {&kQwen3VlText}};

}  // namespace onefit
