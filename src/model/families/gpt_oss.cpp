#include "model/families/llama.h"

namespace onefit {
namespace {

void gpt_oss(SpecBuilder& builder) {
  const JsonFile& config = builder.config;
  // transformers does not read it, but other engines do.
  if (config.get("swiglu_limit", 7.0) != 7) config.refuse("swiglu_limit", "it must be 7");
  builder.read_mixture(config.has("num_experts") ? "num_experts" : "num_local_experts", "num_experts_per_tok");
  const ExpertBlock::Options experts{.router = "mlp.router",
                                     .experts = "mlp.experts",
                                     .width = size_field(config, "intermediate_size"),
                                     .activation = ExpertActivation::clamped_swiglu,
                                     .bias = true,
                                     .is_transposed = true};
  LlamaVariant variant = LlamaVariant::with_biases(config);
  variant.sinks = true;
  variant.windowed = [](int64_t layer) { return layer % 2 == 0; };
  variant.experts = [&](const TableWriter& writer) { return ExpertBlock::add(writer, builder.spec.mixture, experts); };
  const int head_dim = llama_like(builder, variant);
  Json fields = config.object();
  if (!config.is_on("rope_scaling") && !config.is_on("rope_parameters")) {
    fields["rope_parameters"] = {
        {"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
  }
  builder.add_rope(rope_parameters({config.origin(), fields}), head_dim);
  builder.spec.default_targets = {};
}

}  // namespace

extern const Family kGptOss{
    "gpt_oss", "GptOss", gpt_oss,
    R"({"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128, "hidden_act": "silu",
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000, "attention_bias": true,
        "num_local_experts": 128, "num_experts": null, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001})"};

}  // namespace onefit
