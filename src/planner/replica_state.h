// What stays on a device through every phase. The planner and the run build the same, on different back ends.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "planner/reward_model.h"
#include "train/step.h"

namespace onefit {

/// The models that one job needs beside the policy. They lie above it, and leave with the job.
class AuxiliaryModels {
 public:
  /// Takes their memory, and runs no op.
  AuxiliaryModels(Device& device, const Model& policy, const Job& job);

  /// The reference becomes the policy as it is now.
  void fill(uint64_t seed);

  const Model* reference() const { return reference_ ? &*reference_ : nullptr; }
  const FrozenModel* teacher() const { return teacher_ ? &*teacher_ : nullptr; }
  const std::deque<RewardModel>& reward_models() const { return reward_models_; }
  const Model* draft_model() const { return draft_model_ ? &*draft_model_ : nullptr; }

 private:
  Device& device_;
  const Model& policy_;
  int64_t bottom_;
  Arena::Scope scope_;
  std::optional<Model> reference_;
  std::optional<FrozenModel> teacher_;
  std::deque<RewardModel> reward_models_;
  std::optional<FrozenSource> draft_;
  std::optional<Model> draft_model_;
};

struct ReplicaState {
  ReplicaState(std::unique_ptr<Backend> backend, const Target& target, int64_t capacity,
               const ModelConfig& model_config, int index = 0);

  Replica replica();

  /// Zeroes the policy and the optimiser, which end at `top` of the arena, with what they have offloaded.
  void clear(int64_t top);

  Device device;
  Model model;
  std::optional<Optimizer> optimizer;
  std::optional<AuxiliaryModels> auxiliary;
  HostMemory offload;  ///< For the inputs of offloaded layers.
};

}  // namespace onefit
