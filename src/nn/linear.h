// Linear modules on the tape. For the few rows of decoding each becomes one fused kernel.
#pragma once

#include "nn/projection.h"

namespace onefit {

/// norm(x), left for the linear module that reads it to compute, since it may fuse the two.
struct NormedInput {
  Value& x;
  const Module* norm = nullptr;  ///< Null means `x` as it is.
};

/// Given a module's output, the op that reads it first. Its backward pass is the caller's matter.
using InPlaceEpilogue = std::function<Epilogue(const Tensor&)>;

Value& linear(const NnContext& context, const Module& module, NormedInput in, const InPlaceEpilogue& epilogue = {});

/// f(module(in)) or, if it is `gated`, f(gate) * up of that output's halves; times `scale`.
Value& linear_activate(const NnContext& context, const Module& module, NormedInput in, Activation function, bool gated,
                       float scale = 1);

/// residual + module(x). If it `ends_block`, a recomputation skips the GEMM, whose result it has no use for.
Value& add_linear(const NnContext& context, Value& residual, const Module& module, Value& x, bool ends_block);

}  // namespace onefit
