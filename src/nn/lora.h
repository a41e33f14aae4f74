// LoRA's own GEMMs. Its ranks, x · Aᵀ and dy · B, lie in the spare columns of `x` and `dy`.
#pragma once

#include "nn/context.h"
#include "nn/module.h"

namespace onefit {

inline Tensor ranks_beside(const Tensor& t, const Lora& lora) { return t.col_range(t.cols, lora.ranks()); }
inline Tensor with_ranks(const Tensor& t, const Lora& lora) { return t.col_range(0, t.cols + lora.ranks()); }

/// [experts, count x cols]: some ranks of each expert, within the A or the B of stacked experts.
inline Tensor expert_ranks(const ModuleSpec& spec, const Tensor& matrix, int64_t first, int64_t count) {
  return by_expert(matrix, spec.own_experts()).col_range(first * matrix.cols, count * matrix.cols);
}

/// Computes the ranks beside `x`, if the module has LoRA.
void compute_ranks(Device& device, const Module& module, const Tensor& x, const LoraRows& rows);

/// Computes the ranks beside `dy`, and adds to the gradients of A and B.
void add_lora_gradients(Device& device, const Module& module, const Tensor& dy, const Tensor& x, const LoraRows& rows);

/// The adapter's part of `dx`, given the ranks beside `dy`.
void lora_input_gradient(Device& device, const Module& module, const GradientOut& dx, const Tensor& dy,
                         const LoraRows& rows);

/// Brings `Lora::a` and `Lora::b` up to date with the masters.
void refresh_lora(Device& device, const Lora& lora);

/// PEFT's initialisation of A: Kaiming-uniform, or `gaussian`. B stays zero.
void init_lora(Device& device, const Module& module, uint64_t seed, bool gaussian);

/// Null if this one of the module's `named_weights` has no LoRA.
const LoraSlice* lora_of(const Module& module, const NamedTensor& weight);

/// The fp32 `out` = the rows of `weight` from `first` on, plus those of the scaled B · A if there is a `lora`.
void merge_rows(Device& device, const Tensor& out, const NamedTensor& weight, const LoraSlice* lora, int64_t first);

}  // namespace onefit
