#include "checkpoint/new_weights.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "checkpoint/inventory.h"
#include "model/state_dict.h"
#include "ops/ops.h"

namespace onefit {
namespace {

bool is_weight_of(const ModuleSpec& module, const std::string& name) { return name == module.name() + ".weight"; }

bool has_row_per_token(const ModelSpec& spec, const std::string& name) {
  return is_weight_of(spec.embedding(), name) || (spec.task == Task::language && is_weight_of(spec.head(), name));
}

bool has_grown(const ModelSpec& spec) { return spec.stored_vocabulary > 0 && spec.stored_vocabulary < spec.vocabulary; }

void fill_new_rows(Device& device, const NamedTensor& named, const StoredTensor& stored) {
  const int64_t old_rows = stored.shape[0];
  const Arena::Scope scope(device.arena());
  const Tensor mean = device.arena().take(Purpose::staging, DType::f32, 1, named.tensor.cols);
  device.upload(mean, mean_row(stored, 0, old_rows));
  device.for_shards([&](int shard) {
    for (const ShardBlock& block : named.blocks(shard)) {
      for (int64_t row = std::max<int64_t>(0, old_rows - block.rows.whole); row < block.rows.size; ++row)
        device.run(Copy{named.tensor.row_range(block.rows.own + row, 1), mean});
    }
  });
}

}  // namespace

std::optional<NamedTensor> stored_part(const ModelSpec& spec, NamedTensor named) {
  if (spec.has_new_head && is_weight_of(spec.head(), named.name)) return {};
  if (!has_grown(spec) || !has_row_per_token(spec, named.name)) return named;
  if (named.row_sharding.empty()) {
    named.tensor = named.tensor.head(spec.stored_vocabulary);
  } else {
    named.row_sharding[0].size = spec.stored_vocabulary;
  }
  return named;
}

std::vector<NamedTensor> stored_base_tensors(const Model& model) {
  std::vector<NamedTensor> tensors;
  for (NamedTensor& named : base_tensors(model)) {
    if (auto part = stored_part(model.spec(), std::move(named))) tensors.push_back(std::move(*part));
  }
  return tensors;
}

TensorIndex without_lost_rows(const ModelSpec& spec, TensorIndex index) {
  if (spec.stored_vocabulary <= spec.vocabulary) return index;
  for (const ModuleSpec* module : {&spec.embedding(), &spec.head()}) {
    const StoredTensor* stored = index.find(module->name() + ".weight");
    if (stored != nullptr && stored->shape == Shape{spec.stored_vocabulary, module->cols})
      index.tensors.at(stored->name).shape[0] = spec.vocabulary;
  }
  return index;
}

void fill_new_weights(const Model& model, const TensorIndex& index, uint64_t seed) {
  constexpr float kRadius = 0.0346F;
  const ModelSpec& spec = model.spec();
  if (spec.has_new_head)
    model.device().run(FillRandom{model.head().weight.matrix().head(1), derive_key(seed, Stream::weights), 0, kRadius});
  if (!has_grown(spec)) return;
  for (const NamedTensor& named : base_tensors(model)) {
    if (has_row_per_token(spec, named.name)) fill_new_rows(model.device(), named, index.at(named.name));
  }
}

bool is_copy_of(const ModelSpec& spec, TensorEntry copy, TensorEntry stored, const std::vector<int32_t>& ignored) {
  constexpr float kBf16Rounding = 0x1p-7F;  // the base may have been opened in another dtype
  constexpr float kNoise = 1e-4F;           // transformers adds far less to the mean
  if (stored.shape.size() != 2 || copy.shape != Shape{spec.vocabulary, stored.shape[1]}) return false;
  const int64_t kept = std::min(spec.vocabulary, stored.shape[0]);
  const std::vector<float> mean = kept < spec.vocabulary ? mean_row(stored, 0, kept) : std::vector<float>();
  const auto is_close = [](float a, float b) { return std::abs(a - b) <= kBf16Rounding * std::abs(a) + kNoise; };
  for (int64_t row = kept; row < spec.vocabulary; ++row) {
    if (std::ranges::count(ignored, row) == 0 && !std::ranges::equal(mean, mean_row(copy, row, 1), is_close))
      return false;
  }
  copy.shape[0] = stored.shape[0] = kept;
  return have_same_values(copy, stored, kBf16Rounding);
}

}  // namespace onefit
