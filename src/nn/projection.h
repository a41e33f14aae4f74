// The GEMMs of a linear module with its adapter, forward and backward, on plain tensors.
//
// `x` and `dy` must have spare columns, into which LoRA's ranks are computed. The backward pass reads those that the
// forward pass left beside `x`. A row-parallel module all-reduces its output, and a column-parallel one its `dx`.
#pragma once

#include <variant>

#include "nn/context.h"
#include "nn/module.h"
#include "ops/epilogue.h"

namespace onefit {

/// The op that reads a module's result, and may become one `GemmEpilogue` with its GEMM. No all-reduce can lie between.
struct Epilogue {
  std::optional<std::variant<Activate, ActivateBackward, Rope, NormRope>> op{};
  bool keeps_output = false;

  /// By itself.
  void run(Device& device) const;
};

/// out = module(x) + addend, which may be absent or be `out`.
void project(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
             const LoraRows& rows);

/// out = module(x), and then the epilogue.
void project_then(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Epilogue& epilogue,
                  const LoraRows& rows);

/// `project` as one op, which leaves nothing for a backward pass, and leaves out DoRA's gains. See `can_fuse`.
FusedLinear as_fused(const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
                     const Tensor& adapters);
void run_fused(Device& device, const Module& module, FusedLinear op);

/// Adds to the gradients of what the module trains, and then computes `dx`, which may be `x`.
void project_backward(Device& device, const Module& module, const GradientOut& dx, const Tensor& dy, const Tensor& x,
                      const LoraRows& rows, const Epilogue& epilogue = {});

}  // namespace onefit
