// A model that lives in a trainer's arena, and is only run.
#pragma once

#include "planner/job.h"

namespace onefit {

class FrozenModel {
 public:
  /// Takes memory for the weights and the adapter, on that account, and runs no op.
  FrozenModel(Device& device, FrozenSource source, Purpose purpose);
  FrozenModel(const FrozenModel&) = delete;
  FrozenModel& operator=(const FrozenModel&) = delete;
  ~FrozenModel() = default;

  const Model& model() const { return model_; }
  const ModelOptions& source() const { return source_.source; }

  /// Checks the headers of its files.
  void check() const;
  void load(uint64_t seed);

  /// Takes as much memory as `load` does.
  void run_dummy_load() const;

 private:
  FrozenSource source_;
  Model model_;
};

}  // namespace onefit
