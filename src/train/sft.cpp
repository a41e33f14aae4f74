#include <algorithm>
#include <numeric>

#include "train/methods.h"
#include "train/objectives.h"

namespace onefit {
namespace {

int64_t longest_row(const std::vector<Pack>& packs) {
  int64_t longest = 0;
  for (const Pack& pack : packs) longest = std::max(longest, longest_of(pack));
  return longest;
}

int64_t tokens_of(const Pack& pack) {
  return std::transform_reduce(pack.begin(), pack.end(), int64_t{0}, std::plus(), length_of);
}

Metrics metrics_of(const PassageScores& scores) {
  ScoreTotals totals;
  for (const std::vector<TokenScore>& passage : scores) totals.add(passage);
  return {{"loss", -totals.logprob / totals.targets},
          {"entropy", totals.entropy / totals.targets},
          {"mean_token_accuracy", totals.correct / totals.targets}};
}

class Sft final : public Method {
 public:
  Sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Rows rows, Rows eval_rows,
      std::vector<std::string>& notes)
      : options_(std::move(options)),
        limits_(model),
        packs_(prepare("train_dataset", std::move(rows), options_.packing, notes)),
        batching_{std::ssize(packs_), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_rows.empty()) eval_packs_ = prepare_for_evaluation(std::move(eval_rows), notes);
  }

  std::string name() const override { return "SFT"; }
  Batching batching() const override { return batching_; }

  Demand demand() const override {
    Demand demand = limits_.offline_demand(training_demand(), options_.max_length);
    for (const std::vector<Pack>* packs : {&packs_, &eval_packs_}) {
      for (const Pack& pack : *packs) demand.host_bytes += 2 * tokens_of(pack) * int64_t{sizeof(int32_t)};
    }
    return demand;
  }

  StepResult add_step(Host& host, const Hooks& /*hooks*/, const Assignment& assignment, Averages& metrics) override {
    std::vector<Passage> passages;
    int64_t targets = 0;
    int64_t tokens = 0;
    for (const std::span<const int64_t>& batch : assignment.batches) {
      for (const int64_t index : batch) {
        for (const Row& row : packs_[index]) {
          passages.push_back({&row});
          targets += count_targets(row);
          tokens += length_of(row);
        }
      }
    }
    for (Passage& passage : passages) passage.weight = likelihood_weight(targets);

    Metrics measured;
    host.with_learner([&](const Learner& learner) {
      measured = metrics_of(add_gradients(learner, passages, {limits_.vocabulary}, assignment.key(Stream::dropout)));
    });
    const double loss = measured.extract("loss").mapped();
    metrics.add(measured);
    return {loss, tokens};
  }

  std::vector<std::string> evaluation_metrics() const override {
    if (eval_packs_.empty()) return {};
    Averages blank;
    blank.add(metrics_of({}));
    return blank.names();
  }

  Metrics evaluate(Host& host, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    std::vector<std::string> notes;
    const std::vector<Pack> given =
        data ? prepare_for_evaluation(data_as<Rows>(*data, "rows"), notes) : std::vector<Pack>();
    for (std::string& note : notes) host.note(std::move(note));
    const std::vector<Pack>& packs = data ? given : eval_packs_;
    require(!packs.empty(), kNothingToEvaluate);

    std::vector<Passage> passages;
    for (const Pack& pack : packs) {
      for (const Row& row : pack) passages.push_back({&row});
    }
    return metrics_of(score(host, passages, Scorer::policy, {limits_.vocabulary}));
  }

 private:
  std::vector<Pack> prepare(const std::string& name, Rows rows, bool packing, std::vector<std::string>& notes) const {
    SftOptions options = options_;
    options.packing = packing;
    std::vector<Pack> packs = prepare_rows(name, std::move(rows), options, limits_.vocabulary, notes);
    limits_.check_length(name, longest_row(packs));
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
    TrainingDemand demand;
    demand.length = std::max(longest_row(packs_), longest_row(eval_packs_));
    demand.step_tokens = batching_.largest_step(tokens);
    demand.step_sequences = batching_.largest_step(sequences);
    demand.target_share = targets / static_cast<double>(std::reduce(tokens.begin(), tokens.end()));
    for (const int64_t index : batching_.typical_step(tokens)) {
      for (const Row& row : packs_[index]) demand.typical_step.push_back(length_of(row));
    }
    return demand;
  }

  SftOptions options_;
  RowLimits limits_;
  std::vector<Pack> packs_, eval_packs_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_sft(const ModelLimits& model, const TrainOptions& train, SftOptions options, Rows rows,
                                 Rows eval_rows, std::vector<std::string>& notes) {
  require_one_of("truncation_mode", options.truncation_mode, {"keep_start", "keep_end"});
  require_one_of("packing_strategy", options.packing_strategy, {"bfd", "bfd_split", "wrapped"});
  options.max_length = RowLimits(model).settle(options.max_length);
  require(options.max_length || !(options.packing || options.eval_packing.value_or(false)),
          "packing needs max_length, the size of a pack.");
  return std::make_unique<Sft>(model, train, std::move(options), std::move(rows), std::move(eval_rows), notes);
}

}  // namespace onefit
