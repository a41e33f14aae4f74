#include "model/families/llama.h"

namespace onefit {

extern const Family kMistral;

namespace {

void ministral3(SpecBuilder& builder) {
  const JsonFile rope(builder.config.origin() + ": RoPE", rope_parameters(builder.config));
  const QueryTemperature temperature{
      rope.get<float>("llama_4_scaling_beta"),
      static_cast<int32_t>(size_field(rope, "original_max_position_embeddings", kMaxTokens))};
  LlamaVariant variant{.windowed = every_layer, .reads_layer_types = false};
  variant.adjust = [&](int64_t /*layer*/, SelfAttention& attention) { attention.temperature = temperature; };
  builder.add_rope(llama_like(builder, variant));
}

/// transformers reads a Mistral's layer_types only if it is the whole model.
void wrapped_mistral(SpecBuilder& builder) {
  builder.add_rope(llama_like(builder, {.windowed = every_layer, .reads_layer_types = false}));
}

const Family kWrappedMistral{kMistral.model_type, kMistral.class_prefix, wrapped_mistral, kMistral.defaults};

}  // namespace

extern const Family kMinistral3{
    "ministral3", "Ministral3", ministral3,
    R"({"hidden_act": "silu", "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-5, "pad_token_id": 11, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6,
        "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1}})"};

extern const Wrapper kMistral3{.model_type = "mistral3",
                               .class_prefix = "Mistral3",
                               .text_families = {&kWrappedMistral, &kMinistral3},
                               .ties_by_default = true};

}  // namespace onefit
