// All that is known of a run before any weight is read.
#pragma once

#include <string>
#include <vector>

#include "generate/settings.h"
#include "model/model.h"
#include "planner/placement.h"
#include "train/workload.h"

namespace onefit {

/// A model that a job only runs: a reward model, a teacher, a draft model or an MTP head.
struct FrozenSource {
  ModelOptions source;
  ModelConfig model_config;
};

struct Job {
  ModelOptions source;
  EngineOptions options;
  Placement placement;
  ModelConfig model_config;
  Vocabulary vocabulary;
  Workload workload;
  std::vector<std::string> notes;
  std::vector<FrozenSource> classifiers{};  ///< The workload's reward models,
  std::optional<FrozenSource> teacher{};    ///< and its teacher.
  uint64_t weight_seed = 0;                 ///< Of dummy weights.
  bool generates = true;                    ///< False if another device does that for it, and for a reward model.
  bool grows = false;                       ///< Whether it takes KV pages only as requests need them.
  bool inherits = false;                    ///< Whether an earlier job has settled the model config.
  std::optional<FrozenSource> draft{};
};

/// Checks the options and reads the configs and the tensor headers. The workload is that of generation alone.
Job open_job(const ModelOptions& model, const EngineOptions& options, bool trainable,
             const Placement* earlier = nullptr);

/// A training job for the weights that `earlier` trains, whose arena has `inherited` bytes. An empty device and the
/// dtype "auto" mean the earlier ones; any other change to the weights or their place is refused.
Job open_next_job(const Job& earlier, int64_t inherited, ModelOptions model, EngineOptions options);

/// Has the optimiser keep its moments in 8 bits, or in 32.
void choose_moments(Job& job, bool compact);

/// Reads the configs of the workload's reward models and teacher.
void open_frozen_models(Job& job);

/// If `generation_device` names another device, moves the job's generation into a job for that one. An earlier such job
/// has `inherited` bytes in the placement `earlier`.
std::optional<Job> split_off_generation(Job& job, const Placement* earlier, int64_t inherited);

/// Makes the workload of all replicas that of one.
void share_workload(Job& job);

/// Sets the arithmetic and the storage, four bits included, that the source means on that device.
void choose_dtypes(ModelConfig& model_config, const ModelOptions& source, const Placement& placement);

/// The same for all of a job's models.
void choose_dtypes(Job& job);

/// Refuses what is not built for `tensor_parallel_size`.
void check_sharding(const Job& job);

/// Makes the tokenizer's end tokens end generation, also in the saved generation config.
void add_end_tokens(ModelSpec& spec, const ModelOptions& model);

}  // namespace onefit
