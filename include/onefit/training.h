// What to train on and how. Names and defaults are those of transformers and TRL.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "onefit/generation.h"

namespace onefit {

/// The label of a token that stays out of the loss.
constexpr int32_t kNoLabel = -100;

struct Row {
  Tokens input_ids;
  Tokens labels;  ///< One for each id, unshifted. Empty means the ids themselves.
};

using Rows = std::vector<Row>;

struct TrainOptions {
  std::filesystem::path output_dir = "trainer_output";
  int64_t per_device_train_batch_size = 8;
  int64_t gradient_accumulation_steps = 1;
  double num_train_epochs = 3;
  int64_t max_steps = -1;
  bool shuffle = true;
  bool dataloader_drop_last = false;
  uint64_t seed = 42;
  std::optional<uint64_t> data_seed;

  double learning_rate = 2e-5;
  /// linear, cosine, cosine_with_restarts, cosine_with_min_lr, polynomial, inverse_sqrt, constant or
  /// constant_with_warmup.
  std::string lr_scheduler_type = "linear";
  std::map<std::string, double> lr_scheduler_kwargs;
  double warmup_steps = 0;  ///< This and the other `_steps` are a share of the run when below one.
  double weight_decay = 0;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-8;
  double max_grad_norm = 1;  ///< Zero turns clipping off.

  std::string logging_strategy = "steps";  ///< Each strategy is "no", "steps" or "epoch".
  double logging_steps = 10;
  bool logging_first_step = false;
  std::string eval_strategy = "no";
  std::optional<double> eval_steps;  ///< Default: `logging_steps`.
  bool eval_on_start = false;
  std::string save_strategy = "steps";
  double save_steps = 500;
  std::optional<int64_t> save_total_limit;
  bool save_only_model = false;
  bool load_best_model_at_end = false;
  std::optional<std::string> metric_for_best_model;
  std::optional<bool> greater_is_better;
};

struct SftOptions {
  std::optional<int64_t> max_length = 1024;
  std::string truncation_mode = "keep_start";  ///< Or "keep_end".
  bool packing = false;
  std::string packing_strategy = "bfd";  ///< Or "bfd_split" or "wrapped".
  std::optional<bool> eval_packing;      ///< Default: `packing`.
};

struct GrpoOptions {
  int num_generations = 8;
  int64_t max_completion_length = 512;
  SamplingParams sampling;                ///< `n` and `max_tokens` come from the two fields above.
  std::vector<std::string> reward_names;  ///< One for each reward function.
  std::vector<double> reward_weights;     ///< Default: all one.
  std::string scale_rewards = "group";    ///< Or "batch" or "none".
  bool mask_truncated_completions = false;
};

/// A completion that waits for its rewards.
struct Rollout {
  int64_t row = 0;  ///< Which prompt it answers.
  Tokens tokens;
};

/// For each reward function, one value a rollout. NaN means that the function has no opinion.
using Rewards = std::vector<std::vector<double>>;
using Metrics = std::map<std::string, double>;

struct TrainerState {
  int64_t global_step = 0;
  int64_t max_steps = 0;
  double epoch = 0;
  int64_t num_train_epochs = 0;
  int64_t num_input_tokens_seen = 0;
  int64_t logging_steps = 0;
  int64_t eval_steps = 0;
  int64_t save_steps = 0;
  std::optional<double> best_metric;
  std::optional<int64_t> best_global_step;
  std::optional<std::string> best_model_checkpoint;
  std::vector<Metrics> log_history;
};

/// What the loop does next. A listener may change it.
struct TrainerControl {
  bool should_training_stop = false;
  bool should_epoch_stop = false;
  bool should_log = false;
  bool should_evaluate = false;
  bool should_save = false;
};

enum class Event { train_begin, epoch_begin, step_begin, step_end, log, evaluate, save, epoch_end, train_end };

/// Calls from the training loop, on the thread that runs it. They may generate, evaluate and save.
struct Hooks {
  /// The metrics are those of a `log` or `evaluate` event. What a `log` listener adds enters the history.
  std::function<void(Event, Metrics&, TrainerControl&)> on_event;
  /// May add files to a checkpoint before it takes its final name.
  std::function<void(const std::filesystem::path&)> on_checkpoint;
  /// Needed by GRPO.
  std::function<Rewards(const std::vector<Rollout>&)> reward;
};

}  // namespace onefit
