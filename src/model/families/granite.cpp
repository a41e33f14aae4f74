#include <algorithm>

#include "model/families/llama.h"

namespace onefit {
namespace {

/// Granite multiplies each branch by `residual_multiplier`. Here the stream is held divided by that instead, which
/// costs nothing: only norms read it, and they feel it only through their epsilon.
void granite_with(SpecBuilder& builder, LlamaVariant variant) {
  const JsonFile& config = builder.config;
  const auto multiplier = [&config](const char* key) { return config.has(key) ? positive_field(config, key) : 1; };
  variant.adjust = [&](int64_t /*layer*/, SelfAttention& attention) {
    attention.heads.query_scale = multiplier("attention_multiplier");
  };
  builder.add_rope(llama_like(builder, variant));

  ModelSpec& spec = builder.spec;
  const float residual = multiplier("residual_multiplier");
  spec.lookup.multiplier = multiplier("embedding_multiplier") / residual;
  for (ModuleSpec& module : spec.table) module.norm.epsilon /= residual * residual;
  spec.table[spec.final_norm.value()].norm.output_scale = 1 / multiplier("logits_scaling");
}

void granite(SpecBuilder& builder) {
  LlamaVariant variant = LlamaVariant::with_biases(builder.config);
  variant.mlp_bias = builder.config.is_on("mlp_bias");
  granite_with(builder, variant);
}

/// The dense models of Granite 4.0 are stored as hybrids with no Mamba layers and no experts.
void granite4(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  const auto types = config.get<std::vector<std::string>>("layer_types", {});
  const auto attends = [](const std::string& type) { return type == "attention" || type == "full_attention"; };
  if (std::ssize(types) < size_field(config, "num_hidden_layers", kMaxLayers) || !std::ranges::all_of(types, attends))
    config.refuse("layer_types", "each layer must be attention, since Mamba is not built");
  if (config.is_on("num_local_experts"))
    config.refuse("num_local_experts", "only this family's dense models are built");
  if (config.get<std::string>("position_embedding_type", "") != "rope")
    config.refuse("position_embedding_type", "it must be rope");
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.width_key = "shared_intermediate_size";
  variant.mlp_in = {"shared_mlp.input_linear"};
  variant.mlp_out = "shared_mlp.output_linear";
  granite_with(builder, variant);
}

void granite_moe(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  builder.read_mixture("num_local_experts", "num_experts_per_tok");
  const ExpertBlock::Options experts{.router = "block_sparse_moe.router",
                                     .experts = "block_sparse_moe.experts",
                                     .width = size_field(config, "intermediate_size"),
                                     .activation = expert_activation_field(config, "hidden_act")};
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.experts = [&](const TableWriter& writer) { return ExpertBlock::add(writer, builder.spec.mixture, experts); };
  granite_with(builder, variant);
  builder.spec.default_targets = {};
}

}  // namespace

extern const Family kGranite{
    .model_type = "granite",
    .class_prefix = "Granite",
    .describe = granite,
    .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "embedding_multiplier": 1,
        "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})",
    .reward_class = nullptr};

extern const Family kGranite4{
    .model_type = "granitemoehybrid",
    .class_prefix = "GraniteMoeHybrid",
    .describe = granite4,
    .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "embedding_multiplier": 1,
        "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1, "num_local_experts": 8,
        "shared_intermediate_size": 1024})",
    .reward_class = nullptr};

extern const Family kGraniteMoe{
    .model_type = "granitemoe",
    .class_prefix = "GraniteMoe",
    .describe = granite_moe,
    .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "embedding_multiplier": 1,
        "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1, "num_local_experts": 8,
        "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001})",
    .reward_class = nullptr};

}  // namespace onefit
