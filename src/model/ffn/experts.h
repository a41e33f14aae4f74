// A mixture of experts: a router sends each token to a few of many MLPs, and weighs their outputs.
#pragma once

#include <optional>

#include "model/ffn/mlp.h"
#include "model/headroom.h"
#include "ops/experts.h"

namespace onefit {

/// What the expert blocks of a model have in common. All zero if it has none.
struct MixtureSpec {
  int64_t layers = 0;  ///< That have experts.
  int64_t experts = 0;
  int64_t top_k = 0;
  std::optional<double> aux_loss_coef{};  ///< The config's. None if the family has no balancing loss.
  bool is_saved_per_expert = false;       ///< Other engines expect a tensor for each expert in its files.
  /// PEFT still takes the names that the routers and experts had as modules, in `target_modules`.
  bool has_module_names = false;
};

struct ExpertBlock {
  struct Options {
    std::string router;   ///< The module.
    std::string experts;  ///< The module that holds gate_up_proj and down_proj.
    int64_t width = 0;
    ExpertActivation activation = ExpertActivation::swiglu;
    bool renormalize = true;        ///< See `Route`.
    bool bias = false;              ///< Of the router and the experts.
    bool is_transposed = false;     ///< Files have the experts as [experts, inputs, outputs].
    bool router_is_linear = false;  ///< See `ModuleSpec::is_bare`.
  };

  /// Qwen3.5's: an MLP that every token goes through, times the sigmoid of a gate.
  struct SharedExpert {
    Mlp mlp;
    ModuleId gate = 0;  ///< [1, hidden]
  };

  /// Gemma 4's: the sublayer's norm leads into a dense MLP. The router and the experts have norms of their own, and the
  /// branch is the sum of the two normed outputs.
  struct DenseBranch {
    Mlp mlp;
    ModuleId mlp_out_norm = 0;
    ModuleId router_norm = 0;
    ModuleId in_norm = 0;
    ModuleId out_norm = 0;
    ModuleId expert_scales = 0;  ///< [1, experts]
  };

  static constexpr bool kIsRowWise = true;

  /// Counts itself among the mixture's layers.
  static ExpertBlock add(const TableWriter& writer, MixtureSpec& mixture, const Options& options);
  void add_shared_expert(const TableWriter& writer, const Mlp::Options& mlp, const std::string& gate);
  void shard(ModuleTable& table, int shards) const;
  void set_headroom(ModuleTable& table, Headroom headroom);
  static StateSpec state() { return NoState{}; }
  Value& forward(const Branch& branch) const;

  int64_t index = 0;     ///< Among the model's expert blocks.
  ModuleId router = 0;   ///< [experts, hidden]
  ModuleId gate_up = 0;  ///< [experts x 2 x width, hidden]
  ModuleId down = 0;     ///< [experts x hidden, width]. It follows `gate_up` in the table.
  ModuleId out = 0;      ///< `down`, or the shared expert's.
  ExpertActivation activation = ExpertActivation::swiglu;
  bool renormalize = true;
  std::optional<SharedExpert> shared{};
  std::optional<DenseBranch> dense{};
};

}  // namespace onefit
