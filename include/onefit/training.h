// What to train on and how. Names and defaults are those of transformers and TRL.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "onefit/generation.h"
#include "onefit/options.h"

namespace onefit {

/// The label of a token that stays out of the loss.
constexpr int32_t kNoLabel = -100;

struct Row {
  Tokens input_ids;
  Tokens labels;  ///< One for each id, unshifted. Empty means the ids themselves.
  /// For each target, optional: the experts that the policy is to take at the position before it.
  RoutedExperts routed_experts{};
};

using Rows = std::vector<Row>;

/// A prompt with a better and a worse completion.
struct Pair {
  Tokens prompt, chosen, rejected;
  double margin = 0;  ///< For a reward model: by how much the chosen one's value should be higher.
};

/// A prompt with one completion, and whether that is desirable.
struct Unpaired {
  Tokens prompt, completion;
  bool label = true;
};

/// What a trainer evaluates on: rows for SFT, prompts for the online trainers, pairs for DPO, ORPO and a reward
/// model, and unpaired completions for KTO.
using Data = std::variant<Rows, std::vector<Tokens>, std::vector<Pair>, std::vector<Unpaired>>;

/// Training data: all at once, or from a function that returns some more at each call and none at the end. A trainer
/// reads it once, and keeps the tokens in a temporary file.
template <class Item>
class Feed {
 public:
  using Source = std::function<std::vector<Item>()>;

  Feed(std::vector<Item> items = {}) : items_(std::move(items)) {}  // NOLINT(google-explicit-constructor)
  Feed(std::initializer_list<Item> items) : items_(items) {}
  explicit Feed(Source source) : source_(std::move(source)) {}

  /// `observer` sees each item as it is drained.
  void observe(std::function<void(const Item&)> observer) { observer_ = std::move(observer); }

  /// For a stream: `drain` ends once the trainer has so many examples.
  void stop_at(int64_t examples) { wanted_ = examples; }

  /// `kept` counts the examples that the items so far have made, where that is not one for each.
  template <class Take>
  void drain(const Take& take, const std::function<int64_t()>& kept = {}) {
    int64_t taken = 0;
    while (!items_.empty() || (source_ && !(items_ = source_()).empty())) {
      for (Item& item : std::exchange(items_, {})) {
        if (observer_) observer_(item);
        take(std::move(item));
        if (wanted_ && (kept ? kept() : ++taken) >= *wanted_) return;
      }
    }
  }

 private:
  std::vector<Item> items_;
  Source source_;
  std::function<void(const Item&)> observer_;
  std::optional<int64_t> wanted_;
};

/// What became of the training data.
struct DataPreview {
  Rows first;  ///< The first example as it is trained on: a row, the two sides of a pair, or a prompt with no labels.
  int64_t rows = 0;
  int64_t cut = 0;
  int64_t dropped = 0;
};

struct TrainOptions {
  std::filesystem::path output_dir = "trainer_output";
  int64_t per_device_train_batch_size = 8;
  int64_t gradient_accumulation_steps = 1;
  double num_train_epochs = 3;
  int64_t max_steps = -1;
  bool shuffle = true;
  bool streaming = false;  ///< The data may have no end, so no more of it is read than `max_steps` take.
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
  bool adam_8bit = false;    ///< The moments take a byte each, not four.
  double max_grad_norm = 1;  ///< Zero turns clipping off.

  /// Of a mixture of experts' balancing loss. Default: the model's.
  std::optional<double> router_aux_loss_coef{};

  /// TR-DPO, for a run with a reference model and no adapter: after every so many steps the reference moves that share
  /// of the way to the policy.
  bool sync_ref_model = false;
  double ref_model_mixup_alpha = 0.6;
  int64_t ref_model_sync_steps = 512;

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
  double eval_delay = 0;  ///< Steps or epochs, as `eval_strategy` counts, before the first evaluation.
  /// If there are any, the run calls `Hooks::evaluate_set` for each, and the factory's evaluation data is only planned
  /// for.
  std::vector<std::string> eval_set_names;
};

struct SftOptions {
  /// Longer rows are cut, and packs have this size. Default: rows stay whole, and packs have 1,024 tokens.
  std::optional<int64_t> max_length;
  std::string truncation_mode = "keep_start";  ///< Or "keep_end".
  bool packing = false;
  std::string packing_strategy = "bfd";  ///< Or "bfd_split" or "wrapped".
  std::optional<bool> eval_packing;      ///< Default: `packing`.
  /// NEFTune: in training, a row's embeddings get uniform noise of up to this over sqrt(its length * their width).
  std::optional<double> neftune_noise_alpha;
  std::string loss_type = "nll";      ///< Or "dft", which weighs each target by its probability.
  double label_smoothing_factor = 0;  ///< The share of each target that is spread evenly over the vocabulary.
};

/// What the trainers that sample their own completions have in common.
struct OnlineOptions {
  SamplingParams sampling;                  ///< Its `n` and `max_tokens` are set by the trainer.
  std::vector<std::string> reward_names;    ///< One for each list that the reward hook returns.
  std::vector<double> reward_weights;       ///< Default: all one.
  std::vector<ModelOptions> reward_models;  ///< Sequence classifiers, planned and loaded for `Engine::score`.
  bool share_prompts = true;                ///< Computes a prompt once for its completions. The gradient is the same.
  /// GRPO: `Hooks::rollouts` will make them, so the plan has room for rows of `max_model_len` if that is given.
  bool given_rollouts = false;
};

/// What GRPO and RLOO have in common: each compares the completions of a prompt with each other.
struct GroupOptions : OnlineOptions {
  int num_generations = 8;
  std::optional<int> num_generations_eval;      ///< Default: `num_generations`.
  std::optional<int64_t> max_prompt_length;     ///< A longer prompt keeps its end.
  int64_t max_completion_length = 512;          ///< Tool replies included.
  std::optional<int64_t> steps_per_generation;  ///< Batches sampled at once. Default: `gradient_accumulation_steps`.
  int64_t num_iterations = 1;                   ///< How often each is trained on.
  std::optional<int64_t> max_tool_calling_iterations;

  bool mask_truncated_completions = false;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;  ///< Default: `epsilon`.
  double beta = 0;                     ///< Of the KL to the policy as it was at the start.
  bool disable_dropout = false;
  /// GRPO: the most updates between the sampling of a token and the training on it. Zero is on-policy.
  int64_t max_staleness = 0;
};

/// What GRPO does with the entropy of each position.
struct EntropyOptions {
  double top_entropy_quantile = 1;  ///< Only this share of a batch's tokens, those of most entropy, enter the loss.
  double entropy_coef = 0;          ///< Of the mean entropy that is taken from the loss.
  /// The coefficient then rises by `entropy_coef_delta` after a step whose entropy is at most `entropy_target`, and
  /// counts in the next one. After any other it falls, and does not count.
  bool use_adaptive_entropy = false;
  double entropy_coef_min = 0;
  double entropy_coef_max = 1;
  double entropy_coef_delta = 0.005;
  double entropy_target = 0.2;
};

struct GrpoOptions : GroupOptions {
  std::string scale_rewards = "group";                             ///< Or "batch" or "none".
  std::string multi_objective_aggregation = "sum_then_normalize";  ///< Or "normalize_then_sum".
  std::string loss_type = "dapo";                                  ///< docs/grpo.md lists them.
  std::string importance_sampling_level = "token";                 ///< Or "sequence".
  std::optional<double> delta;                                     ///< Caps the ratio under a negative advantage too.
  bool use_bias_correction_kl = true;
  /// A completion with a negative advantage is left out once its mean log-probability has fallen by more than this.
  std::optional<double> off_policy_mask_threshold;
  double sapo_temperature_pos = 1;  ///< `_pos` is for a positive advantage, and `_neg` for a negative one.
  double sapo_temperature_neg = 1.05;
  double vespo_k_pos = 2;
  double vespo_k_neg = 3;
  double vespo_lambda_pos = 3;
  double vespo_lambda_neg = 2;
  EntropyOptions entropy;
};

/// The KL is taken from the reward, and the ratio is that of a whole completion.
struct RlooOptions : GroupOptions {
  RlooOptions() {
    num_generations = 2;
    beta = 0.05;
  }

  bool normalize_advantages = false;      ///< Over all the completions that are sampled together.
  std::vector<double> reward_clip_range;  ///< Empty, or the least and the most.
};

/// Each prompt gets two completions, which the judge hook or else the reward hook ranks.
struct OnlineDpoOptions : OnlineOptions {
  int64_t max_new_tokens = 64;
  /// A prompt that leaves no room in it for `max_new_tokens` keeps its end. Default: prompts stay whole.
  std::optional<int64_t> max_length;
  std::vector<double> beta{0.1};              ///< One for each epoch; the last serves for the rest.
  std::string loss_type = "sigmoid";          ///< Or "ipo".
  std::string judge_name;                     ///< Set this or `reward_names`.
  std::optional<double> missing_eos_penalty;  ///< Taken from the reward of a completion that did not end.
  bool disable_dropout = true;
};

/// On-policy distillation: the student samples, and learns the teacher's distribution at each token of its own.
struct DistillationOptions {
  ModelOptions teacher;     ///< It must have the student's tokenizer.
  SamplingParams sampling;  ///< Its temperature is also that of both distributions.
  double beta = 1;          ///< Of the generalised Jensen-Shannon divergence: 0 is the forward KL, and 1 the reverse.
  std::optional<int64_t> max_prompt_length;  ///< A longer prompt keeps its end.
  int64_t max_completion_length = 512;
  bool disable_dropout = false;
};

struct DpoOptions {
  std::optional<int64_t> max_length;              ///< Of a prompt with one completion. Default: no cut.
  std::string truncation_mode = "keep_start";     ///< Or "keep_end".
  std::vector<std::string> loss_type{"sigmoid"};  ///< Summed. docs/dpo.md lists them.
  std::vector<double> loss_weights;               ///< Default: all one.
  double beta = 0.1;
  double label_smoothing = 0;  ///< Of "robust", "exo_pair", "aot" and "aot_unpaired".
  double discopop_tau = 0.05;
  /// Scores all pairs before the first step, in place of holding a reference model. Default: if there is no adapter
  /// and no `sync_ref_model`.
  std::optional<bool> precompute_ref_log_probs;
  bool disable_dropout = true;
  bool share_prompts = true;
};

struct KtoOptions {
  std::optional<int64_t> max_length;  ///< Of a prompt with its completion. Default: no cut.
  /// Or "apo_zero_unpaired", which has no KL term. That term needs `TrainOptions::shuffle` off.
  std::string loss_type = "kto";
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  int64_t per_device_eval_batch_size = 8;        ///< The KL term is a mean over a batch.
  std::optional<bool> precompute_ref_log_probs;  ///< As in DPO.
  bool disable_dropout = true;
};

struct OrpoOptions {
  std::optional<int64_t> max_length;  ///< Of a prompt with one completion. Default: no cut.
  double beta = 0.1;                  ///< Of the odds ratio's loss, beside the chosen row's negative log-likelihood.
  bool disable_dropout = true;
};

/// The Bradley-Terry loss of a sequence classifier.
struct RewardOptions {
  std::optional<int64_t> max_length;      ///< Of a prompt with one completion. A longer pair is dropped.
  double center_rewards_coefficient = 0;  ///< Of the square of the sum of a pair's two values.
  bool disable_dropout = true;
  bool share_prompts = true;
};

/// What the model makes of one example.
struct Prediction {
  Tokens tokens{};               ///< SFT: the likeliest token after each one of the row.
  Tokens labels{};               ///< SFT: the row's, unshifted.
  std::vector<double> values{};  ///< A reward model: that of the chosen side, and that of the rejected one.
};

/// A completion, as hooks see it. Those of one prompt follow each other.
struct Rollout {
  int64_t row = 0;          ///< Which prompt it answers,
  bool evaluating = false;  ///< and whether that is one of the evaluation's.
  int64_t index = 0;        ///< Its place among those sampled together, which is its place in the reward hook's list.
  Tokens tokens;
  /// Where in `tokens` each turn starts: the model's at 0, and then a tool reply and the model's by turns.
  std::vector<int64_t> turn_starts{0};
};

/// A rollout that a hook has made.
struct GivenRollout {
  Tokens prompt, completion;
  std::vector<bool> is_own{};  ///< For each token of the completion, whether the policy made it. Empty means all.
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
  /// For each layer with experts, how many tokens each has been trained on since the run began or resumed.
  std::vector<std::vector<double>> expert_load{};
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

/// Calls from the training loop, on the thread that runs it. They may generate, evaluate and save. If one throws or
/// returns nonsense, the steps made so far are saved before the error goes on.
struct Hooks {
  /// The metrics are those of a `log` or `evaluate` event. What a `log` listener adds enters the history.
  std::function<void(Event, Metrics&, TrainerControl&)> on_event;
  /// May add files to a checkpoint before it takes its final name.
  std::function<void(const std::filesystem::path&)> on_checkpoint;

  /// Needed by GRPO and RLOO, and by Online DPO with no judge.
  std::function<Rewards(const std::vector<Rollout>&)> reward;
  /// Online DPO: for each two rollouts, 0 or 1 for the better one, or -1 to skip the pair.
  std::function<std::vector<int64_t>(const std::vector<Rollout>&)> judge;
  /// GRPO: gets the rollouts whose model has just ended a turn. For each it returns what to append before the model
  /// goes on, or nothing if the rollout is done. A reply that would leave no room for a new token is dropped, and ends
  /// it.
  std::function<std::vector<Tokens>(const std::vector<Rollout>&)> tools;
  /// GRPO and RLOO: told the advantages of the rollouts that `reward` has just scored.
  std::function<void(const std::vector<double>&)> on_advantages;

  /// Called often while scoring and sampling, with the engine busy. It may throw to interrupt them, and do nothing
  /// else.
  std::function<void()> poll{};

  /// GRPO, with `given_rollouts`: in place of sampling, makes each of these, which have no tokens yet.
  std::function<std::vector<GivenRollout>(const std::vector<Rollout>&)> rollouts{};

  /// Needed with `TrainOptions::eval_set_names`: returns `Trainer::evaluate` of that set, with the prefix `eval_NAME`.
  std::function<Metrics(const std::string& name)> evaluate_set{};
};

}  // namespace onefit
