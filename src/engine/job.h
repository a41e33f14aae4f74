// All that is known of a run before any weight is read.
#pragma once

#include <string>
#include <vector>

#include "engine/placement.h"
#include "generate/settings.h"
#include "model/model.h"
#include "train/demand.h"

namespace onefit {

struct Job {
  ModelOptions source;
  EngineOptions options;
  Placement placement;
  Blueprint blueprint;
  Vocabulary vocabulary;
  Demand demand;
  std::vector<std::string> notes;
};

/// Checks the options and reads the configs and the tensor headers. The demand is that of generation alone.
Job open_job(const ModelOptions& model, const EngineOptions& options, bool trainable);

/// A training job for the weights that `earlier` trains, whose arena has `inherited` bytes. An empty device and the
/// dtype "auto" mean the earlier ones; any other change to the weights or their place is refused.
Job open_next_job(const Job& earlier, int64_t inherited, ModelOptions model, EngineOptions options);

/// Sets the arithmetic and the storage that `source.dtype` means on the job's device.
void choose_dtypes(Job& job);

}  // namespace onefit
