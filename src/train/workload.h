// What a job asks of the planner.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "onefit/options.h"

namespace onefit {

/// Of rows that come in groups with a prompt in common.
struct GroupWorkload {
  int64_t size = 1;
  int64_t typical_prompt = 0;
  int64_t most_rows = 0;  ///< That the largest group takes of a micro-batch.
  bool shared = false;    ///< Whether a prompt is computed once.
  bool whole = false;     ///< Whether the loss needs each group within one micro-batch.
};

struct TrainingWorkload {
  int64_t length = 0;                 ///< Of the longest row.
  int64_t step_tokens = 0;            ///< The most in an optimiser step.
  int64_t step_sequences = 0;         ///< Likewise.
  std::vector<int64_t> typical_step;  ///< Its rows' lengths, by which speeds are compared.
  double target_share = 1;            ///< Of the tokens, those that enter the loss.
  int64_t global_batch = 0;           ///< Rows, pairs or completions in an optimiser step.
  int64_t steps = 0;                  ///< Of the whole run.
  double steps_per_rollout = 1;
  GroupWorkload groups;
  bool dropout = true;                        ///< Whether an adapter's is applied.
  bool reference = false;                     ///< Whether it needs `Replica::reference`.
  ImageLoad most_images{}, typical_images{};  ///< Of a row.
  int64_t largest_image = 0;                  ///< In tokens.
};

struct GenerationWorkload {
  int64_t least_length = 0;            ///< `max_model_len` must be at least this,
  int64_t most_length = 0;             ///< and is raised towards this as memory allows.
  std::optional<int64_t> sequences{};  ///< More at once would be of no use.
  int64_t typical_length = 0;          ///< KV pages are wanted for each sequence to grow this long.
  int64_t group = 1;                   ///< So many sequences share
  int64_t shared_prompt = 0;           ///< a prompt of this length.
  bool incidental = false;             ///< It makes do with the memory that the other phases need anyway.
  int64_t spare_pages = 0;             ///< Wanted beyond those of the sequences.
  int64_t lookahead = 1;               ///< So many times `sequences` can run at once, if memory allows.
};

struct Workload {
  std::optional<TrainingWorkload> training;
  GenerationWorkload generation;
  std::vector<ModelOptions> reward_models;
  std::optional<ModelOptions> teacher;          ///< Whose distribution is the target, in place of the labels.
  int64_t host_bytes = 0;                       ///< Of the data's index, and of rollouts.
  std::string length_option = "max_model_len";  ///< The option that would shorten sequences,
  int64_t length_floor = 2;                     ///< and how far it could.
};

}  // namespace onefit
