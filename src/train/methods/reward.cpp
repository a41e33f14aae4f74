#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "train/losses/objectives.h"
#include "train/methods/methods.h"
#include "train/methods/preference_data.h"
#include "train/options.h"

namespace onefit {
namespace {

/// A side's row has one more token, which is its only target and is never run. So the one position that reaches the
/// head is the side's last.
struct RankedPairs : PairSet {
  // One for each pair.
  std::vector<double> margins;
  std::vector<int64_t> tokens;  ///< As it was given.
  std::vector<int64_t> places;  ///< Among the given pairs, of which some may have been dropped.
};

double value_of(const Side& side) { return side.policy.logprob; }

void add_metrics(std::span<const PreferencePair> batch, Averages& metrics) {
  Averages means;
  double least = std::numeric_limits<double>::infinity();
  double most = -least;
  for (const auto& [chosen, rejected] : batch) {
    least = std::min({least, value_of(chosen), value_of(rejected)});
    most = std::max({most, value_of(chosen), value_of(rejected)});
    means.add({{"mean_reward", (value_of(chosen) + value_of(rejected)) / 2},
               {"margin", value_of(chosen) - value_of(rejected)},
               {"accuracy", value_of(chosen) > value_of(rejected) ? 1 : 0}});
  }
  metrics.add(means.take());
  metrics.add({{"min_reward", least}, {"max_reward", most}});
}

class Reward final : public Method {
 public:
  Reward(const ModelLimits& model, const TrainOptions& train, const RewardOptions& options, Feed<Pair> pairs,
         const std::vector<Pair>& eval_pairs, std::vector<std::string>& notes)
      : options_(options),
        limits_(model),
        padding_token_(model.padding_token),
        train_(prepare("train_dataset", std::move(pairs), notes)),
        batching_{train_.size(), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_pairs.empty()) eval_ = prepare("eval_dataset", eval_pairs, notes);
  }

  std::string name() const override { return "Reward"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return train_.preview; }
  bool trains_values() const override { return true; }

  Workload workload() const override {
    TrainingWorkload training = pair_workload(train_, batching_, options_.share_prompts);
    training.length = std::max(training.length, eval_.rows.longest());
    training.dropout = !options_.disable_dropout;
    const std::optional<int64_t> longest = options_.max_length ? std::optional(*options_.max_length + 1) : std::nullopt;
    Workload workload = limits_.offline_workload(training, longest);
    workload.host_bytes = train_.rows.host_bytes() + eval_.rows.host_bytes();
    return workload;
  }

  StepResult add_step(TrainContext& context, const Hooks& /*hooks*/, const Assignment& assignment,
                      Averages& metrics) override {
    const std::vector<int64_t> examples = assignment.examples();
    Pairs loaded = train_.load(examples);
    std::vector<double> shares;  // of the step's loss
    for (const std::span<const int64_t>& batch : assignment.batches)
      shares.resize(shares.size() + batch.size(), 1 / static_cast<double>(batch.size() * assignment.batches.size()));
    const auto loss_at = [&](size_t i) { return loss_of(loaded.pairs[i], train_.margins[examples[i]], shares[i]); };
    add_pair_gradients(context, loaded.pairs, limits_.vocabulary, assignment.key(Stream::dropout), loss_at);

    StepResult result;
    for (size_t i = 0; i < examples.size(); ++i) result.loss += loss_at(i).loss;
    for (const int64_t index : examples) result.tokens += train_.tokens[index];
    for (const std::span<PreferencePair> batch : by_batch(assignment, std::span(loaded.pairs)))
      add_metrics(batch, metrics);
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    return metric_names(eval_, [](Averages& blank) { add_metrics(std::vector<PreferencePair>(1), blank); });
  }

  Metrics evaluate(TrainContext& context, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    Averages metrics;
    with_scores(context, data, [&](const RankedPairs& set, std::span<const PreferencePair> pairs) {
      for (size_t i = 0; i < pairs.size(); ++i) metrics.add("loss", loss_of(pairs[i], set.margins[i], 1).loss);
      add_metrics(pairs, metrics);
    });
    return metrics.take();
  }

  /// That of a dropped pair is empty.
  std::vector<Prediction> predict(TrainContext& context, const std::optional<Data>& data) override {
    std::vector<Prediction> predictions;
    with_scores(context, data, [&](const RankedPairs& set, std::span<const PreferencePair> pairs) {
      predictions.resize(set.preview.rows);
      for (size_t i = 0; i < pairs.size(); ++i)
        predictions[set.places[i]].values = {value_of(pairs[i].chosen), value_of(pairs[i].rejected)};
    });
    return predictions;
  }

 private:
  PairLoss loss_of(const PreferencePair& pair, double margin, double share) const {
    const auto [loss, slope] = dpo_sigmoid(value_of(pair.chosen) - value_of(pair.rejected) - margin, 1);
    const double sum = value_of(pair.chosen) + value_of(pair.rejected);
    const double pull = options_.center_rewards_coefficient * sum;
    return {share * (loss + pull * sum), share * (2 * pull + slope), share * (2 * pull - slope)};
  }

  /// Gives `body` the set of `data`, or else the method's own, and its pairs with their values.
  template <class Body>
  void with_scores(TrainContext& context, const std::optional<Data>& data, const Body& body) const {
    std::vector<std::string> notes;
    const RankedPairs given =
        data ? prepare("eval_dataset", data_as<std::vector<Pair>>(*data, "pairs"), notes) : RankedPairs();
    for (std::string& note : notes) context.note(std::move(note));
    const RankedPairs& set = data ? given : eval_;
    require(set.size() > 0, kNothingToEvaluate);
    Pairs pairs = set.load(std::views::iota(int64_t{0}, set.size()));
    score_policy(context, pairs.pairs, limits_.vocabulary);
    body(set, pairs.pairs);
  }

  RankedPairs prepare(const std::string& name, Feed<Pair> pairs, std::vector<std::string>& notes) const {
    const int64_t limit = options_.max_length.value_or(std::numeric_limits<int64_t>::max());
    RankedPairs set;
    DataPreview& preview = set.preview;
    int64_t beyond_model = 0;
    const auto take = [&](const Pair& pair) {
      const std::string what = concat("Row ", preview.rows++, " of ", name);
      require(std::isfinite(pair.margin), what, " has a margin that is not finite.");
      Rows sides(2);
      for (Row& side : sides) {
        append(side, pair.prompt, false);
        append(side, &side == sides.data() ? pair.chosen : pair.rejected, false);
        require(length_of(side) > 0, what, " has a side with no tokens.");
        check_row(what, side, limits_.vocabulary);
      }
      // As in TRL, no side is cut: the label is about all of it, and the value is read at its end.
      const int64_t longest = std::max(length_of(sides[0]), length_of(sides[1]));
      if (longest > limit) return void(++preview.dropped);
      beyond_model += longest > limits_.longest_allowed() ? 1 : 0;
      if (preview.first.empty()) preview.first = {{sides[0].input_ids, {}}, {sides[1].input_ids, {}}};
      set.tokens.push_back(length_of(sides[0]) + length_of(sides[1]));
      for (Row& side : sides) set.rows.add(with_target(std::move(side)));
      set.margins.push_back(pair.margin);
      set.places.push_back(preview.rows - 1);
    };
    pairs.drain(take, [&set] { return set.size(); });
    require(preview.rows > 0, name, " has no pairs.");
    require(set.size() > 0, "Every pair of ", name, " has a side of more than ", limit, " tokens. Raise max_length.");
    if (preview.dropped > 0) {
      notes.push_back(concat(name, ": ", preview.dropped, " of ", preview.rows,
                             " pairs dropped, for a side of more than ", limit, " tokens (max_length)."));
    }
    require(beyond_model == 0, name, " has a side of more than ", limits_.longest_allowed(), " tokens, which is ",
            limits_.max_model_len ? "max_model_len" : "the model's length", ", in ", beyond_model, " of its ",
            preview.rows, " pairs. Set max_length=", limits_.longest_allowed(), " to drop those, or shorten them.");
    return set;
  }

  /// As transformers does, it reads the value at the last token that is not padding.
  Row with_target(Row side) const {
    while (length_of(side) > 1 && side.input_ids.back() == padding_token_) truncate(side, length_of(side) - 1, false);
    append(side, {0}, true);
    return side;
  }

  RewardOptions options_;
  RowLimits limits_;
  int32_t padding_token_;
  RankedPairs train_, eval_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_reward(const ModelLimits& model, const TrainOptions& train, RewardOptions options,
                                    Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                    std::vector<std::string>& notes) {
  options.max_length = RowLimits(model).settle(options.max_length);
  check_amount("center_rewards_coefficient", options.center_rewards_coefficient);
  return std::make_unique<Reward>(model, train, options, std::move(pairs), eval_pairs, notes);
}

}  // namespace onefit
