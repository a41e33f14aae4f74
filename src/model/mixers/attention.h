#pragma once

#include "cache/layout.h"
#include "model/table.h"
#include "ops/norm_rope.h"

namespace onefit {

struct Branch;
struct Value;

/// Causal grouped-query attention, with RoPE and QK-norm if the family has them.
struct SelfAttention {
  struct Options {
    /// Of q, k and v; of q and k, if k's output also serves as v; or one for a matrix that joins all three.
    std::vector<std::string> qkv{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    std::string out = "self_attn.o_proj";
    bool qkv_bias = false;
    bool out_bias = false;
    /// In q's matrix each head's rows are followed by as many of a gate, whose sigmoid multiplies the head's output.
    bool gated = false;
    /// The index of an earlier sublayer with `exports_kv`, whose keys and values it attends to. It projects only q.
    std::optional<size_t> kv_source{};
  };

  static constexpr bool kIsRowWise = false;

  static SelfAttention add(const TableWriter& writer, const Heads& heads, const Options& options);
  void add_qk_norm(const TableWriter& writer, const std::string& query_name, const std::string& key_name,
                   bool across_heads = false);
  void shard(ModuleTable& table, int shards);
  StateSpec state() const { return kv_source ? StateSpec{NoState{}} : PagedKv{heads}; }
  int64_t exported_cols() const { return exports_kv ? 2 * heads.kv_cols() : 0; }
  Value& forward(const Branch& branch) const;

  Heads heads;
  ModuleId qkv = 0;  ///< [(query heads + 2 x KV heads) x head size, hidden], but for what the options change
  ModuleId out = 0;  ///< [hidden, query heads x head size]
  std::optional<ModuleId> query_norm{}, key_norm{};
  std::optional<ModuleId> sinks{};     ///< [1, query heads]. See `Attention::sinks`.
  std::optional<size_t> rope_table{};  ///< Among the model's.
  bool is_gated = false;
  bool values_are_keys = false;     ///< Before their norms and RoPE.
  bool norms_values = false;        ///< With no weight.
  bool norms_across_heads = false;  ///< QK-norm takes all the queries together, and all the keys.
  bool exports_kv = false;
  bool looks_ahead = false;  ///< By `Batch::lookahead`, so that the tokens of an image see each other.
  std::optional<size_t> kv_source{};
  QueryTemperature temperature{};
};

}  // namespace onefit
