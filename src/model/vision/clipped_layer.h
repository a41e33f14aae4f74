// The layer of Gemma 4's vision tower. Its linear modules may clamp their inputs and outputs, each to bounds of its
// own, so none can be stacked with another; and each half of a head has a RoPE of its own.
#pragma once

#include <array>

#include "model/table.h"
#include "ops/formulas.h"
#include "ops/rope.h"

namespace onefit {

class Model;
struct Batch;
struct NnContext;
struct Value;

struct ClippedLinear {
  static ClippedLinear add(const TableWriter& writer, const std::string& name, int64_t outputs, int64_t inputs,
                           bool clips);

  Value& forward(const NnContext& context, const Model& model, Value& x) const;

  ModuleId module = 0;
  std::optional<std::array<ModuleId, 4>> bounds{};  ///< The input's least and most, then the output's.
};

struct ClippedLayer {
  struct Options {
    Heads heads;
    int64_t width = 0;  ///< Of the MLP.
    Activation activation = Activation::gelu_tanh;
    bool clips = false;
    std::array<size_t, 2> rope_tables{};  ///< For the two halves of a head.
  };

  static ClippedLayer add(const TableWriter& writer, const Options& options);

  Value& forward(const NnContext& context, const Model& model, const Batch& patches, Value& stream) const;

  Options options;
  std::array<ClippedLinear, 3> qkv;
  ClippedLinear out, gate, up, down;
  ModuleId query_norm = 0, key_norm = 0;
  std::array<ModuleId, 4> norms{};  ///< Before and after attention, and the same for the MLP.
};

}  // namespace onefit
