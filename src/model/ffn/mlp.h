#pragma once

#include "cache/layout.h"
#include "model/table.h"
#include "ops/formulas.h"

namespace onefit {

struct Branch;
struct Value;

/// out(f(in(x))) or, if it is gated, out(f(gate(x)) * up(x)).
struct Mlp {
  struct Options {
    std::vector<std::string> in;  ///< One name, or the gate's and up's.
    std::string out;
    int64_t width = 0;
    Activation activation = Activation::silu;
    bool gated = true;
    bool bias = false;
  };

  static constexpr bool kIsRowWise = true;

  static Mlp add(const TableWriter& writer, const Options& options);
  void shard(ModuleTable& table, int shards) const;
  static StateSpec state() { return NoState{}; }
  Value& forward(const Branch& branch) const;

  ModuleId in = 0;   ///< [width, or twice that; hidden]
  ModuleId out = 0;  ///< [hidden, width]
  Activation activation = Activation::silu;
  bool gated = true;
  float product_scale = 1;  ///< Of what `out` reads. See `Headroom`.
};

}  // namespace onefit
