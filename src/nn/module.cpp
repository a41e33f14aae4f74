#include "nn/module.h"

#include "ops/ops.h"

namespace onefit {

std::string ModuleSpec::weight_name(const Slice& slice) const {
  const bool is_whole_name = kind == ModuleKind::parameter || kind == ModuleKind::experts;
  return is_whole_name || (kind != ModuleKind::linear && is_bare) ? slice.name : slice.name + ".weight";
}

int64_t ModuleSpec::rows() const {
  int64_t total = 0;
  for (const Slice& slice : slices) total += slice.rows;
  return total;
}

void ModuleSpec::make_column_parallel(const AxisSharding& runs) {
  auto next = runs.begin();
  for (Slice& slice : slices) {
    for (int64_t left = std::exchange(slice.rows, 0); left > 0; left -= next++->size) {
      slice.row_sharding.push_back(*next);
      slice.rows += next->share;
    }
  }
}

void ModuleSpec::make_row_parallel(int shards) {
  col_sharding = {split_evenly(cols, shards, "inner columns")};
  cols /= shards;
}

void Gradient::clear_stale(Device& device) const {
  if (take_stale()) device.run(Fill{*this});
}

Tensor Module::weight_grad_beside_bias(Arena& arena) const {
  if (weight_grad || !bias.grad) return weight_grad;
  return arena.take(Purpose::gradients, DType::f32, weight.matrix().rows, weight.matrix().cols);
}

std::vector<NamedTensor> Module::named_weights() const {
  std::vector<NamedTensor> tensors;
  for (int64_t first = 0; const Slice& slice : spec->slices) {
    NamedTensor& named = tensors.emplace_back(weight.named(spec->weight_name(slice), first, slice.rows));
    named.is_vector = spec->kind == ModuleKind::norm || spec->kind == ModuleKind::parameter;
    named.is_filter = spec->kind == ModuleKind::filter;
    named.is_transposed = spec->is_transposed;
    named.shape = spec->stored_shape;
    named.row_sharding = slice.row_sharding;
    named.col_sharding = spec->col_sharding;
    named.has_partial_gradient = spec->has_partial_gradient;
    if (spec->experts > 0) named.stack = ExpertStack::matrices;
    named.experts = spec->experts;
    first += slice.rows;
  }
  return tensors;
}

AxisSharding ModuleSpec::expert_sharding() const {
  return is_column_parallel() ? AxisSharding{{experts, own_experts()}} : AxisSharding{};
}

std::vector<NamedTensor> Module::named_biases() const {
  if (!spec->bias) return {};
  if (spec->experts > 0) {
    return {{.name = spec->bias_name(spec->slices[0]),
             .tensor = by_expert(bias.value, spec->own_experts()),
             .row_sharding = spec->expert_sharding()}};
  }
  std::vector<NamedTensor> tensors;
  for (int64_t first = 0; const Slice& slice : spec->slices) {
    tensors.push_back({.name = slice.name + ".bias",
                       .tensor = spec->kind == ModuleKind::norm ? bias.value : bias.value.col_range(first, slice.rows),
                       .is_vector = true,
                       .col_sharding = slice.row_sharding,
                       .has_partial_gradient = spec->has_partial_gradient});
    first += slice.rows;
  }
  return tensors;
}

}  // namespace onefit
