#include "model/families/llama.h"

namespace onefit {
namespace {

/// Granite multiplies each branch by `residual_multiplier`. Here the stream is held divided by that instead, which
/// costs nothing: only norms read it, and they feel it only through their epsilon.
void granite(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  const auto multiplier = [&config](const char* key) { return config.has(key) ? positive_field(config, key) : 1; };
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.mlp_bias = config.is_on("mlp_bias");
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

}  // namespace

extern const Family kGranite{
    .model_type = "granite",
    .class_prefix = "Granite",
    .describe = granite,
    .defaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "embedding_multiplier": 1,
        "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1})",
    .reward_class = nullptr};

}  // namespace onefit
