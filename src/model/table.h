// The parameter table. Its order keys LoRA's random numbers and the optimiser's state, so a family's must never change.
#pragma once

#include "nn/module.h"

namespace onefit {

using ModuleTable = std::vector<ModuleSpec>;

/// A place in the table.
using ModuleId = size_t;

/// Appends modules to the table, with their names under a prefix.
struct TableWriter {
  ModuleTable& table;
  std::string prefix;
  int64_t hidden_size;
  NormSpec norm;
  int layer = kNoLayer;
  bool is_transposed = false;  ///< Of linear modules.

  ModuleId add(ModuleSpec module) const {
    for (Slice& slice : module.slices) slice.name.insert(0, prefix);
    module.layer = layer;
    table.push_back(std::move(module));
    return table.size() - 1;
  }

  ModuleId add_linear(std::vector<Slice> slices, int64_t inputs, bool bias = false) const {
    return add({ModuleKind::linear, std::move(slices), inputs, bias, is_transposed});
  }

  ModuleId add_norm(const std::string& name, int64_t width) const {
    return add({.kind = ModuleKind::norm, .slices = {{name}}, .cols = width, .bias = norm.layer_norm, .norm = norm});
  }

  ModuleId add_norm(const std::string& name) const { return add_norm(name, hidden_size); }

  ModuleId add_parameter(const std::string& name, int64_t width) const {
    return add({.kind = ModuleKind::parameter, .slices = {{name}}, .cols = width});
  }

  ModuleId add_buffer(const std::string& name, int64_t width) const {
    return add({.kind = ModuleKind::parameter, .slices = {{name}}, .cols = width, .is_buffer = true});
  }
};

}  // namespace onefit
