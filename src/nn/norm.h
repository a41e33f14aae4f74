// RMSNorm and LayerNorm on the tape.
#pragma once

#include "nn/context.h"
#include "nn/module.h"

namespace onefit {

/// With `is_last_use`, nothing reads `x` afterwards, and a tape that does not record works in place.
Value& norm(const NnContext& context, const Module& module, Value& x, bool is_last_use = false);

/// residual + norm(x), times the fp32 [1, 1] `factor` if there is one. Nothing else may read `x`. It may
/// also compute the `next` norm of that sum, for `norm` to find.
Value& add_normed(const NnContext& context, Value& residual, const Module& module, Value& x, const Tensor& factor = {},
                  const Module* next = nullptr);

/// QK-norm across heads: normalises the outputs of the first two slices of `projection`, each as a whole, even if they
/// are sharded. Nothing else may read `qkv`.
Value& norm_projections(const NnContext& context, const Module& query, const Module& key, const ModuleSpec& projection,
                        Value& qkv);

}  // namespace onefit
