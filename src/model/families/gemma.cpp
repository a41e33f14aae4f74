#include <cmath>

#include "model/families/llama.h"

namespace onefit {
namespace {

/// Of each run of `period` layers, all but the last have the sliding window.
LlamaVariant gemma_variant(SpecBuilder& builder, int64_t period) {
  const JsonFile& config = builder.config;
  builder.norm.gain_offset = 1;
  builder.spec.fp16_headroom = {.stream = 64, .mlp = 16};  // Gemma 3's stream is known to reach 800,000
  builder.spec.lookup.scale = std::sqrt(static_cast<float>(size_field(config, "hidden_size")));
  builder.spec.logit_cap = positive_field(config, "final_logit_softcapping");
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.output_norms = true;
  variant.activation_key = "hidden_activation";
  variant.windowed = [period](int64_t layer) { return (layer + 1) % period != 0; };
  return variant;
}

void scale_scores(const JsonFile& config, Heads& heads) {
  heads.query_scale = 1 / std::sqrt(static_cast<float>(size_field(config, "query_pre_attn_scalar")));
  heads.score_cap = positive_field(config, "attn_logit_softcapping");
}

void gemma2(SpecBuilder& builder) {
  LlamaVariant variant = gemma_variant(builder, 2);
  variant.adjust = [&](int64_t /*layer*/, SelfAttention& attention) { scale_scores(builder.config, attention.heads); };
  builder.add_rope(llama_like(builder, variant));
}

void gemma3(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  LlamaVariant variant = gemma_variant(builder, size_field(config, "sliding_window_pattern"));
  variant.qk_norm = true;
  variant.adjust = [&](int64_t layer, SelfAttention& attention) {
    scale_scores(config, attention.heads);
    attention.rope_table = variant.is_sliding(config, layer) ? 1 : 0;
  };
  const int head_dim = llama_like(builder, variant);
  builder.add_rope_of("full_attention", config.get<double>("rope_theta"),
                      config.get<Json::object_t>("rope_scaling", {}), head_dim);
  builder.add_rope_of("sliding_attention", config.get<double>("rope_local_base_freq"), {}, head_dim);
}

constexpr const char* kGemma3Defaults = R"({"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "pad_token_id": 0,
    "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
    "final_logit_softcapping": null, "rope_theta": 1e6, "rope_local_base_freq": 1e4})";

}  // namespace

extern const Family kGemma2{
    "gemma2", "Gemma2", gemma2,
    R"({"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
        "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})"};

extern const Family kGemma3Text{.model_type = "gemma3_text",
                                .class_prefix = "Gemma3",
                                .describe = gemma3,
                                .defaults = kGemma3Defaults,
                                .reward_class = "TextForSequenceClassification"};

extern const Wrapper kGemma3{.model_type = "gemma3",
                             .class_prefix = "Gemma3",
                             .text_families = {&kGemma3Text},
                             .reward_class = "ForSequenceClassification"};

}  // namespace onefit
