// The decoder that Llama's relatives vary.
#pragma once

#include <functional>

#include "model/families/builder.h"

namespace onefit {

/// How a relative of Llama differs from it.
struct LlamaVariant {
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool qk_norm_across_heads = false;
  bool input_norms = true;    ///< Each branch starts with a norm.
  bool output_norms = false;  ///< Each branch has a norm at its end.
  bool joined_qkv = false;    ///< Files have one matrix for q, k and v.
  bool sinks = false;
  const char* activation_key = "hidden_act";
  const char* width_key = "intermediate_size";
  std::vector<std::string> mlp_in{"mlp.gate_proj", "mlp.up_proj"};  ///< One name means one matrix for the two.
  const char* mlp_out = "mlp.down_proj";
  /// Which layers have the sliding window, if the config has no layer_types. Default: none, whatever it has.
  std::function<bool(int64_t)> windowed{};
  bool reads_layer_types = true;  ///< Otherwise transformers ignores them, so they must agree with `windowed`.
  /// Last changes to a layer's attention, which has the model's first RoPE table.
  std::function<void(int64_t, SelfAttention&)> adjust{};
  /// Adds a layer's experts, if it has them in place of the MLP.
  std::function<std::optional<ExpertBlock>(const TableWriter&)> experts{};

  /// With the biases of `attention_bias`.
  static LlamaVariant with_biases(const JsonFile& config);

  /// Whether the layer is of the kind that has the sliding window.
  bool is_sliding(const JsonFile& config, int64_t layer) const;
};

inline bool every_layer(int64_t /*layer*/) { return true; }

/// Returns the head size, for the RoPE tables, which the caller adds.
int llama_like(SpecBuilder& builder, const LlamaVariant& variant);

}  // namespace onefit
