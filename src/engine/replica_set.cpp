#include "engine/replica_set.h"

#include <algorithm>
#include <cstdlib>

#include "base/parallel.h"
#include "checkpoint/folders.h"
#include "checkpoint/load.h"
#include "checkpoint/stream.h"
#include "generate/generator.h"
#include "model/adapter.h"
#include "nn/dora.h"
#include "ops/ops.h"
#include "planner/admission.h"
#include "planner/refusal.h"

namespace onefit {

void ReplicaSet::load(const LoadListener& listener) {
  if (has_weights()) {
    prepare(replicas_);
  } else {
    // Until they are moved, a failure gives everything back.
    Replicas replicas = admit();
    try {
      in_parallel(replicas.size(), [&](size_t index) { fill(replicas[index], index == 0 ? listener : nullptr); });
    } catch (...) {
      job_.placement.stop_workers();  // one shard may be in a collective that the others never get
      throw;
    }
    replicas_ = std::move(replicas);
  }
  for (ReplicaState& state : replicas_) state.auxiliary.value().fill(job_.weight_seed);
  job_.placement.await_workers();
  is_ready_ = true;
  update_accounts();
  poison();
}

/// Takes all the memory that the run starts with, that of the driver included, on every rank or on none.
Replicas ReplicaSet::admit() {
  const Placement& placement = job_.placement;
  const AdmissionLock lock(placement, layout_.first_commit + placement.target().overhead());
  require_room(job_, layout_.plan, layout_.first_commit);
  // The next trainer may need a larger arena, and the weights cannot move.
  reserved_ = std::max(layout_.arena, job_.model_config.trainable ? placement.address_space() : 0);
  Replicas replicas;
  for (int index = 0; index < placement.replicas(); ++index) {
    replicas.emplace_back(placement.make_backend(index), placement.target(), reserved_, job_.model_config, index);
  }
  // Apart from the rest, so that the rest can be released.
  for (ReplicaState& state : replicas) commit(state.device, state.device.arena().top());
  prepare(replicas);
  return replicas;
}

void ReplicaSet::commit(Device& device, int64_t bytes) const {
  if (!device.commit(bytes)) refuse_commit(job_, layout_.plan, layout_.first_commit);
}

/// Workers keep their own.
void ReplicaSet::update_accounts() { entry_.set(job_.placement.names().size() == 1 ? committed() : 0); }

/// Takes the part of the arena in which the phases run.
void ReplicaSet::prepare(Replicas& replicas) const {
  for (ReplicaState& state : replicas) {
    state.device.arena().set_capacity(layout_.arena);
    state.auxiliary.reset();
    commit(state.device, layout_.first_commit);
  }
  in_parallel(replicas.size(), [&](size_t index) {
    ReplicaState& state = replicas[index];
    Device& device = state.device;
    state.offload.reset();
    if (layout_.offload > 0) state.offload = device.host_memory(layout_.offload);
    if (device.target().is_gpu()) {
      if (!has_weights()) state.clear(device.arena().top());
      device.run(Fill{device.arena().range(device.arena().top(), device.committed())});
    }
    state.auxiliary.emplace(device, state.model, job_);
    state.model.host_experts().are_blank = !has_weights();
    if (device.target().is_gpu()) warm_up(state);
    state.model.host_experts().are_blank = false;
    device.arena().reset_peak();
  });
}

/// Makes the driver and the libraries take now all that they will take outside the arena. Loaded weights stay as they
/// are, since the one update has a learning rate of zero.
void ReplicaSet::warm_up(ReplicaState& state) const {
  Device& device = state.device;
  for (const Module& module : state.model.modules()) refresh_gains(device, module);
  run_dummy_save(state.model);
  for (const RewardModel& model : state.auxiliary.value().reward_models()) model.run_dummy();
  if (const auto& settings = layout_.training) {
    const Replica replica = state.replica();
    const double target_share = job_.workload.training.value().target_share;
    // Libraries pick their kernels by size.
    for (int64_t tokens = settings->tokens; tokens > 1; tokens /= 2) {
      run_dummy_micro_batch(replica, *settings, tokens, target_share, true);
    }
    run_dummy_micro_batch(replica, *settings, settings->length, target_share, false);
    replica.optimizer.finish_sending();
    replica.optimizer.update({}, 0, 1);
  }
  if (layout_.generation)
    Generator(device, state.model, *layout_.generation, job_.vocabulary, state.auxiliary.value().draft_model())
        .warm_up();
}

void ReplicaSet::fill(ReplicaState& state, const LoadListener& listener) const {
  const ModelOptions& source = job_.source;
  Device& device = state.device;
  Model& model = state.model;
  state.clear(device.arena().top());
  load_base(device, model, source, job_.weight_seed, listener);
  if (source.adapter.empty()) {
    init_adapter(model, job_.options.seed);
  } else {
    load_tensors(device, index_adapter(model.spec(), adapter_tensors(model), source.adapter, source.adapter_tensors),
                 adapter_tensors(model));
  }
  if (state.optimizer) load_first_masters(model, source, state.optimizer->masters());
  refresh_adapter(model);
}

void ReplicaSet::poison() {
  const char* wanted = std::getenv("ONEFIT_POISON");
  if (wanted == nullptr || std::string_view(wanted) != "1") return;
  for (ReplicaState& state : replicas_) {
    Device& device = state.device;
    device.run(Fill{device.arena().range(device.arena().top(), device.committed()), 0xFF});
  }
}

void ReplicaSet::unload() {
  is_ready_ = false;
  replicas_.clear();
  entry_.set(0);
}

void ReplicaSet::commit_for(const Job& next, const PlannedJob& layout) {
  require(layout.arena <= reserved_, "An arena of ", format_bytes(layout.arena), " passes the ",
          format_bytes(reserved_), " of addresses that could be reserved. Lower memory_budget, or raise `ulimit -v`.");
  for (ReplicaState& state : replicas_) {
    if (!state.device.commit(layout.arena)) refuse_commit(next, layout.plan, layout.arena);
  }
}

void ReplicaSet::release_phases() {
  for (ReplicaState& state : replicas_) {
    state.auxiliary.reset();
    state.device.release(state.device.arena().top());
  }
  is_ready_ = false;
}

void ReplicaSet::add_usage(MemoryReport& report) {
  const Placement& placement = job_.placement;
  for (size_t rank = 0; DeviceUsage usage : placement.surroundings()) {
    if (has_weights()) {
      const Device& device = replicas_[rank / placement.shards()].device;
      usage.arena = device.committed();
      usage.peak = device.arena().peak();
      usage.parts = device.arena().peak_parts();
    }
    report[placement.names()[rank++]] = std::move(usage);
  }
}

}  // namespace onefit
