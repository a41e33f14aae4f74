// A weight with its adapter added, which exists only a few rows at a time: for saving, and for DoRA's norms.
#pragma once

#include "model/model.h"

namespace onefit {

/// The fp32 `out` = the rows of `weight` from `first` on, plus those of the scaled B · A if there is an `adapter`.
void add_adapter(Device& device, const Tensor& out, const NamedTensor& weight, const LoraSlice* adapter, int64_t first);

/// Null if this one of the module's `named_slices` has no LoRA.
const LoraSlice* adapter_of(const Module& module, const NamedTensor& weight);

/// Brings DoRA's gains up to date with the masters. A new adapter's magnitudes are first set to its norms.
void refresh_gains(Device& device, const Model& model, bool is_new = false);

}  // namespace onefit
