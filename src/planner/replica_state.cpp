#include "planner/replica_state.h"

#include "checkpoint/folders.h"
#include "model/views.h"
#include "ops/ops.h"

namespace onefit {

AuxiliaryModels::AuxiliaryModels(Device& device, const Model& policy, const Job& job)
    : device_(device), policy_(policy), bottom_(device.arena().top()), scope_(device.arena()), draft_(job.draft) {
  if (job.workload.training && job.workload.training->reference) {
    // New LoRA adds nothing yet, so the base alone is the policy at the start.
    const bool is_new = job.source.lora && job.source.lora->modules_to_save.empty() &&
                        job.source.lora->trainable_token_indices.empty() && policy.config().adapter->biases.empty() &&
                        job.placement.inherited() == 0;
    reference_.emplace(is_new ? without_lora(policy) : frozen_copy(policy));
  }
  if (job.teacher) teacher_.emplace(device, *job.teacher, Purpose::teacher);
  for (const FrozenSource& classifier : job.classifiers) {
    reward_models_.emplace_back(device, classifier, job.workload.generation.most_length);
  }
  if (!draft_) return;
  const int64_t before = device.arena().top();
  draft_model_.emplace(device, draft_->model_config);
  device.arena().reassign(Purpose::weights, Purpose::draft_model, device.arena().top() - before);
}

void AuxiliaryModels::fill(uint64_t seed) {
  Arena& arena = device_.arena();
  if (arena.top() > bottom_) device_.run(Fill{arena.range(bottom_, arena.top())});
  if (reference_) copy_trained(*reference_, policy_);
  if (teacher_) teacher_->load(++seed);
  for (RewardModel& model : reward_models_) model.load(++seed);
  if (draft_) load_base(device_, *draft_model_, draft_->source, ++seed);
}

ReplicaState::ReplicaState(std::unique_ptr<Backend> backend, const Target& target, int64_t capacity,
                           const ModelConfig& model_config, int index)
    : device(std::move(backend), target, capacity), model(device, model_config) {
  if (model_config.trainable) optimizer.emplace(device, model, index);
}

Replica ReplicaState::replica() {
  const FrozenModel* teacher = auxiliary.value().teacher();
  return {device,
          model,
          optimizer.value(),
          auxiliary.value().reference(),
          offload.get(),
          teacher != nullptr ? &teacher->model() : nullptr};
}

void ReplicaState::clear(int64_t top) {
  device.run(Fill{device.arena().range(0, top)});
  model.clear_offloaded();
  if (optimizer) optimizer->reset();
}

}  // namespace onefit
