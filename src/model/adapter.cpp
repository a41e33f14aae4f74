#include "model/adapter.h"

#include "base/random.h"
#include "nn/dora.h"
#include "nn/lora.h"
#include "nn/token_adapters.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// Pads each fp32 master so that the next one is aligned.
constexpr int64_t padded(int64_t count) { return round_up(count, 8); }

/// The key of the CUDA graph. Those of decoding steps are positive.
constexpr int64_t kRefreshGraph = -1;

int64_t count_masters(const ModelSpec& spec, const AdapterSpec& adapter) {
  int64_t count = 0;
  for (const ModuleSpec& row : spec.table) {
    for (const Slice& slice : row.slices) {
      if (const int64_t rank = adapter.padded_rank(slice.name); rank > 0)
        count += rank * (std::max<int64_t>(row.own_experts(), 1) * row.cols + slice.rows) +
                 (adapter.options.use_dora ? padded(slice.rows) : 0);
    }
    if (adapter.tokens.contains(row.name())) count += padded(std::ssize(adapter.tokens.at(row.name())) * row.cols);
  }
  return count;
}

}  // namespace

Parameter take_lora_masters(Model& model) {
  const AdapterSpec& adapter = *model.config().adapter;
  const bool dora = adapter.options.use_dora;
  const auto take_row = [&model](Purpose purpose, int64_t cols) {
    return model.device().arena().take(purpose, DType::f32, 1, cols);
  };
  Parameter all{take_row(Purpose::adapter, count_masters(model.spec(), adapter))};
  if (model.config().trainable) all.grad = {take_row(Purpose::gradients, all.value.cols)};

  int64_t offset = 0;
  const auto next = [&](int64_t rows, int64_t cols) {
    const int64_t at = std::exchange(offset, offset + padded(rows * cols));
    return Parameter{all.value.view(at, rows, cols), {all.grad ? all.grad.view(at, rows, cols) : Tensor{}}};
  };
  for (Module& module : model.modules()) {
    if (!module.lora) continue;
    Lora& lora = *module.lora;
    lora.key = derive_key(0, &module - model.modules().data());
    const Parameter& a = lora.stacked_a = next(lora.ranks(), module.spec->cols);
    if (const int64_t experts = module.spec->own_experts(); experts > 0) {
      const std::string& name = module.spec->name();
      lora.slices.push_back({.name = name,
                             .shape = adapter.modules.at(name),
                             .a = a,
                             .b = next(lora.b.rows, lora.b.cols),
                             .experts = experts});
      continue;
    }
    if (dora) lora.gains = take_row(Purpose::adapter, module.spec->padded_rows());
    int64_t first_row = 0;
    int64_t whole_first_row = 0;
    int64_t first_rank = 0;
    for (const Slice& slice : module.spec->slices) {
      if (const int64_t rank = adapter.padded_rank(slice.name); rank > 0) {
        LoraSlice& own = lora.slices.emplace_back(LoraSlice{slice.name, adapter.modules.at(slice.name), first_row,
                                                            whole_first_row, first_rank, slice.row_sharding});
        own.a = {a.value.row_range(first_rank, rank), {a.grad.row_range(first_rank, rank)}};
        if (dora) {
          own.magnitudes = next(1, slice.rows);
          own.inverse_norms = take_row(Purpose::adapter, slice.rows);
          own.gains = lora.gains.col_range(first_row, slice.rows);
        }
        own.b = next(slice.rows, rank);
        first_rank += rank;
      }
      whole_first_row += whole_extent(slice.row_sharding, slice.rows);
      first_row += slice.rows;
    }
  }
  for (Module& module : model.modules()) {
    if (const auto found = adapter.tokens.find(module.spec->name()); found != adapter.tokens.end())
      module.trained_rows = make_trained_rows(next(std::ssize(found->second), module.spec->cols), found->second);
    if (model.config().is_tied_head(*module.spec)) module.trained_rows = model.embedding().trained_rows;
  }
  return all;
}

void init_adapter(const Model& model, uint64_t seed) {
  if (!model.config().adapter) return;
  for (const Module& module : model.modules()) {
    read_trained_rows(model.device(), module);
    if (!module.lora) continue;
    const bool is_embedding = &module == &model.embedding();
    init_lora(model.device(), module, seed, is_embedding || model.config().adapter->options.gaussian_start);
    if (const LoraSlice& slice = module.lora->slices.front(); is_embedding)  // to a deviation of one
      model.device().run(Copy{slice.a.value, slice.a.value, static_cast<float>(slice.shape.rank)});
    refresh_gains(model.device(), module, true);
  }
}

void refresh_adapter(const Model& model) {
  if (!model.config().adapter) return;
  Device& device = model.device();
  const auto refresh = [&] {
    for (const Module& module : model.modules()) {
      if (module.lora) refresh_lora(device, *module.lora);
      write_trained_rows(device, module);
    }
  };
  // A device has one graph for this, and may have frozen models beside the trained one.
  model.config().trainable ? device.replay(kRefreshGraph, refresh) : refresh();
  for (const Module& module : model.modules()) refresh_gains(device, module);
}

void clear_slot(const Model& model, int slot) {
  for (const Module& module : model.modules()) {
    if (!module.lora) continue;
    const int64_t ranks = module.lora->slot_ranks;
    // `Fill` takes no gaps between rows.
    if (module.spec->experts > 0) {
      for (const Tensor& matrix : {module.lora->a, module.lora->b})
        model.device().run(FillRandom{.out = expert_ranks(*module.spec, matrix, slot * ranks, ranks), .radius = 0});
      continue;
    }
    model.device().run(FillRandom{.out = module.lora->a.row_range(slot * ranks, ranks), .radius = 0});
    model.device().run(FillRandom{.out = module.lora->b.col_range(slot * ranks, ranks), .radius = 0});
  }
}

}  // namespace onefit
