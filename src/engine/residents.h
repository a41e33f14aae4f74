#pragma once

#include <memory>
#include <optional>

#include "train/step.h"

namespace onefit {

/// A device with what stays on it through every phase. The planner and the run build the same one, on different back
/// ends.
struct Residents {
  Residents(std::unique_ptr<Backend> backend, const Target& target, int64_t capacity, const Blueprint& blueprint)
      : device(std::move(backend), target, capacity), model(device, blueprint) {
    if (blueprint.trainable) optimizer.emplace(device, model);
  }

  Learner learner(const StepSettings& settings) { return {device, model, optimizer.value(), settings}; }

  Device device;
  Model model;
  std::optional<Optimizer> optimizer;
};

}  // namespace onefit
