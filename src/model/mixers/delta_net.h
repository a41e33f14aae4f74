#pragma once

#include "cache/layout.h"
#include "model/table.h"
#include "ops/delta_net.h"

namespace onefit {

struct Branch;
struct Value;

/// Qwen3.5's linear attention: out(DeltaNet(in(x))), where `in` gives q, k, v, z, b and a. See `GatedDeltaNet`.
struct DeltaNetMixer {
  static constexpr bool kIsRowWise = false;

  /// The names of its parameters start with `prefix`.
  static DeltaNetMixer add(const TableWriter& writer, const DeltaHeads& heads, const std::string& prefix);
  void shard(ModuleTable& table, int shards);
  StateSpec state() const { return RecurrentState{.elements = heads.tail_elements(), .floats = heads.state_floats()}; }
  Value& forward(const Branch& branch) const;

  DeltaHeads heads;
  ModuleId in = 0;       ///< [projected columns, hidden]
  ModuleId filter = 0;   ///< [channels, taps]
  ModuleId a_log = 0;    ///< [1, value heads]
  ModuleId dt_bias = 0;  ///< [1, value heads]
  ModuleId norm = 0;     ///< [1, value size]
  ModuleId out = 0;      ///< [hidden, value heads x value size]
};

}  // namespace onefit
