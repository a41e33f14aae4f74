#include "model/model.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace onefit {
namespace {

/// Margins come in whole cache lines, so that rows stay aligned.
constexpr int64_t kMarginCols = 64;

/// Products with an odd vocabulary run several times slower, so the head has spare rows.
constexpr int64_t kVocabularyStep = 64;

constexpr int64_t kRefreshRecording = -1;

bool is_tied_head(const ModelSpec& model, const ModuleSpec& module) { return model.tied && module.role == Role::head; }

}  // namespace

Model::Model(Device& device, const Blueprint& blueprint) : device_(device), blueprint_(blueprint) {
  if (!spec().frequencies.empty()) {
    frequencies_ = device.arena().take(Purpose::weights, DType::f32, 1, std::ssize(spec().frequencies));
  }
  for (const ModuleSpec& row : spec().table) {
    index_[{row.role, row.layer}] = modules_.size();
    take_weights(modules_.emplace_back(Module{&row, {}, {}, {}}));
  }
  if (blueprint.adapter) {
    take_adapter();
  } else if (blueprint.trainable) {
    take_gradients();
  }
}

const Module* Model::find(Role role, int layer) const {
  const auto found = index_.find({role, layer});
  return found == index_.end() ? nullptr : &modules_[found->second];
}

int64_t Model::ranks_of(const ModuleSpec& spec) const {
  if (!blueprint_.adapter) return 0;
  const AdapterSpec& adapter = *blueprint_.adapter;
  return adapter.padded_rank() *
         std::ranges::count_if(spec.slices, [&](const Slice& s) { return adapter.modules.contains(s.name); });
}

void Model::take_weights(Module& module) {
  Arena& arena = device_.arena();
  const ModuleSpec& row = *module.spec;
  const int64_t rows =
      row.role == Role::embedding || row.role == Role::head ? round_up(row.rows(), kVocabularyStep) : row.rows();
  const DType dtype = row.kind == Kind::norm ? blueprint_.arithmetic : blueprint_.storage;
  const int64_t ranks = ranks_of(row);
  spare_cols_ = std::max(spare_cols_, round_up(ranks, kMarginCols));
  if (row.bias)
    module.bias.value =
        arena.take(Purpose::weights, blueprint_.arithmetic, 1, row.kind == Kind::norm ? row.cols : rows);

  if (ranks > 0 && dtype == blueprint_.arithmetic && row.role != Role::head) {
    const int64_t before = arena.top();
    const Tensor tall = arena.take(Purpose::adapter, dtype, rows + ranks, row.cols, round_up(ranks, kMarginCols));
    const Tensor weight = module.weight.value = tall.head(rows);
    arena.reassign(Purpose::adapter, Purpose::weights,
                   std::min(round_up(weight.bytes(), Arena::kAlignment), arena.top() - before));
    Lora& lora = module.lora.emplace();
    lora.down = tall.row_range(rows, ranks);
    lora.up = weight.col_range(row.cols, ranks);
    lora.wide = weight.col_range(0, row.cols + ranks);
    lora.tall = tall;
    return;
  }
  module.weight.value = is_tied_head(spec(), row) ? find(Role::embedding)->weight.value
                                                  : arena.take(Purpose::weights, dtype, rows, row.cols);
  if (ranks > 0) {
    Lora& lora = module.lora.emplace();
    lora.down = arena.take(Purpose::adapter, blueprint_.arithmetic, ranks, row.cols);
    lora.up = arena.take(Purpose::adapter, blueprint_.arithmetic, rows, ranks);
  }
}

void Model::take_adapter() {
  const AdapterSpec& adapter = *blueprint_.adapter;
  const int64_t rank = adapter.padded_rank();
  int64_t count = 0;
  for (const ModuleSpec& row : spec().table) {
    for (const Slice& slice : row.slices)
      count += adapter.modules.contains(slice.name) ? rank * (row.cols + slice.rows) : 0;
  }
  adapter_.value = device_.arena().take(Purpose::adapter, DType::f32, 1, count);
  if (blueprint_.trainable) adapter_.grad = device_.arena().take(Purpose::gradients, DType::f32, 1, count);

  int64_t offset = 0;
  const auto next = [&](int64_t rows, int64_t cols) {
    const int64_t at = std::exchange(offset, offset + rows * cols);
    return Parameter{adapter_.value.view(at, rows, cols),
                     adapter_.grad ? adapter_.grad.view(at, rows, cols) : Tensor{}};
  };
  for (Module& module : modules_) {
    if (!module.lora) continue;
    Lora& lora = *module.lora;
    lora.scale = adapter.scale();
    lora.key = derive_key(0, &module - modules_.data());
    const Parameter a = lora.stacked_a = next(lora.ranks(), module.spec->cols);
    int64_t first_row = 0;
    for (const Slice& slice : module.spec->slices) {
      const int64_t first_rank = rank * std::ssize(lora.slices);
      if (adapter.modules.contains(slice.name)) {
        const Parameter own_a{a.value.row_range(first_rank, rank), a.grad.row_range(first_rank, rank)};
        lora.slices.push_back({slice.name, first_row, first_rank, own_a, next(slice.rows, rank)});
      }
      first_row += slice.rows;
    }
  }
}

void Model::take_gradients() {
  const auto take = [this](const Tensor& value) {
    return device_.arena().take(Purpose::gradients, DType::f32, value.rows, value.cols);
  };
  for (Module& module : modules_) {
    module.weight.grad =
        is_tied_head(spec(), *module.spec) ? find(Role::embedding)->weight.grad : take(module.weight.value);
    if (module.bias.value) module.bias.grad = take(module.bias.value);
  }
}

std::vector<NamedTensor> named_slices(const Module& module, bool bias) {
  const ModuleSpec& spec = *module.spec;
  if (bias && !spec.bias) return {};
  const Tensor& whole = bias ? module.bias.value : module.weight.value;
  const std::string suffix = bias ? ".bias" : ".weight";
  if (spec.kind == Kind::norm) return {{spec.slices[0].name + suffix, whole, true}};
  std::vector<NamedTensor> tensors;
  int64_t first = 0;
  for (const Slice& slice : spec.slices) {
    tensors.push_back(
        {slice.name + suffix, bias ? whole.col_range(first, slice.rows) : whole.row_range(first, slice.rows), bias});
    first += slice.rows;
  }
  return tensors;
}

std::vector<NamedTensor> Model::base_tensors() const {
  std::vector<NamedTensor> tensors;
  for (const Module& module : modules_) {
    if (is_tied_head(spec(), *module.spec)) continue;
    for (const bool bias : {false, true}) std::ranges::move(named_slices(module, bias), std::back_inserter(tensors));
  }
  return tensors;
}

std::vector<NamedTensor> Model::adapter_tensors() const {
  std::vector<NamedTensor> tensors;
  for (const Module& module : modules_) {
    if (!module.lora) continue;
    const int64_t rank = blueprint_.adapter->options.r;
    for (const LoraSlice& slice : module.lora->slices) {
      tensors.push_back({concat("base_model.model.", slice.name, ".lora_A.weight"), slice.a.value.head(rank)});
      tensors.push_back({concat("base_model.model.", slice.name, ".lora_B.weight"), slice.b.value.col_range(0, rank)});
    }
  }
  return tensors;
}

std::vector<Trainable> Model::trainables() const {
  if (blueprint_.adapter) return {{adapter_, true, adapter_tensors()}};
  std::vector<Trainable> runs;
  for (const Module& module : modules_) {
    if (is_tied_head(spec(), *module.spec)) continue;
    runs.push_back({module.weight, module.spec->kind != Kind::norm, named_slices(module, false)});
    if (module.bias.value) runs.push_back({module.bias, false, named_slices(module, true)});
  }
  return runs;
}

Model Model::bare() const {
  Model view = *this;
  for (Module& module : view.modules_) module.lora.reset();
  return view;
}

Model Model::frozen() const {
  const auto like = [this](const Tensor& t) {
    return t ? device_.arena().take(Purpose::reference, t.dtype, t.rows, t.cols) : t;
  };
  Model copy = *this;
  for (Module& module : copy.modules_) {
    if (module.lora) {
      module.lora = Lora{.down = like(module.lora->down), .up = like(module.lora->up)};
    } else if (!blueprint_.adapter) {
      module.weight = is_tied_head(spec(), *module.spec) ? copy.find(Role::embedding)->weight
                                                         : Parameter{like(module.weight.value)};
      module.bias = {like(module.bias.value)};
    }
  }
  return copy;
}

void Model::freeze(const Model& original) {
  const auto copy = [this](const Tensor& to, const Tensor& from) {
    if (to.data != from.data) device_.run(Copy{to, from});
  };
  for (size_t i = 0; i < modules_.size(); ++i) {
    const Module& to = modules_[i];
    const Module& from = original.modules_[i];
    copy(to.weight.value, from.weight.value);
    copy(to.bias.value, from.bias.value);
    if (!to.lora || !from.lora) continue;
    copy(to.lora->down, from.lora->down);
    copy(to.lora->up, from.lora->up);
  }
}

void Model::set_constants() {
  if (frequencies_) device_.upload(frequencies_, spec().frequencies);
}

void Model::randomise_base(uint64_t seed) {
  constexpr float kRadius = 0.0346F;  // a deviation of 0.02, as transformers starts with
  uint64_t key = derive_key(seed, Stream::weights);
  for (const NamedTensor& named : base_tensors()) {
    const bool is_gain = named.is_vector && named.name.ends_with(".weight");
    key = derive_key(key, 0);
    device_.run(FillRandom{named.tensor, key, is_gain ? 1.F : 0.F, named.is_vector ? 0 : kRadius});
  }
}

void Model::start_adapter(uint64_t seed) {
  for (const Module& module : modules_) {
    if (!module.lora) continue;
    for (const LoraSlice& slice : module.lora->slices) {
      const Tensor a = slice.a.value.head(blueprint_.adapter->options.r);
      const uint64_t key = derive_key(derive_key(seed, Stream::adapter), module.lora->key + slice.first_row);
      device_.run(FillRandom{a, key, 0, 1 / std::sqrt(static_cast<float>(a.cols))});
    }
  }
}

void Model::refresh_adapter() {
  if (!blueprint_.adapter) return;
  device_.replay(kRefreshRecording, [this] {
    for (const Module& module : modules_) {
      if (!module.lora) continue;
      const Lora& lora = *module.lora;
      device_.run(Copy{lora.down, lora.stacked_a.value});
      for (const LoraSlice& slice : lora.slices) {
        const Tensor& b = slice.b.value;
        device_.run(
            Copy{lora.up.row_range(slice.first_row, b.rows).col_range(slice.first_rank, b.cols), b, lora.scale});
      }
    }
  });
}

}  // namespace onefit
