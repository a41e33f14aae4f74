#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "model/vision/tower.h"
#include "train/losses/objectives.h"
#include "train/methods/methods.h"
#include "train/options.h"

namespace onefit {
namespace {

constexpr int64_t kDefaultPackLength = 1024;

/// Of this step and of the next, whose first micro-batch would otherwise wait for its images.
constexpr int64_t kPrefetchedRows = 16;

std::vector<TrainingSequence> sequences_of(const Rows& rows, double weight, double noise = 0) {
  std::vector<TrainingSequence> sequences(rows.size());
  std::ranges::transform(rows, sequences.begin(), [=](const Row& row) {
    return TrainingSequence{&row, weight, {}, noise};
  });
  return sequences;
}

/// With `dft`, each log-probability counts by its probability.
ScoreTotals sum_of(SequenceScores scores, bool dft) {
  ScoreTotals totals;
  for (std::vector<TokenScore>& sequence : scores) {
    for (TokenScore& score : sequence) score.logprob *= dft ? std::exp(score.logprob) : 1;
    totals.add(sequence);
  }
  return totals;
}

Metrics metrics_of(const ScoreTotals& totals) {
  return {{"loss", -totals.logprob / totals.targets},
          {"entropy", totals.entropy / totals.targets},
          {"mean_token_accuracy", totals.correct / totals.targets}};
}

class Sft final : public Method {
 public:
  Sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Feed<Row> rows, Rows eval_rows,
      std::vector<std::string>& notes)
      : options_(std::move(options)),
        limits_(model),
        packs_(prepare("train_dataset", std::move(rows), options_.packing, notes)),
        batching_{packs_.size(), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_rows.empty()) eval_packs_ = prepare_for_evaluation(std::move(eval_rows), notes);
  }

  std::string name() const override { return "SFT"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return packs_.preview; }

  Workload workload() const override {
    Workload workload = limits_.offline_workload(training_workload(), options_.max_length);
    workload.host_bytes = packs_.rows.host_bytes() + eval_packs_.rows.host_bytes();
    return workload;
  }

  StepResult add_step(TrainContext& context, const Hooks& /*hooks*/, const Assignment& assignment,
                      Averages& metrics) override {
    Rows rows;
    int64_t targets = 0;
    int64_t tokens = 0;
    for (const std::span<const int64_t>& batch : assignment.batches) {
      for (const int64_t index : batch) {
        for (const int64_t member : packs_[index]) {
          const Row& row = rows.emplace_back(packs_.rows[member]);
          targets += count_targets(row);
          tokens += length_of(row);
        }
      }
    }
    const std::vector<TrainingSequence> sequences =
        sequences_of(rows, likelihood_weight(targets), options_.neftune_noise_alpha.value_or(0));

    const LossHook by_probability = [&](int64_t sequence, const SequenceScores& scores) {
      std::vector<double> weights;
      for (const TokenScore& score : scores[sequence])
        weights.push_back(sequences[sequence].weight * std::exp(score.logprob));
      return weights;
    };

    Metrics measured;
    context.with_learner([&](const Learner& learner) {
      if (learner.settings.images.load.count > 0) {
        for (const Row& row : rows | std::views::take(kPrefetchedRows)) learner.prefetch(row);
        for (const int64_t index : assignment.upcoming | std::views::take(kPrefetchedRows))
          learner.prefetch(packs_.rows[packs_[index].front()]);
      }
      measured = metrics_of(sum_of(add_gradients(learner, sequences, distribution(), assignment.key(Stream::dropout),
                                                 is_dft() ? by_probability : nullptr),
                                   is_dft()));
    });
    const double loss = measured.extract("loss").mapped();
    metrics.add(measured);
    return {loss, tokens};
  }

  std::vector<std::string> evaluation_metrics() const override {
    if (eval_packs_.size() == 0) return {};
    Averages blank;
    blank.add(metrics_of({}));
    return blank.names();
  }

  Metrics evaluate(TrainContext& context, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    ScoreTotals totals;
    for_eval_rows(context, data, [&](const Rows& rows) {
      totals.add(sum_of(score(context, sequences_of(rows, 0), Scorer::policy, distribution()), is_dft()));
    });
    return metrics_of(totals);
  }

  /// That of a dropped row of `data` is empty.
  std::vector<Prediction> predict(TrainContext& context, const std::optional<Data>& data) override {
    std::vector<Prediction> predictions;
    for_eval_rows(context, data, [&](const Rows& rows) {
      const StepSettings settings = context.scoring_settings(length_of(*std::ranges::max_element(rows, {}, length_of)));
      context.with_learner([&](Learner learner) {
        learner.settings = settings;
        const auto& tower = learner.replicas.front().model.spec().vision;
        for (auto row = rows.begin(); Tokens & tokens : predict_tokens(learner, rows, limits_.vocabulary)) {
          predictions.push_back({std::move(tokens), row->labels.empty() ? row->input_ids : row->labels});
          if (tower) std::ranges::replace_if(predictions.back().labels, is_image_id, tower->format.token);
          ++row;
        }
      });
    });
    const bool splits = options_.eval_packing.value_or(options_.packing) && options_.packing_strategy != "bfd";
    if (!data || splits) return predictions;
    return in_places(std::move(predictions), data_as<Rows>(*data, "rows"));
  }

 private:
  /// From one for each row that is kept to one for each row.
  std::vector<Prediction> in_places(std::vector<Prediction> kept, const Rows& rows) const {
    std::vector<Prediction> all;
    all.reserve(rows.size());
    for (size_t next = 0; Row row : rows) {
      truncate(row, options_.max_length.value_or(length_of(row)), options_.truncation_mode == "keep_end");
      all.push_back(count_targets(row) > 0 ? std::move(kept.at(next++)) : Prediction());
    }
    return all;
  }

  bool is_dft() const { return options_.loss_type == "dft"; }

  Distribution distribution() const {
    return {.vocabulary = limits_.vocabulary, .label_smoothing = static_cast<float>(options_.label_smoothing_factor)};
  }

  /// Some at a time, of `data` or else of the method's own.
  void for_eval_rows(TrainContext& context, const std::optional<Data>& data,
                     const std::function<void(const Rows&)>& body) const {
    std::vector<std::string> notes;
    const Packs given = data ? prepare_for_evaluation(data_as<Rows>(*data, "rows"), notes) : Packs();
    for (std::string& note : notes) context.note(std::move(note));
    const RowStore& all = (data ? given : eval_packs_).rows;
    require(all.size() > 0, kNothingToEvaluate);
    for (int64_t next = 0; next < all.size();) {
      Rows rows;
      while (next < all.size() && std::ssize(rows) < kScoredAtOnce) rows.push_back(all[next++]);
      body(rows);
    }
  }

  Packs prepare(const std::string& name, Feed<Row> rows, bool packing, std::vector<std::string>& notes) const {
    SftOptions options = options_;
    options.packing = packing;
    const int64_t pack_length = options.max_length.value_or(std::min(kDefaultPackLength, limits_.longest_allowed()));
    Packs packs = prepare_rows(name, std::move(rows), options, pack_length, limits_.vocabulary, notes);
    limits_.check_length(name, packs.rows.longest());
    return packs;
  }

  Packs prepare_for_evaluation(Rows rows, std::vector<std::string>& notes) const {
    return prepare("eval_dataset", std::move(rows), options_.eval_packing.value_or(options_.packing), notes);
  }

  TrainingWorkload training_workload() const {
    std::vector<int64_t> tokens(packs_.size());
    std::vector<int64_t> sequences(packs_.size());
    for (int64_t index = 0; index < packs_.size(); ++index) {
      for (const int64_t member : packs_[index]) {
        tokens[index] += packs_.rows.length(member);
        ++sequences[index];
      }
    }
    TrainingWorkload workload;
    workload.length = std::max(packs_.rows.longest(), eval_packs_.rows.longest());
    workload.step_tokens = batching_.largest_step(tokens);
    workload.step_sequences = batching_.largest_step(sequences);
    workload.target_share =
        static_cast<double>(packs_.targets) / static_cast<double>(std::reduce(tokens.begin(), tokens.end()));
    for (const int64_t index : batching_.typical_step(tokens)) {
      for (const int64_t member : packs_[index]) workload.typical_step.push_back(packs_.rows.length(member));
    }
    return workload;
  }

  SftOptions options_;
  RowLimits limits_;
  Packs packs_, eval_packs_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_sft(const ModelLimits& model, const TrainOptions& train, SftOptions options,
                                 Feed<Row> rows, Rows eval_rows, std::vector<std::string>& notes) {
  require_one_of("truncation_mode", options.truncation_mode, {"keep_start", "keep_end"});
  require_one_of("packing_strategy", options.packing_strategy, {"bfd", "bfd_split", "wrapped"});
  require_one_of("loss_type", options.loss_type, {"nll", "dft"});
  check_amount("neftune_noise_alpha", options.neftune_noise_alpha.value_or(0));
  const double smoothing = options.label_smoothing_factor;
  require(smoothing >= 0 && smoothing <= 1, "label_smoothing_factor must be from 0 to 1, not ", smoothing, ".");
  require(smoothing == 0 || options.loss_type == "nll",
          "label_smoothing_factor does not go with loss_type=\"dft\". Leave out one of them.");
  options.max_length = RowLimits(model).settle(options.max_length);
  return std::make_unique<Sft>(model, train, std::move(options), std::move(rows), std::move(eval_rows), notes);
}

}  // namespace onefit
