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

/// Sets the arithmetic and the storage that `source.dtype` means on the job's device.
void choose_dtypes(Job& job);

}  // namespace onefit
