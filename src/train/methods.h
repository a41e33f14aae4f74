// The training methods. Each factory checks its options and its data, and adds to `notes` what the user should hear.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "generate/settings.h"
#include "train/method.h"

namespace onefit {

/// What a method must know of the model and the engine.
struct ModelLimits {
  const Vocabulary& vocabulary;
  int64_t max_positions = 0;
  std::optional<int64_t> max_model_len;  ///< If the user gave one. It is within `max_positions`.
};

/// Supervised fine-tuning: the negative log-likelihood of the labels.
std::unique_ptr<Method> make_sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Rows rows,
                                 Rows eval_rows, std::vector<std::string>& notes);

/// GRPO: each step samples a group of completions for each of its prompts, and moves towards the better ones.
std::unique_ptr<Method> make_grpo(const ModelLimits& model, const TrainOptions& train, GrpoOptions options,
                                  std::vector<Tokens> prompts, std::vector<std::string>& notes);

}  // namespace onefit
