#include <algorithm>
#include <limits>
#include <numeric>

#include "train/losses/objectives.h"
#include "train/methods/preference_data.h"
#include "train/options.h"

namespace onefit {
namespace {

/// The examples' own rows. With a KL term each is followed by its mismatched row: its prompt with the completion of
/// the example before it in its batch.
struct UnpairedSet : ScoredRows {
  std::vector<bool> labels;
  int64_t longest_mismatch = 0;  // that any two of the examples could make

  int64_t size() const { return std::ssize(labels); }
};

/// An example of a batch. Log-probabilities are sums over the completion.
struct Example {
  bool desirable = true;
  double reference = 0;
  double mismatch_log_ratio = 0;
  double kl = 0;     // of its batch
  double share = 0;  // of the loss
  ScoreTotals policy{};

  double log_ratio() const { return policy.logprob - reference; }
};

Row join_row(const Tokens& prompt, const Tokens& completion) {
  Row row;
  append(row, prompt, false);
  append(row, completion, true);
  return row;
}

std::vector<TrainingSequence> sequences_of(const Rows& rows) {
  std::vector<TrainingSequence> sequences(rows.size());
  std::ranges::transform(rows, sequences.begin(), [](const Row& row) { return TrainingSequence{&row}; });
  return sequences;
}

/// Sets the KL term of a batch, which is a constant to the gradient, and its examples' shares of a mean of `batches`.
void settle_batch(std::span<Example> batch, double batches) {
  const auto size = static_cast<double>(batch.size());
  double sum = 0;
  for (const Example& example : batch) sum += example.mismatch_log_ratio;
  for (Example& example : batch) {
    example.kl = std::max(0.0, sum / size);
    example.share = 1 / (size * batches);
  }
}

class Kto final : public Method {
 public:
  Kto(const ModelLimits& model, const TrainOptions& train, KtoOptions options, Feed<Unpaired> examples,
      const std::vector<Unpaired>& eval_examples, std::vector<std::string>& notes)
      : options_(std::move(options)),
        limits_(model),
        ahead_(options_.precompute_ref_log_probs.value_or(!model.has_adapter && !train.sync_ref_model)),
        has_kl_(options_.loss_type == "kto"),
        splits_eval_(!train.eval_set_names.empty()),
        batching_{0, train.per_device_train_batch_size, train.gradient_accumulation_steps, train.dataloader_drop_last},
        train_(prepare("train_dataset", std::move(examples), notes)) {
    batching_.examples = train_.size();
    batching_.require_a_batch();
    if (!eval_examples.empty()) eval_ = prepare("eval_dataset", eval_examples, notes);
    note_imbalance(notes);
  }

  std::string name() const override { return "KTO"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return train_.preview; }
  bool precomputes_reference() const override { return ahead_; }

  Workload workload() const override {
    std::vector<int64_t> sizes(train_.size());
    int64_t targets = 0;
    for (int64_t index = 0; index < train_.size(); ++index) {
      sizes[index] = train_.rows.length(own_row(index));
      targets += count_targets(train_.rows[own_row(index)]);
    }
    TrainingWorkload training;
    // Evaluation data that is taken apart into sets has other neighbours than it has here.
    training.length =
        std::max({train_.rows.longest(), eval_.rows.longest(), splits_eval_ ? eval_.longest_mismatch : 0});
    training.step_tokens = std::max(training.length, batching_.largest_step(sizes));
    for (const int64_t index : batching_.typical_step(sizes)) training.typical_step.push_back(sizes[index]);
    training.step_sequences = std::ssize(training.typical_step);
    training.target_share = static_cast<double>(targets) / static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
    training.reference = !ahead_;
    training.dropout = !options_.disable_dropout;
    Workload workload = limits_.offline_workload(training, options_.max_length);
    workload.host_bytes = train_.rows.host_bytes() + eval_.rows.host_bytes();
    return workload;
  }

  /// It runs before any step and before a checkpoint is read, so the policy is then still the reference.
  void begin(TrainContext& context, const std::filesystem::path& /*checkpoint*/) override {
    for (UnpairedSet* set : {&train_, &eval_}) compute_ahead(context, *set);
    has_begun_ = true;
  }

  StepResult add_step(TrainContext& context, const Hooks& /*hooks*/, const Assignment& assignment,
                      Averages& metrics) override {
    const std::vector<int64_t> indices = assignment.examples();
    // Each batch's KL is known before any gradient, so the micro-batches need not keep a batch together.
    std::vector<Example> examples = load(context, train_, indices);
    const std::vector<std::span<Example>> batches = by_batch(assignment, std::span(examples));
    for (const std::span<Example>& batch : batches) settle_batch(batch, static_cast<double>(batches.size()));
    const Rows rows = own_rows(train_, indices);
    const LossHook loss_hook = [&](int64_t index, const SequenceScores& scores) {
      Example& example = examples[index];
      example.policy = ScoreTotals().add(scores[index]);
      return std::vector(scores[index].size(), -example.share * loss_of(example).slope);
    };
    context.with_learner([&](const Learner& learner) {
      add_gradients(learner, sequences_of(rows), {limits_.vocabulary}, assignment.key(Stream::dropout), loss_hook);
    });

    StepResult result;
    for (const Example& example : examples) result.loss += example.share * loss_of(example).loss;
    for (const Row& row : rows) result.tokens += length_of(row);
    for (const std::span<Example>& batch : batches) add_metrics(batch, metrics);
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    const std::vector<Example> both{{.desirable = true}, {.desirable = false}};
    return metric_names(eval_, [&](Averages& blank) { add_metrics(both, blank); });
  }

  Metrics evaluate(TrainContext& context, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    std::vector<std::string> notes;
    UnpairedSet given;
    if (data) given = prepare("eval_dataset", data_as<std::vector<Unpaired>>(*data, "unpaired completions"), notes);
    for (std::string& note : notes) context.note(std::move(note));
    for (const UnpairedSet* known : {&eval_, &train_}) {
      if (given.references.empty() && given.is_like(*known)) given.references = known->references;
    }
    UnpairedSet& set = data ? given : eval_;
    require(set.size() > 0, kNothingToEvaluate);
    require(!ahead_ || !set.references.empty() || !has_begun_, "These rows", kReferenceIsGone);
    compute_ahead(context, set);

    Averages metrics;
    const int64_t size = options_.per_device_eval_batch_size;
    const int64_t at_once = size * ceil_div(kScoredAtOnce, size);
    for (int64_t first = 0; first < set.size(); first += at_once) {
      std::vector<int64_t> indices(std::min(at_once, set.size() - first));
      std::iota(indices.begin(), indices.end(), first);
      std::vector<Example> examples = load(context, set, indices);
      const std::vector<ScoreTotals> policy = score_rows(context, own_rows(set, indices), Scorer::policy);
      for (size_t i = 0; i < examples.size(); ++i) examples[i].policy = policy[i];
      for (std::span rest(examples); !rest.empty();) {
        const std::span batch = rest.first(std::min(size, std::ssize(rest)));
        settle_batch(batch, 1);
        for (const Example& example : batch) metrics.add("loss", loss_of(example).loss);
        add_metrics(batch, metrics);
        rest = rest.subspan(batch.size());
      }
    }
    return metrics.take();
  }

 private:
  int64_t own_row(int64_t example) const { return has_kl_ ? 2 * example : example; }

  Rows own_rows(const UnpairedSet& set, std::span<const int64_t> indices) const {
    Rows rows;
    for (const int64_t index : indices) rows.push_back(set.rows[own_row(index)]);
    return rows;
  }

  MarginLoss loss_of(const Example& example) const {
    return kto_loss(options_, example.desirable, example.log_ratio(), example.kl);
  }

  /// With no gradient. A mismatched row may have no target, if its prompt is empty.
  std::vector<ScoreTotals> score_rows(TrainContext& context, const Rows& rows, Scorer scorer) const {
    std::vector<TrainingSequence> sequences = sequences_of(rows);
    std::erase_if(sequences, [](const TrainingSequence& sequence) { return count_targets(*sequence.row) == 0; });
    std::vector<ScoreTotals> totals(rows.size());
    if (sequences.empty()) return totals;
    const SequenceScores scores = score(context, sequences, scorer, {limits_.vocabulary});
    for (size_t i = 0; i < scores.size(); ++i) totals[sequences[i].row - rows.data()].add(scores[i]);
    return totals;
  }

  /// Scores all but the examples' own rows under the policy.
  std::vector<Example> load(TrainContext& context, const UnpairedSet& set, std::span<const int64_t> indices) const {
    const auto references_of = [&](const Rows& rows, int64_t offset) {
      if (!ahead_) return score_rows(context, rows, Scorer::reference);
      std::vector<ScoreTotals> totals;
      for (const int64_t index : indices) totals.push_back({.logprob = set.references[own_row(index) + offset]});
      return totals;
    };
    const std::vector<ScoreTotals> own = references_of(own_rows(set, indices), 0);
    std::vector<Example> examples;
    examples.reserve(indices.size());
    for (size_t i = 0; i < indices.size(); ++i) examples.push_back({set.labels[indices[i]], own[i].logprob});
    if (!has_kl_) return examples;

    Rows mismatched;
    for (const int64_t index : indices) mismatched.push_back(set.rows[own_row(index) + 1]);
    const std::vector<ScoreTotals> policy = score_rows(context, mismatched, Scorer::policy);
    const std::vector<ScoreTotals> reference = references_of(mismatched, 1);
    for (size_t i = 0; i < examples.size(); ++i)
      examples[i].mismatch_log_ratio = policy[i].logprob - reference[i].logprob;
    return examples;
  }

  void compute_ahead(TrainContext& context, UnpairedSet& set) const {
    if (!ahead_ || !set.references.empty()) return;
    std::vector<double> references;
    for (int64_t next = 0; next < set.rows.size();) {
      Rows rows;
      while (next < set.rows.size() && std::ssize(rows) < kScoredAtOnce) rows.push_back(set.rows[next++]);
      for (const ScoreTotals& totals : score_rows(context, rows, Scorer::policy)) references.push_back(totals.logprob);
    }
    set.references = std::move(references);
  }

  /// A side that the batch has no example of gets no metrics.
  void add_metrics(std::span<const Example> batch, Averages& metrics) const {
    Averages sides;
    ScoreTotals all;
    for (const Example& example : batch) {
      const char* side = example.desirable ? "chosen" : "rejected";
      sides.add(concat("rewards/", side), options_.beta * example.log_ratio());
      sides.add(concat("logps/", side), example.policy.logprob);
      all.add(example.policy);
    }
    Metrics means = sides.take();
    if (means.contains("rewards/chosen") && means.contains("rewards/rejected"))
      means.emplace("rewards/margins", means.at("rewards/chosen") - means.at("rewards/rejected"));
    means.insert({{"kl", batch.front().kl}, {"entropy", all.entropy / all.targets}});
    metrics.add(means);
  }

  UnpairedSet prepare(const std::string& name, Feed<Unpaired> examples, std::vector<std::string>& notes) const {
    const int64_t limit = options_.max_length.value_or(std::numeric_limits<int64_t>::max());
    const int64_t mismatch_limit = std::min(limit, limits_.longest_allowed());
    UnpairedSet set;
    DataPreview& preview = set.preview;
    std::vector<std::pair<Unpaired, Row>> batch;
    const auto store_batch = [&] {
      for (size_t i = 0; i < batch.size(); ++i) {
        const auto& [example, row] = batch[i];
        set.labels.push_back(example.label);
        set.rows.add(row);
        if (!has_kl_) continue;
        Row mismatched = join_row(example.prompt, batch[(i + batch.size() - 1) % batch.size()].first.completion);
        truncate(mismatched, mismatch_limit, false);
        set.rows.add(mismatched);
      }
      batch.clear();
    };
    int64_t longest_prompt = 0;
    int64_t longest_completion = 0;
    const auto take = [&](Unpaired example) {
      Row row = join_row(example.prompt, example.completion);
      check_row(concat("Row ", preview.rows++, " of ", name), row, limits_.vocabulary);
      preview.cut += truncate(row, limit, false) ? 1 : 0;
      if (count_targets(row) == 0) {
        ++preview.dropped;
        return;
      }
      longest_prompt = std::max(longest_prompt, std::ssize(example.prompt));
      longest_completion = std::max(longest_completion, std::ssize(example.completion));
      batch.emplace_back(std::move(example), std::move(row));
      if (std::ssize(batch) == batching_.batch_size) store_batch();
    };
    examples.drain(take, [&preview] { return preview.rows - preview.dropped; });
    store_batch();
    require(preview.rows > 0, name, " has no rows.");
    report_trimming(name, preview, limit, notes);
    limits_.check_length(name, set.rows.longest());
    preview.first = {set.rows[0]};
    if (has_kl_) set.longest_mismatch = std::min(mismatch_limit, longest_prompt + longest_completion);
    return set;
  }

  /// KTO's authors advise that the desirable rows weigh from 1 to 4/3 times as much in all as the undesirable ones.
  void note_imbalance(std::vector<std::string>& notes) const {
    const auto desirable = static_cast<int64_t>(std::count(train_.labels.begin(), train_.labels.end(), true));
    const int64_t undesirable = train_.size() - desirable;
    const double gains = options_.desirable_weight * static_cast<double>(desirable);
    const double losses = options_.undesirable_weight * static_cast<double>(undesirable);
    if (desirable == undesirable || desirable == 0 || undesirable == 0) return;
    if (gains >= 0.99 * losses && gains <= 1.34 * losses) return;
    notes.push_back(concat("train_dataset has ", desirable, " desirable and ", undesirable, " undesirable rows. ",
                           "Consider setting desirable_weight or undesirable_weight so that the desirable rows weigh ",
                           "from 1 to 4/3 times as much in all as the others."));
  }

  KtoOptions options_;
  RowLimits limits_;
  bool ahead_, has_kl_, splits_eval_;
  bool has_begun_ = false;
  Batching batching_;
  UnpairedSet train_, eval_;
};

}  // namespace

std::unique_ptr<Method> make_kto(const ModelLimits& model, const TrainOptions& train, KtoOptions options,
                                 Feed<Unpaired> examples, const std::vector<Unpaired>& eval_examples,
                                 std::vector<std::string>& notes) {
  options.max_length = RowLimits(model).settle(options.max_length);
  require_one_of("loss_type", options.loss_type, {"kto", "apo_zero_unpaired"});
  check_positive("beta", options.beta);
  check_amount("desirable_weight", options.desirable_weight);
  check_amount("undesirable_weight", options.undesirable_weight);
  if (options.loss_type == "kto") {
    constexpr const char* kReason = "KTO estimates its KL term from each prompt with its neighbour's completion, so ";
    require(!train.shuffle, kReason, "rows keep their order. Set train_sampling_strategy=\"sequential\", and shuffle ",
            "the data set beforehand.");
    require(train.per_device_train_batch_size >= 2, kReason, "per_device_train_batch_size must be at least 2. ",
            "That needs no more memory than 1.");
  }
  return std::make_unique<Kto>(model, train, std::move(options), std::move(examples), eval_examples, notes);
}

}  // namespace onefit
