// What every op must state about itself. An op with no `op_info` overload does not compile as an `Op`.
//
// An op is a struct of arguments, outputs first, and never allocates. "Activations" are in the compute dtype: fp32, or
// on a GPU bf16 or fp16. Index tensors are i32, [rows, 1].
#pragma once

#include <cstdint>

#include "base/numeric.h"
#include "base/tensor.h"
#include "ops/target.h"

namespace onefit {

/// What the dry back end charges beside the launch.
struct Cost {
  int64_t bytes = 0;  ///< Read and written in device memory.
  double flops = 0;
  DType dtype = DType::f32;  ///< Of the FLOPs.
};

/// For an op whose time is small, or the same under every setting that the planner compares.
constexpr Cost kLaunchOnly{};
constexpr int64_t kNoWorkspace = 0;

/// A pure function of shapes and a target, so a plan needs no device.
struct OpInfo {
  OpInfo(bool valid, int64_t workspace, Cost cost) : valid(valid), workspace(workspace), cost(cost) {}

  bool valid;         ///< Whether shapes and dtypes agree, so that back ends need not look.
  int64_t workspace;  ///< Bytes. For a library's op it is our own bound; a library plan that wants more is not used.
  Cost cost;
};

}  // namespace onefit
