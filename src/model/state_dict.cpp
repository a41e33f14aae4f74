#include "model/state_dict.h"

#include <algorithm>

#include "nn/lora.h"

namespace onefit {
namespace {

using NamedTensors = std::vector<NamedTensor>;

NamedTensors prefixed(std::string_view prefix, NamedTensors tensors) {
  for (NamedTensor& named : tensors) named.name.insert(0, prefix);
  return tensors;
}

void append(NamedTensors& tensors, NamedTensors more) { std::ranges::move(more, std::back_inserter(tensors)); }

void append(NamedTensors& tensors, const Module& module, std::string_view prefix = "") {
  append(tensors, prefixed(prefix, module.named_weights()));
  append(tensors, prefixed(prefix, module.named_biases()));
}

/// Where one of the two is sharded, every shard has a part of the other's gradient.
NamedTensors named_lora(const ModuleSpec& module, const std::string& slice, const AxisSharding& row_sharding,
                        const Tensor& a, const Tensor& b) {
  if (module.kind == ModuleKind::embedding) {
    return {{.name = concat(kPeftPrefix, slice, ".lora_embedding_B"), .tensor = a, .is_transposed = true},
            {.name = concat(kPeftPrefix, slice, ".lora_embedding_A"), .tensor = b, .is_transposed = true}};
  }
  const auto name = [&slice](char matrix) { return concat(kPeftPrefix, slice, ".lora_", matrix, ".weight"); };
  return {
      {.name = name('A'),
       .tensor = a,
       .col_sharding = module.col_sharding,
       .has_partial_gradient = module.is_column_parallel()},
      {.name = name('B'), .tensor = b, .row_sharding = row_sharding, .has_partial_gradient = module.is_row_parallel()}};
}

/// PEFT wraps the experts' module once for each adapted parameter, gate_up first, and names only the depth.
NamedTensors named_expert_lora(const AdapterSpec& adapter, const ModuleSpec& module, const Tensor& a, const Tensor& b,
                               int64_t first_rank) {
  const std::string parent = module.name().substr(0, module.name().rfind('.'));
  const std::string down = parent + ".down_proj";
  const char* depth = module.name() != down && adapter.modules.contains(down) ? ".base_layer" : "";
  const int64_t rank = adapter.modules.at(module.name()).rank;
  const auto named = [&](char letter, const Tensor& matrix, ExpertStack stack) {
    return NamedTensor{.name = concat(kPeftPrefix, parent, depth, ".lora_", letter, ".weight"),
                       .tensor = expert_ranks(module, matrix, first_rank, rank),
                       .row_sharding = module.expert_sharding(),
                       .stack = stack,
                       .experts = module.experts,
                       .rank = rank};
  };
  return {named('A', a, ExpertStack::lora_a), named('B', b, ExpertStack::lora_b)};
}

NamedTensors lora_tensors(const Model& model) {
  NamedTensors tensors;
  for (const Module& module : model.modules()) {
    if (module.trained_rows && !model.config().is_tied_head(*module.spec)) {
      tensors.push_back({concat(kPeftPrefix, module.spec->name(), ".token_adapter.trainable_tokens_delta"),
                         module.trained_rows->all.value});
    }
    if (!module.lora) continue;
    for (const LoraSlice& slice : module.lora->slices) {
      if (slice.experts > 0) {
        append(tensors, named_expert_lora(*model.config().adapter, *module.spec, slice.a.value, slice.b.value, 0));
        continue;
      }
      const int64_t rank = slice.shape.rank;
      append(tensors, named_lora(*module.spec, slice.name, slice.row_sharding, slice.a.value.head(rank),
                                 slice.b.value.col_range(0, rank)));
      if (!slice.gains) continue;
      tensors.push_back({.name = concat(kPeftPrefix, slice.name, ".lora_magnitude_vector"),
                         .tensor = slice.magnitudes.value,
                         .is_vector = true,
                         .col_sharding = slice.row_sharding,
                         .has_partial_gradient = module.spec->is_row_parallel()});
    }
  }
  return tensors;
}

/// The slices' biases that an adapter trains without their weights.
NamedTensors adapter_biases(const Model& model, const Module& module) {
  if (!model.config().changes_only_bias(*module.spec)) return {};
  const AdapterSpec& adapter = *model.config().adapter;
  NamedTensors tensors;
  for (auto slice = module.spec->slices.begin(); NamedTensor & named : module.named_biases()) {
    const std::string& name = slice++->name;
    named.name = adapter_bias_name(adapter, name);
    if (adapter.biases.contains(name)) tensors.push_back(std::move(named));
  }
  return tensors;
}

/// A run of the module's bias.
Trainable trainable_bias(const Module& module, const NamedTensor& named, int layer) {
  const Parameter& bias = module.bias;
  const int64_t first = (named.tensor.data - bias.value.data) / size_of(bias.value.dtype);
  const Tensor grad = bias.grad.view(first, 1, named.tensor.cols);
  return {.parameter = {bias.value.view(first, 1, grad.cols), {grad}},
          .decays = false,
          .parts = {named},
          .buckets = {{layer, grad}}};
}

/// All the gradients of a module's LoRA, as one row.
Tensor bucket_of(const Lora& lora) {
  const Tensor& first = lora.stacked_a.grad;
  const Tensor& last = lora.slices.back().b.grad;
  const int64_t count = (last.data + last.bytes() - first.data) / size_of(first.dtype);
  return {first.data, first.dtype, 1, count, count};
}

}  // namespace

std::string adapter_bias_name(const AdapterSpec& adapter, const std::string& module) {
  return concat(kPeftPrefix, module, adapter.modules.contains(module) ? ".base_layer.bias" : ".bias");
}

NamedTensors base_tensors(const Model& model) {
  NamedTensors tensors;
  for (const Module& module : model.modules()) {
    if (!model.config().is_tied_head(*module.spec)) append(tensors, module);
  }
  if (model.spec().tied && !model.config().is_tied()) tensors.back().name = tensors.front().name;
  return tensors;
}

NamedTensors adapter_tensors(const Model& model) {
  NamedTensors tensors = lora_tensors(model);
  for (const Module& module : model.modules()) {
    if (model.config().adapter && model.config().changes(*module.spec)) append(tensors, module, kPeftPrefix);
    append(tensors, adapter_biases(model, module));
  }
  return tensors;
}

NamedTensors slot_tensors(const Model& model, const AdapterSpec& adapter, int slot) {
  NamedTensors tensors;
  for (const Module& module : model.modules()) {
    if (adapter.whole.contains(module.spec->name())) append(tensors, module, kPeftPrefix);
    if (!module.lora) continue;
    int64_t first_row = 0;
    int64_t first_rank = slot * module.lora->slot_ranks;
    for (const Slice& slice : module.spec->slices) {
      if (const auto found = adapter.modules.find(slice.name); found != adapter.modules.end()) {
        const LoraShape& shape = found->second;
        const Tensor& a = module.lora->a;
        const Tensor& b = module.lora->b;
        append(tensors,
               module.spec->experts > 0
                   ? named_expert_lora(adapter, *module.spec, a, b, first_rank)
                   : named_lora(*module.spec, slice.name, slice.row_sharding, a.row_range(first_rank, shape.rank),
                                b.row_range(first_row, slice.rows).col_range(first_rank, shape.rank)));
        tensors.back().scale = shape.scale;
      }
      first_row += slice.rows;
      first_rank += model.config().slots.rank;
    }
  }
  return tensors;
}

std::vector<Trainable> trainables(const Model& model) {
  const ModelConfig& config = model.config();
  std::vector<Trainable> runs;
  if (config.adapter) runs.push_back({.parameter = model.lora_masters(), .parts = lora_tensors(model)});
  const std::string_view prefix = config.adapter ? kPeftPrefix : "";
  for (const Module& module : model.modules()) {
    const ModuleSpec& spec = *module.spec;
    const int layer = spec.follows_layers ? static_cast<int>(config.spec.layers.size()) : spec.layer;
    if (config.adapter && module.lora) runs[0].buckets.emplace_back(layer, bucket_of(*module.lora));
    if (module.trained_rows && !config.is_tied_head(spec))
      runs[0].buckets.emplace_back(layer, module.trained_rows->all.grad);
    for (const NamedTensor& bias : adapter_biases(model, module)) runs.push_back(trainable_bias(module, bias, layer));
    if (!module.weight_grad || config.is_tied_head(spec)) continue;
    runs.push_back({.parameter = {module.weight.matrix(), module.weight_grad},
                    .decays = (spec.kind != ModuleKind::norm || spec.is_bare) && !spec.name().ends_with("_bias"),
                    .parts = prefixed(prefix, module.named_weights()),
                    .is_embedding = spec.kind == ModuleKind::embedding,
                    .buckets = {{layer, module.weight_grad}}});
    if (!module.bias.value) continue;
    runs.push_back({.parameter = module.bias,
                    .decays = false,
                    .parts = prefixed(prefix, module.named_biases()),
                    .buckets = {{layer, module.bias.grad}}});
  }
  return runs;
}

}  // namespace onefit
