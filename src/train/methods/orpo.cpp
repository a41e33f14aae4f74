#include <algorithm>
#include <ranges>

#include "train/losses/objectives.h"
#include "train/methods/preference_data.h"
#include "train/options.h"

namespace onefit {
namespace {

/// A pair under the policy. The chosen row's prompt has targets too, and the rejected row's has none.
struct OddsPair {
  OddsPair(const PreferencePair& pair, const SequenceScores& scores, size_t index)
      : prompt_targets(length_of(*pair.rejected.row) - 1 - count_targets(*pair.rejected.row)),
        row(ScoreTotals().add(scores[2 * index])),
        chosen(ScoreTotals().add(std::vector(scores[2 * index].begin() + prompt_targets, scores[2 * index].end()))),
        rejected(ScoreTotals().add(scores[2 * index + 1])),
        odds(odds_ratio_loss(chosen.logprob / chosen.targets, rejected.logprob / rejected.targets)) {}

  int64_t prompt_targets;
  ScoreTotals row;               // the chosen one, with its prompt
  ScoreTotals chosen, rejected;  // the completions
  OddsRatioLoss odds;
};

/// The loss and the metrics of one batch, under TRL's names.
class BatchMetrics {
 public:
  explicit BatchMetrics(double beta) : beta_(beta) {}

  void add(const OddsPair& pair) {
    const double chosen = pair.chosen.logprob / pair.chosen.targets;
    const double rejected = pair.rejected.logprob / pair.rejected.targets;
    rows_.add(pair.row);
    means_.add({{"rewards/chosen", beta_ * chosen},
                {"rewards/rejected", beta_ * rejected},
                {"rewards/margins", beta_ * (chosen - rejected)},
                {"rewards/accuracies", beta_ * chosen > beta_ * rejected ? 1 : 0},
                {"logps/chosen", chosen},
                {"logps/rejected", rejected},
                {"log_odds_ratio", -pair.odds.loss},
                {"log_odds_chosen", pair.odds.log_odds}});
  }

  Metrics take() {
    Metrics metrics = means_.take();
    const double likelihood_loss = -rows_.logprob / rows_.targets;
    metrics.insert({{"nll_loss", likelihood_loss}, {"loss", likelihood_loss - beta_ * metrics.at("log_odds_ratio")}});
    return metrics;
  }

 private:
  double beta_;
  ScoreTotals rows_;
  Averages means_;
};

class Orpo final : public Method {
 public:
  Orpo(const ModelLimits& model, const TrainOptions& train, const OrpoOptions& options, Feed<Pair> pairs,
       const std::vector<Pair>& eval_pairs, std::vector<std::string>& notes)
      : options_(options),
        limits_(model),
        train_(prepare("train_dataset", std::move(pairs), notes)),
        batching_{train_.size(), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_pairs.empty()) eval_ = prepare("eval_dataset", eval_pairs, notes);
  }

  std::string name() const override { return "ORPO"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return train_.preview; }

  Workload workload() const override {
    TrainingWorkload training = pair_workload(train_, batching_, false);  // a prompt with targets is not shared
    training.length = std::max(training.length, eval_.rows.longest());
    training.dropout = !options_.disable_dropout;
    Workload workload = limits_.offline_workload(training, options_.max_length);
    workload.host_bytes = train_.rows.host_bytes() + eval_.rows.host_bytes();
    return workload;
  }

  StepResult add_step(TrainContext& context, const Hooks& /*hooks*/, const Assignment& assignment,
                      Averages& metrics) override {
    const Pairs loaded = train_.load(assignment.examples());
    const std::vector<PreferencePair>& pairs = loaded.pairs;
    const auto batches = static_cast<double>(assignment.batches.size());
    std::vector<Weights> weights;
    for (const std::span<const PreferencePair> batch : by_batch(assignment, std::span(pairs))) {
      int64_t targets = 0;
      for (const PreferencePair& pair : batch) targets += count_targets(*pair.chosen.row);
      weights.resize(weights.size() + batch.size(), {likelihood_weight(targets) / batches,
                                                     options_.beta / static_cast<double>(batch.size()) / batches});
    }
    const LossHook loss_hook = [&](int64_t sequence, const SequenceScores& scores) {
      expect(!scores[sequence ^ 1].empty(), "a pair within one micro-batch");
      const size_t index = sequence / 2;
      const OddsPair pair(pairs[index], scores, index);
      const auto [likelihood, odds] = weights[index];
      if (sequence % 2 == 1)
        return std::vector(scores[sequence].size(), -odds * pair.odds.d_rejected / pair.rejected.targets);
      std::vector own(pair.prompt_targets, likelihood);
      own.resize(scores[sequence].size(), likelihood - odds * pair.odds.d_chosen / pair.chosen.targets);
      return own;
    };
    SequenceScores scores;
    context.with_learner([&](const Learner& learner) {
      scores =
          add_gradients(learner, sequences_of(pairs), {limits_.vocabulary}, assignment.key(Stream::dropout), loss_hook);
    });

    StepResult result;
    for (const Row& row : loaded.rows) result.tokens += length_of(row);
    size_t next = 0;
    for (const std::span<const int64_t>& batch : assignment.batches) {
      BatchMetrics sums(options_.beta);
      for (const size_t end = next + batch.size(); next < end; ++next) sums.add({pairs[next], scores, next});
      Metrics measured = sums.take();
      result.loss += measured.extract("loss").mapped() / batches;
      metrics.add(measured);
    }
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    if (eval_.size() == 0) return {};
    return {"log_odds_chosen", "log_odds_ratio",     "logps/chosen",   "logps/rejected",  "loss",
            "nll_loss",        "rewards/accuracies", "rewards/chosen", "rewards/margins", "rewards/rejected"};
  }

  Metrics evaluate(TrainContext& context, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    std::vector<std::string> notes;
    const PairSet given = data ? prepare("eval_dataset", data_as<std::vector<Pair>>(*data, "pairs"), notes) : PairSet();
    for (std::string& note : notes) context.note(std::move(note));
    const PairSet& set = data ? given : eval_;
    require(set.size() > 0, kNothingToEvaluate);
    BatchMetrics sums(options_.beta);
    for (int64_t first = 0; first < set.size(); first += kScoredAtOnce) {
      const Pairs some = set.load(std::views::iota(first, std::min(first + kScoredAtOnce, set.size())));
      const SequenceScores scores = score(context, sequences_of(some.pairs), Scorer::policy, {limits_.vocabulary});
      for (size_t i = 0; i < some.pairs.size(); ++i) sums.add({some.pairs[i], scores, i});
    }
    return sums.take();
  }

 private:
  /// In the step's loss, of each target of a pair's chosen row, and of its odds ratio's loss.
  struct Weights {
    double likelihood;
    double odds;
  };

  PairSet prepare(const std::string& name, Feed<Pair> pairs, std::vector<std::string>& notes) const {
    return prepare_pairs(name, std::move(pairs), limits_,
                         {.max_length = options_.max_length, .labels_chosen_prompt = true}, notes);
  }

  OrpoOptions options_;
  RowLimits limits_;
  PairSet train_, eval_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_orpo(const ModelLimits& model, const TrainOptions& train, OrpoOptions options,
                                  Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                  std::vector<std::string>& notes) {
  options.max_length = RowLimits(model).settle(options.max_length);
  check_amount("beta", options.beta);
  return std::make_unique<Orpo>(model, train, options, std::move(pairs), eval_pairs, notes);
}

}  // namespace onefit
