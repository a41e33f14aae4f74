#include <algorithm>
#include <numeric>

#include "train/methods.h"
#include "train/objectives.h"

namespace onefit {
namespace {

/// Generation is a side line here, and each further batch size costs a GPU time at the start.
constexpr int64_t kSequencesToGenerate = 64;

int64_t longest_row(const std::vector<Pack>& packs) {
  int64_t longest = 0;
  for (const Pack& pack : packs) {
    for (const Row& row : pack) longest = std::max(longest, length_of(row));
  }
  return longest;
}

int64_t tokens_of(const Pack& pack) {
  return std::transform_reduce(pack.begin(), pack.end(), int64_t{0}, std::plus(), length_of);
}

int64_t sum_of_largest(std::vector<int64_t> values, int64_t count) {
  std::ranges::nth_element(values, values.begin() + count, std::greater());
  return std::reduce(values.begin(), values.begin() + count);
}

Metrics metrics_of(const PassageScores& scores) {
  const ScoreTotals totals(scores);
  return {{"loss", -totals.logprob / totals.targets},
          {"entropy", totals.entropy / totals.targets},
          {"mean_token_accuracy", totals.correct / totals.targets}};
}

class Sft final : public Method {
 public:
  Sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Rows rows, Rows eval_rows,
      std::vector<std::string>& notes)
      : options_(std::move(options)),
        vocabulary_(model.vocabulary.size),
        max_positions_(model.max_positions),
        max_model_len_(model.max_model_len),
        packs_(prepare("train_dataset", std::move(rows), options_.packing, notes)),
        batching_{std::ssize(packs_), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    require(batching_.batches() > 0, "dataloader_drop_last leaves no batch: per_device_train_batch_size is ",
            batching_.batch_size, ", and train_dataset makes only ", packs_.size(), " rows.");
    if (!eval_rows.empty()) eval_packs_ = prepare_for_evaluation(std::move(eval_rows), notes);
  }

  Batching batching() const override { return batching_; }

  Demand demand() const override {
    Demand demand;
    const TrainingDemand& training = demand.training.emplace(training_demand());
    const int64_t most = std::min(max_positions_, options_.max_length.value_or(max_positions_));
    demand.generation = {.least_length = max_model_len_.value_or(training.length),
                         .most_length = max_model_len_.value_or(most),
                         .sequences = kSequencesToGenerate,
                         .typical_length = max_model_len_.value_or(most),
                         .incidental = true};
    for (const std::vector<Pack>* packs : {&packs_, &eval_packs_}) {
      for (const Pack& pack : *packs) demand.host_bytes += 2 * tokens_of(pack) * int64_t{sizeof(int32_t)};
    }
    if (!max_model_len_) demand.length_option = "max_length";
    return demand;
  }

  StepResult add_step(Host& host, const Hooks& /*hooks*/, const Assignment& assignment, Averages& metrics) override {
    std::vector<Passage> passages;
    int64_t targets = 0;
    int64_t tokens = 0;
    for (const int64_t index : assignment.examples) {
      for (const Row& row : packs_[index]) {
        passages.push_back({&row});
        targets += count_targets(row);
        tokens += length_of(row);
      }
    }
    for (Passage& passage : passages) passage.weight = likelihood_weight(targets);

    Metrics measured;
    host.with_learner([&](const Learner& learner) {
      measured = metrics_of(add_gradients(learner, passages, {vocabulary_}, assignment.key(Stream::dropout)));
    });
    const double loss = measured.extract("loss").mapped();
    for (const auto& [name, value] : measured) metrics.add(name, value);
    return {loss, tokens};
  }

  std::vector<std::string> evaluation_metrics() const override {
    std::vector<std::string> names;
    if (eval_packs_.empty()) return names;
    for (const auto& [name, value] : metrics_of({})) names.push_back(name);
    return names;
  }

  Metrics evaluate(Host& host, std::optional<Rows> rows) override {
    std::vector<std::string> notes;
    const std::vector<Pack> given = rows ? prepare_for_evaluation(std::move(*rows), notes) : std::vector<Pack>();
    for (std::string& note : notes) host.note(std::move(note));
    const std::vector<Pack>& packs = rows ? given : eval_packs_;
    require(!packs.empty(), "There is nothing to evaluate. Pass an eval_dataset.");

    std::vector<Passage> passages;
    for (const Pack& pack : packs) {
      for (const Row& row : pack) passages.push_back({&row});
    }
    const StepSettings settings = host.scoring_settings(longest_row(packs));
    Metrics measured;
    host.with_learner([&](Learner learner) {
      learner.settings = settings;
      measured = metrics_of(score_passages(learner, passages, {vocabulary_}));
    });
    return measured;
  }

 private:
  std::vector<Pack> prepare(const std::string& name, Rows rows, bool packing, std::vector<std::string>& notes) const {
    SftOptions options = options_;
    options.packing = packing;
    std::vector<Pack> packs = prepare_rows(name, std::move(rows), options, vocabulary_, notes);
    require(longest_row(packs) <= max_positions_, name, " has a row of ", longest_row(packs),
            " tokens, but the model has ", max_positions_, " positions. Set max_length=", max_positions_, ".");
    return packs;
  }

  std::vector<Pack> prepare_for_evaluation(Rows rows, std::vector<std::string>& notes) const {
    return prepare("eval_dataset", std::move(rows), options_.eval_packing.value_or(options_.packing), notes);
  }

  TrainingDemand training_demand() const {
    std::vector<int64_t> tokens;
    std::vector<int64_t> sequences;
    double targets = 0;
    for (const Pack& pack : packs_) {
      tokens.push_back(tokens_of(pack));
      sequences.push_back(std::ssize(pack));
      for (const Row& row : pack) targets += static_cast<double>(count_targets(row));
    }
    const int64_t per_step = std::min(batching_.examples_per_step(), batching_.examples);
    TrainingDemand demand;
    demand.length =
        max_model_len_ ? options_.max_length.value() : std::max(longest_row(packs_), longest_row(eval_packs_));
    demand.step_tokens = sum_of_largest(tokens, per_step);
    demand.step_sequences = sum_of_largest(sequences, per_step);
    demand.target_share = targets / static_cast<double>(std::reduce(tokens.begin(), tokens.end()));
    // Evenly spaced by length, so that the plan does not depend on the order of the rows.
    std::vector<int64_t> by_length(packs_.size());
    std::iota(by_length.begin(), by_length.end(), 0);
    std::ranges::stable_sort(by_length, {}, [&tokens](int64_t index) { return tokens[index]; });
    for (int64_t i = 0; i < per_step; ++i) {
      for (const Row& row : packs_[by_length[(2 * i + 1) * batching_.examples / (2 * per_step)]]) {
        demand.typical_step.push_back(length_of(row));
      }
    }
    return demand;
  }

  SftOptions options_;
  int64_t vocabulary_;
  int64_t max_positions_;
  std::optional<int64_t> max_model_len_;
  std::vector<Pack> packs_, eval_packs_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Rows rows,
                                 Rows eval_rows, std::vector<std::string>& notes) {
  require_one_of("truncation_mode", options.truncation_mode, {"keep_start", "keep_end"});
  require_one_of("packing_strategy", options.packing_strategy, {"bfd", "bfd_split", "wrapped"});
  require(options.max_length.value_or(2) >= 2, "max_length must be at least 2, not ", options.max_length.value_or(0),
          ".");
  if (const auto& limit = model.max_model_len)
    options.max_length = std::min(*limit, options.max_length.value_or(*limit));
  require(options.max_length || !(options.packing || options.eval_packing.value_or(false)),
          "packing needs max_length, the size of a pack.");
  return std::make_unique<Sft>(model, train, std::move(options), std::move(rows), std::move(eval_rows), notes);
}

}  // namespace onefit
