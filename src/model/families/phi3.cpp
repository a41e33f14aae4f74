#include "model/families/llama.h"

namespace onefit {
namespace {

void phi3(SpecBuilder& builder) {
  const int head_dim = llama_like(
      builder,
      {.joined_qkv = true, .mlp_in = {"mlp.gate_up_proj"}, .windowed = every_layer, .reads_layer_types = false});
  Json rope = rope_parameters(builder.config);
  if (rope["rope_type"] == "su" || rope["rope_type"] == "yarn") rope["rope_type"] = "longrope";  // its earlier names
  builder.add_rope(rope, head_dim);
  builder.spec.default_targets = {"qkv_proj"};
}

}  // namespace

extern const Family kPhi3{
    "phi3", "Phi3", phi3,
    R"({"hidden_act": "silu", "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "pad_token_id": 32000})"};

}  // namespace onefit
