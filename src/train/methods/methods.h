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
  bool has_adapter = false;
  int32_t padding_token = -1;
  int64_t expert_choices = 0;  ///< Of a token, in all layers.
};

/// Supervised fine-tuning: the negative log-likelihood of the labels.
std::unique_ptr<Method> make_sft(const ModelLimits& model, const TrainOptions& train, SftOptions options,
                                 Feed<Row> rows, Rows eval_rows, std::vector<std::string>& notes);

/// DPO: widens, over the reference's, the policy's preference for the chosen completion of each pair.
std::unique_ptr<Method> make_dpo(const ModelLimits& model, const TrainOptions& train, DpoOptions options,
                                 Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                 std::vector<std::string>& notes);

/// Online DPO: the same, on pairs that the policy has just made.
std::unique_ptr<Method> make_online_dpo(const ModelLimits& model, const TrainOptions& train, OnlineDpoOptions options,
                                        Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                                        std::vector<std::string>& notes);

/// GRPO: samples a group of completions for each prompt, and moves towards the better ones.
std::unique_ptr<Method> make_grpo(const ModelLimits& model, const TrainOptions& train, GrpoOptions options,
                                  Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                                  std::vector<std::string>& notes);

/// RLOO: the same, with the mean of the group's other rewards as the baseline, and one ratio for a whole completion.
std::unique_ptr<Method> make_rloo(const ModelLimits& model, const TrainOptions& train, RlooOptions options,
                                  Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                                  std::vector<std::string>& notes);

/// KTO: makes desirable completions likelier than under the reference, and undesirable ones less so.
std::unique_ptr<Method> make_kto(const ModelLimits& model, const TrainOptions& train, KtoOptions options,
                                 Feed<Unpaired> examples, const std::vector<Unpaired>& eval_examples,
                                 std::vector<std::string>& notes);

/// ORPO: supervised fine-tuning on each pair's chosen row, which also raises its odds over the rejected one's.
std::unique_ptr<Method> make_orpo(const ModelLimits& model, const TrainOptions& train, OrpoOptions options,
                                  Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                  std::vector<std::string>& notes);

/// A reward model: raises the value of each pair's chosen side over that of its rejected one.
std::unique_ptr<Method> make_reward(const ModelLimits& model, const TrainOptions& train, RewardOptions options,
                                    Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                    std::vector<std::string>& notes);

/// Distillation: samples a completion for each prompt, and moves towards a teacher's distribution at each of its
/// tokens.
std::unique_ptr<Method> make_distillation(const ModelLimits& model, const TrainOptions& train,
                                          DistillationOptions options, Feed<Tokens> prompts,
                                          std::vector<Tokens> eval_prompts, std::vector<std::string>& notes);

/// The limits as the methods see them that train on given rows.
struct RowLimits {
  explicit RowLimits(const ModelLimits& model)
      : vocabulary(model.vocabulary.size), max_positions(model.max_positions), max_model_len(model.max_model_len) {}

  /// The length to which rows are cut, if `max_length` asks for a cut: that, or `max_model_len` if it is less.
  std::optional<int64_t> settle(std::optional<int64_t> max_length) const;

  /// The most tokens that a sequence can have.
  int64_t longest_allowed() const { return max_model_len.value_or(max_positions); }

  /// Refuses a data set whose longest row is longer than that.
  void check_length(const std::string& name, int64_t longest) const;

  /// Adds generation as a side line. With `max_model_len`, training gets room for rows of the settled `max_length`.
  Workload offline_workload(TrainingWorkload training, std::optional<int64_t> max_length) const;

  int64_t vocabulary;
  int64_t max_positions;
  std::optional<int64_t> max_model_len;
};

/// Rows or pairs. It bounds what the host holds while a whole data set is scored.
constexpr int64_t kScoredAtOnce = 4096;

constexpr const char* kNothingToEvaluate = "There is nothing to evaluate. Pass an eval_dataset.";

/// The data of an evaluation, which must be of the method's own kind.
template <class Kind>
const Kind& data_as(const Data& data, const char* kind) {
  require(std::visit([](const auto& items) { return !items.empty(); }, data), kNothingToEvaluate);
  require(std::holds_alternative<Kind>(data), "This trainer evaluates on ", kind, ".");
  return std::get<Kind>(data);
}

}  // namespace onefit
