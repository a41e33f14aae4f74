// All that decides a model's bytes. It is known before any weight is read.
#pragma once

#include <algorithm>
#include <optional>

#include "model/host_experts.h"
#include "model/lora_targets.h"
#include "model/spec.h"

namespace onefit {

/// What lies in host memory, where ops reach it over the link. Each level includes the one before it.
enum class Offload : uint8_t { nothing, embedding, optimizer };

/// Room on every linear module for the adapters that requests bring.
struct AdapterSlots {
  int64_t count = 0;
  int64_t rank = 0;  ///< A multiple of 8.
};

struct ModelConfig {
  ModelSpec spec;
  std::optional<AdapterSpec> adapter;
  DType compute_dtype = DType::f32;  ///< Of activations, norms and biases.
  DType weight_dtype = DType::f32;   ///< Of matrices.
  bool trainable = false;            ///< The adapter if there is one, else everything.
  Formats quantized{};
  bool compact_moments = false;  ///< AdamW keeps them in 8 bits.
  Offload offload = Offload::nothing;
  bool fp8_cache = false;
  ExpertOffload expert_offload{};
  AdapterSlots slots{};
  int replicas = 1;
  /// Whether the loss and the activations are scaled to stay in fp16's range. The CPU does so if fp16 is named, though
  /// it computes in fp32, where that changes no result.
  bool scales_for_fp16 = false;
  std::optional<DType> saved_dtype{};   ///< Of frozen matrices in a saved model, if it is not the weight dtype.
  std::vector<StateSpec> mtp_states{};  ///< Of an MTP head that drafts. They follow the model's own in its pages.
  /// Whether prefill and training should round a prompt alike, however many rows each has. A prompt's rounding reaches
  /// every token of a rollout, so it makes much of the gap between sampler and trainer.
  bool batch_invariant = false;

  DType dtype_of(const ModuleSpec& module) const {
    if (module.kind == ModuleKind::parameter) return DType::f32;
    return module.is_matrix() ? weight_dtype : compute_dtype;
  }

  /// Whether training changes the module's own weights, and not only LoRA beside them.
  bool changes(const ModuleSpec& module) const {
    return !module.is_buffer && (adapter ? adapter->whole.contains(module.name()) : !module.is_frozen);
  }

  /// Whether an adapter trains the bias of one of the module's slices, and not its weights.
  bool changes_only_bias(const ModuleSpec& module) const {
    return adapter && std::ranges::any_of(module.slices,
                                          [this](const Slice& slice) { return adapter->biases.contains(slice.name); });
  }

  /// Whether the head is the embedding. As in PEFT, an adapter's copy of either is its own.
  bool is_tied() const { return spec.tied && (!adapter || (!changes(spec.embedding()) && !changes(spec.head()))); }
  bool is_tied_head(const ModuleSpec& module) const { return spec.is_head(module) && is_tied(); }

  /// Whether `Offload::embedding` moves it: a table that is only looked up in.
  bool can_offload(const ModuleSpec& module) const {
    return spec.is_token_table(module) && !(&module == &spec.embedding() && is_tied()) &&
           !(trainable && changes(module));
  }

  bool changes_experts() const {
    return std::ranges::any_of(spec.table,
                               [this](const ModuleSpec& module) { return module.experts > 0 && changes(module); });
  }

  bool can_offload_embedding() const {
    return can_offload(spec.embedding()) || (spec.per_layer && can_offload(spec.table[spec.per_layer->table]));
  }

  /// See `CacheLayout` for `page_bytes`.
  CacheLayout cache_layout(int64_t page_bytes = 0) const;
};

/// The modules that take the format, by transformers' rules. What an adapter trains whole stays dense.
Formats select_quantized(const ModelConfig& config, const Format& format,
                         const std::optional<std::vector<std::string>>& skip_modules);

/// The linear modules that are not quantised.
std::vector<std::string> dense_linear_names(const ModelConfig& config);

}  // namespace onefit
