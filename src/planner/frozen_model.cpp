#include "planner/frozen_model.h"

#include "checkpoint/folders.h"
#include "checkpoint/load.h"
#include "model/adapter.h"

namespace onefit {
namespace {

Model take_model(Device& device, const ModelConfig& model_config, Purpose purpose) {
  Arena& arena = device.arena();
  const int64_t weights = arena.usage(Purpose::weights);
  const int64_t adapter = arena.usage(Purpose::adapter);
  Model model(device, model_config);
  arena.reassign(Purpose::weights, purpose, arena.usage(Purpose::weights) - weights);
  arena.reassign(Purpose::adapter, purpose, arena.usage(Purpose::adapter) - adapter);
  return model;
}

}  // namespace

FrozenModel::FrozenModel(Device& device, FrozenSource source, Purpose purpose)
    : source_(std::move(source)), model_(take_model(device, source_.model_config, purpose)) {}

void FrozenModel::check() const { check_files(model_, source()); }

void FrozenModel::load(uint64_t seed) { load_frozen(model_, source(), seed); }

void FrozenModel::run_dummy_load() const {
  onefit::run_dummy_load(model_);
  refresh_adapter(model_);
}

}  // namespace onefit
