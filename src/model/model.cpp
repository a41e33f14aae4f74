#include "model/model.h"

#include <algorithm>

#include "model/adapter.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// Margins come in whole cache lines, so that rows stay aligned.
constexpr int64_t kMarginCols = 64;

bool is_quantized(const ModelConfig& config, const ModuleSpec& row) {
  return std::ranges::any_of(row.slices,
                             [&config](const Slice& slice) { return config.quantized.contains(slice.name); });
}

/// One allocation for the matrix and LoRA's A and B. See `Lora`.
void take_with_margins(Arena& arena, Module& module, DType dtype, int64_t ranks) {
  const int64_t rows = module.spec->padded_rows();
  const int64_t cols = module.spec->cols;
  const int64_t before = arena.top();
  const Tensor tall = arena.take(Purpose::adapter, dtype, rows + ranks, cols, round_up(ranks, kMarginCols));
  const Tensor weight = tall.head(rows);
  arena.reassign(Purpose::adapter, Purpose::weights,
                 std::min(round_up(weight.bytes(), Arena::kAlignment), arena.top() - before));
  module.weight = Weight(weight);
  Lora& lora = module.lora.emplace();
  lora.a = tall.row_range(rows, ranks);
  lora.b = weight.col_range(cols, ranks);
  lora.wide = weight.col_range(0, cols + ranks);
  lora.tall = tall;
}

}  // namespace

Model::Model(Device& device, const ModelConfig& config)
    : device_(device), config_(config), first_stateless_layer_(config.spec.first_stateless_layer()) {
  for (const RopeTable& table : spec().rope_tables)
    frequencies_.push_back(
        device.arena().take(Purpose::weights, DType::f32, 1 + table.axes, std::ssize(table.frequencies)));
  for (const ModuleSpec& row : spec().table) {
    modules_.push_back(row.experts > 0 ? take_experts(row) : take_module(row));
  }
  take_expert_buffers();
  if (config.adapter) lora_masters_ = take_lora_masters(*this);
  if (config.trainable) take_gradients();
}

int64_t Model::ranks_of(const ModuleSpec& module) const {
  const AdapterSlots& slots = config_.slots;
  int64_t ranks = module.kind == ModuleKind::linear ? slots.count * slots.rank * std::ssize(module.slices) : 0;
  for (const Slice& slice : module.slices) ranks += config_.adapter ? config_.adapter->padded_rank(slice.name) : 0;
  return ranks;
}

Weight Model::take_weight(const ModuleSpec& row, DType dtype) {
  const int64_t rows = row.padded_rows();
  if (config_.is_tied_head(row)) return embedding().weight;
  if (config_.offload >= Offload::embedding && config_.can_offload(row)) {
    const HostMemory memory = device_.offload(rows * row.cols * size_of(dtype));
    const Tensor table{memory.get(), dtype, rows, row.cols, row.cols};
    offloaded_.emplace_back(memory, table);
    return Weight(table);
  }
  return take_weight(device_.arena(), row, dtype);
}

Weight Model::take_weight(Arena& arena, const ModuleSpec& row, DType dtype) const {
  const int64_t rows = row.padded_rows();
  if (!is_quantized(config_, row)) return Weight(arena.take(Purpose::weights, dtype, rows, row.cols));
  std::vector<Weight::Slice> slices;
  for (const Slice& slice : row.slices) {
    if (const auto format = config_.quantized.find(slice.name); format == config_.quantized.end()) {
      slices.push_back({arena.take(Purpose::weights, dtype, slice.rows, row.cols)});
    } else {
      slices.push_back({{nullptr, dtype, slice.rows, row.cols, row.cols},
                        Quantized(arena, format->second, slice.rows, row.cols, spec().shards)});
    }
  }
  return {std::move(slices), rows};
}

Module Model::take_module(const ModuleSpec& row) {
  Arena& arena = device_.arena();
  const DType compute_dtype = config_.compute_dtype;
  const DType dtype = config_.dtype_of(row);
  const int64_t rows = row.padded_rows();
  const int64_t ranks = ranks_of(row);
  spare_cols_ = std::max(spare_cols_, round_up(ranks, kMarginCols));
  Module module{&row};
  if (row.bias)
    module.bias.value = arena.take(Purpose::weights, compute_dtype, 1, row.kind == ModuleKind::norm ? row.cols : rows);
  if (ranks > 0 && dtype == compute_dtype && !spec().is_head(row) && !spec().is_token_table(row) &&
      !is_quantized(config_, row)) {
    take_with_margins(arena, module, dtype, ranks);
  } else {
    module.weight = take_weight(row, dtype);
    if (ranks > 0) {
      Lora& lora = module.lora.emplace();
      lora.a = arena.take(Purpose::adapter, compute_dtype, ranks, row.cols);
      lora.b = arena.take(Purpose::adapter, compute_dtype, rows, ranks);
    }
  }
  if (module.lora) module.lora->slot_ranks = config_.slots.rank * std::ssize(row.slices);
  return module;
}

Module Model::take_experts(const ModuleSpec& row) {
  Arena& arena = device_.arena();
  const DType compute_dtype = config_.compute_dtype;
  const int64_t block = std::ssize(expert_stacks_) / 2;
  const size_t part = expert_stacks_.size() % 2;
  expert_stacks_.push_back(modules_.size());
  Module module{&row};
  if (config_.expert_offload.includes(block, spec().mixture.layers)) {
    Arena imagined = Arena::imagined();
    take_weight(imagined, row, config_.weight_dtype);
    const HostMemory memory = device_.offload(imagined.top());
    Arena host(memory.get(), imagined.top());
    module.weight = take_weight(host, row, config_.weight_dtype);
    host_experts_.layers[block].bytes[part] = offloaded_.emplace_back(memory, host.range(0, host.top())).second;
  } else {
    module.weight = take_weight(arena, row, config_.weight_dtype);
  }
  if (row.bias) module.bias.value = arena.take(Purpose::weights, compute_dtype, 1, row.rows());
  // As one matrix for the gate and up, gate_up has room for the ranks of both.
  const int64_t slot_ranks = config_.slots.rank * (part == 0 ? 2 : 1);
  if (const int64_t ranks = row.own_experts() * (config_.slots.count * slot_ranks + ranks_of(row)); ranks > 0) {
    Lora& lora = module.lora.emplace();
    lora.a = arena.take(Purpose::adapter, compute_dtype, ranks, row.cols);
    lora.b = arena.take(Purpose::adapter, compute_dtype, ranks, row.expert_rows);
    lora.slot_ranks = slot_ranks;
  }
  return module;
}

void Model::take_expert_buffers() {
  host_experts_.take_device_memory(device_.arena(), config_.expert_offload.cached, [this](int64_t block) {
    const auto matrices = [&](int64_t part) {
      const Module& module = modules_[expert_stacks_[2 * block + part]];
      return module.weight.as_experts(module.spec->own_experts());
    };
    return std::array{matrices(0), matrices(1)};
  });
}

void Model::take_gradients() {
  const auto take = [this](const Tensor& value) {
    return Gradient{device_.arena().take(Purpose::gradients, DType::f32, value.rows, value.cols)};
  };
  for (Module& module : modules_) {
    if (config_.changes_only_bias(*module.spec)) module.bias.grad = take(module.bias.value);
    if (!config_.changes(*module.spec)) continue;
    if (config_.is_tied_head(*module.spec)) {
      module.weight_grad = embedding().weight_grad;
    } else {
      module.weight_grad = take(module.weight.matrix());
      if (module.spec->is_projection() || (&module == &embedding() && config_.is_tied()))
        module.weight_grad.is_stale = std::make_shared<bool>(false);
    }
    if (module.bias.value) module.bias.grad = take(module.bias.value);
  }
}

void Model::clear_offloaded() const {
  for (const auto& [memory, table] : offloaded_) device_.run(Fill{table});
}

void Model::set_constants() const {
  for (size_t i = 0; i < frequencies_.size(); ++i) device_.upload(frequencies_[i], spec().rope_tables[i].matrix());
  for (const Module& module : modules_) module.weight.set_constants(device_);
  host_experts_.clear_caches(device_);
}

}  // namespace onefit
