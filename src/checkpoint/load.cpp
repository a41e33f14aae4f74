#include "checkpoint/load.h"

#include <set>

#include "base/random.h"
#include "model/state_dict.h"
#include "weights/loader.h"

namespace onefit {
namespace {

void randomise(const Model& model, uint64_t seed, const std::function<bool(const NamedTensor&)>& is_wanted) {
  constexpr float kRadius = 0.0346F;  // a deviation of 0.02
  const std::vector<NamedTensor> tensors = base_tensors(model);
  std::map<std::string, float> means;
  for (const ModuleSpec& module : model.spec().table) {
    if (module.kind == ModuleKind::norm)
      means[module.weight_name(module.slices[0])] = module.norm.dummy_gain - module.norm.gain_offset;
    if (module.is_buffer) means[module.name()] = module.norm.dummy_gain;
  }
  // Random attention makes all tokens alike, and routers would send them to the same few experts. Large embeddings keep
  // them apart, as training does.
  const float embedding_gain = model.spec().mixture.layers > 0 && !model.spec().tied ? 512 : 1;
  const Loader loader(model.device(), tensors);
  std::map<std::string, uint64_t> keys;  // a head with its own copy of the embedding has the same name
  uint64_t last = derive_key(seed, Stream::weights);
  for (const NamedTensor& named : tensors) {
    last = derive_key(last, 0);
    const uint64_t key = keys.try_emplace(named.name, last).first->second;
    if (!is_wanted(named)) continue;
    const float radius = named.is_vector ? 0 : kRadius * (&named == tensors.data() ? embedding_gain : 1);
    model.device().for_shards([&](int shard) { loader.fill_random(named, shard, key, means[named.name], radius); });
  }
}

}  // namespace

void check_tensors(const TensorIndex& index, const std::vector<NamedTensor>& tensors) {
  for (const NamedTensor& named : tensors) check_stored(index, named);
}

void load_tensors(Device& device, const TensorIndex& index, const std::vector<NamedTensor>& tensors,
                  const LoadListener& listener) {
  check_tensors(index, tensors);
  const Loader loader(device, tensors);
  device.for_shards([&](int shard) {
    std::vector<Chunk> chunks;
    for (const NamedTensor& named : tensors) loader.add_chunks(index, named, shard, chunks);
    read_ahead(device, chunks, shard == 0 ? listener : nullptr);
  });
  device.wait();
  loader.require_no_overflow();
}

void randomise_base(const Model& model, uint64_t seed) {
  randomise(model, seed, [](const NamedTensor& /*named*/) { return true; });
}

void run_dummy_load(const Model& model) {
  std::set<std::tuple<int64_t, int64_t, bool>> seen;
  randomise(model, 0, [&seen](const NamedTensor& named) {
    return seen.emplace(named.tensor.rows, named.tensor.cols, named.quantized != nullptr).second;
  });
}

}  // namespace onefit
