#include <cmath>
#include <utility>

#include "train/methods/group_method.h"
#include "train/methods/grpo_metrics.h"
#include "train/options.h"

namespace onefit {
namespace {

class Grpo final : public GroupMethod {
 public:
  Grpo(const ModelLimits& model, const TrainOptions& train, GrpoOptions options, Feed<Tokens> prompts,
       std::vector<Tokens> eval_prompts, std::vector<std::string>& notes)
      : GroupMethod(model, train, options, KlTerm::loss, std::move(prompts), std::move(eval_prompts), notes,
                    options.entropy),
        options_(std::move(options)) {}

  std::string name() const override { return "GRPO"; }

 private:
  Advantages advantages_of(const Rewards& rewards, std::span<const double> sums, std::span<const double> /*kl*/,
                           int64_t group) const override {
    if (options_.multi_objective_aggregation == "sum_then_normalize") {
      return group_advantages(sums, group, options_.scale_rewards);
    }
    Rewards normalised;
    for (const std::vector<double>& values : rewards) {
      std::vector<double>& own = normalised.emplace_back(group_advantages(values, group, "group").values);
      for (size_t i = 0; i < own.size(); ++i) own[i] = std::isnan(values[i]) ? values[i] : own[i];
    }
    return group_advantages(rollouts().weighted_sums(normalised), std::ssize(sums), "group");
  }

  PolicyLoss loss_of(double advantage, const PolicyLogProbs& logprobs) const override {
    return policy_loss(options_, advantage, logprobs);
  }

  double normaliser(const PolicyCounts& counts) const override { return policy_normaliser(options_, counts); }

  void add_batch_metrics(std::span<const Scored> batch, double completions, Averages& metrics) const override {
    PolicyMetrics sums(options_);
    for (const auto& [scores, loss] : batch) sums.add(*scores, loss);
    sums.report(completions, metrics);
  }

  GrpoOptions options_;
};

}  // namespace

std::unique_ptr<Method> make_grpo(const ModelLimits& model, const TrainOptions& train, GrpoOptions options,
                                  Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                                  std::vector<std::string>& notes) {
  settle_group_options("GRPO", options);
  require_one_of("scale_rewards", options.scale_rewards, {"group", "batch", "none"});
  require_one_of("multi_objective_aggregation", options.multi_objective_aggregation,
                 {"sum_then_normalize", "normalize_then_sum"});
  require_one_of("loss_type", options.loss_type,
                 {"dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"});
  require_one_of("importance_sampling_level", options.importance_sampling_level, {"token", "sequence"});
  check_amount("delta", options.delta.value_or(0));
  check_amount("off_policy_mask_threshold", options.off_policy_mask_threshold.value_or(0));
  check_positive("sapo_temperature_pos", options.sapo_temperature_pos);
  check_positive("sapo_temperature_neg", options.sapo_temperature_neg);
  check_amount("vespo_k_pos", options.vespo_k_pos);
  check_amount("vespo_k_neg", options.vespo_k_neg);
  check_amount("vespo_lambda_pos", options.vespo_lambda_pos);
  check_amount("vespo_lambda_neg", options.vespo_lambda_neg);
  return std::make_unique<Grpo>(model, train, std::move(options), std::move(prompts), std::move(eval_prompts), notes);
}

}  // namespace onefit
