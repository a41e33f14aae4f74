#include "model/families/llama.h"

namespace onefit {
namespace {

LlamaVariant olmo_variant(const JsonFile& config) {
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.qk_norm = variant.qk_norm_across_heads = variant.output_norms = true;
  variant.input_norms = false;
  return variant;
}

void olmo2(SpecBuilder& builder) { builder.add_rope(llama_like(builder, olmo_variant(builder.config))); }

void olmo3(SpecBuilder& builder) {
  constexpr double kTheta = 500000;  // which transformers gives the sliding layers whatever rope_theta is
  const JsonFile& config = builder.config;
  LlamaVariant variant = olmo_variant(config);
  variant.windowed = [](int64_t layer) { return (layer + 1) % 4 != 0; };
  variant.adjust = [&](int64_t layer, SelfAttention& attention) {
    attention.rope_table = variant.is_sliding(config, layer) ? 1 : 0;
  };
  const int head_dim = llama_like(builder, variant);
  builder.add_rope_of("full_attention", config.get("rope_theta", kTheta),
                      config.get<Json::object_t>("rope_scaling", {}), head_dim);
  builder.add_rope_of("sliding_attention", kTheta, {}, head_dim);
}

constexpr const char* kOlmoDefaults = R"({"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-5,
    "pad_token_id": 1, "sliding_window": 4096})";

}  // namespace

extern const Family kOlmo2{"olmo2", "Olmo2", olmo2, kOlmoDefaults};
extern const Family kOlmo3{"olmo3", "Olmo3", olmo3, kOlmoDefaults};

}  // namespace onefit
