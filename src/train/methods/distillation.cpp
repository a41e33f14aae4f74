#include <utility>

#include "train/losses/objectives.h"
#include "train/methods/grpo_metrics.h"
#include "train/methods/rollouts.h"

namespace onefit {
namespace {

/// The workload has a teacher, so a target's score is minus the divergence at its position. The loss is then SFT's.
class Distillation final : public Method {
 public:
  Distillation(const ModelLimits& model, const TrainOptions& train, DistillationOptions options, Feed<Tokens> prompts,
               std::vector<Tokens> eval_prompts, std::vector<std::string>& notes)
      : options_(std::move(options)),
        rollouts_(model, {.sampling = options_.sampling, .share_prompts = false}, "max_completion_length",
                  options_.max_completion_length,
                  prompt_limit(model, options_.max_prompt_length, options_.max_completion_length), std::move(prompts),
                  std::move(eval_prompts), notes),
        distribution_{model.vocabulary.size, static_cast<float>(options_.sampling.temperature),
                      static_cast<float>(options_.beta)},
        batching_{rollouts_.prompts(), train.per_device_train_batch_size * train.gradient_accumulation_steps, 1, true} {
    require(batching_.batches() > 0, "A step takes ", batching_.batch_size, " prompts, but train_dataset has ",
            batching_.examples, ". Add prompts, or lower per_device_train_batch_size or gradient_accumulation_steps.");
  }

  std::string name() const override { return "Distillation"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return rollouts_.preview(); }

  Workload workload() const override {
    Workload workload = rollouts_.workload(batching_.batch_size, batching_.batch_size, 1);
    workload.training->dropout = !options_.disable_dropout;
    workload.teacher = options_.teacher;
    return workload;
  }

  StepResult add_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                      Averages& metrics) override {
    const std::vector<Episode> episodes =
        sample(context, hooks, rollouts_.for_training(assignment.examples(), 1), assignment, metrics);
    StepResult result;
    for (const Episode& episode : episodes) result.tokens += length_of(episode.row);
    context.with_learner([&](const Learner& learner) {
      result.loss = report(
          add_gradients(learner, sequences_of(episodes), distribution_, assignment.key(Stream::dropout)), metrics);
    });
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    if (!rollouts_.can_evaluate()) return {};
    Averages blank;
    blank.add("loss", report({}, blank));
    add_length_metrics(std::vector<Episode>(1), blank);
    return blank.names();
  }

  Metrics evaluate(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                   std::optional<Data> data) override {
    Averages metrics;
    const std::vector<Episode> episodes =
        sample(context, hooks, rollouts_.for_evaluation(data, 1), assignment, metrics);
    metrics.add("loss", report(score(context, sequences_of(episodes), Scorer::policy, distribution_), metrics));
    return metrics.take();
  }

 private:
  std::vector<Episode> sample(TrainContext& context, const Hooks& hooks, const RolloutBatch& asked,
                              const Assignment& assignment, Averages& metrics) const {
    std::vector<Episode> episodes = rollouts_.sample(context, hooks, asked, assignment);
    if (hooks.reward) hooks.reward(rollouts_of(episodes));  // only to be seen
    add_length_metrics(episodes, metrics);
    return episodes;
  }

  /// Each is a group by itself, whose last token is not run.
  static std::vector<TrainingSequence> sequences_of(const std::vector<Episode>& episodes) {
    int64_t targets = 0;
    for (const Episode& episode : episodes) targets += count_targets(episode.row);
    std::vector<TrainingSequence> sequences;
    sequences.reserve(episodes.size());
    for (const Episode& episode : episodes)
      sequences.push_back({&episode.row, likelihood_weight(targets), std::ssize(sequences)});
    return sequences;
  }

  /// Returns the loss.
  static double report(const SequenceScores& scores, Averages& metrics) {
    ScoreTotals totals;
    for (const std::vector<TokenScore>& sequence : scores) totals.add(sequence);
    metrics.add("entropy", totals.entropy / totals.targets);
    return -totals.logprob / totals.targets;
  }

  DistillationOptions options_;
  Rollouts rollouts_;
  Distribution distribution_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_distillation(const ModelLimits& model, const TrainOptions& train,
                                          DistillationOptions options, Feed<Tokens> prompts,
                                          std::vector<Tokens> eval_prompts, std::vector<std::string>& notes) {
  require(options.beta >= 0 && options.beta <= 1, "beta must be from 0 to 1, not ", options.beta, ".");
  options.sampling.n = 1;
  return std::make_unique<Distillation>(model, train, std::move(options), std::move(prompts), std::move(eval_prompts),
                                        notes);
}

}  // namespace onefit
