#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "train/methods.h"
#include "train/objectives.h"
#include "train/options.h"
#include "train/preference.h"

namespace onefit {
namespace {

/// One of the summed losses. `mean_chosen_tokens` is that of the pair's batch.
PairLoss pair_loss(const DpoOptions& options, const std::string& type, const Contest& pair, double mean_chosen_tokens) {
  const auto& [chosen, rejected] = pair;
  if (type == "sft") return {-chosen.policy.logprob / mean_chosen_tokens, -1 / mean_chosen_tokens, 0};
  if (type == "ipo") {
    // As in TRL, the margin is of means over tokens.
    const auto [loss, slope] = dpo_ipo(
        chosen.log_ratio() / chosen.policy.targets - rejected.log_ratio() / rejected.policy.targets, options.beta);
    return {loss, slope / chosen.policy.targets, -slope / rejected.policy.targets};
  }
  const auto [loss, slope] = type == "hinge"    ? dpo_hinge(pair.margin(), options.beta)
                             : type == "robust" ? dpo_robust(pair.margin(), options.beta, options.label_smoothing)
                                                : dpo_sigmoid(pair.margin(), options.beta);
  return {loss, slope, -slope};
}

/// Pairs as rows, which their contests point to.
struct PairSet {
  Rows rows;
  std::vector<Contest> contests;
  bool has_reference = false;  // whether it has been computed ahead

  bool is_like(const PairSet& other) const {
    return std::ranges::equal(rows, other.rows, [](const Row& a, const Row& b) {
      return a.input_ids == b.input_ids && a.labels == b.labels;
    });
  }
};

class Dpo final : public Method {
 public:
  Dpo(const ModelLimits& model, const TrainOptions& train, DpoOptions options, const std::vector<Pair>& pairs,
      const std::vector<Pair>& eval_pairs, std::vector<std::string>& notes)
      : options_(std::move(options)),
        limits_(model),
        ahead_(options_.precompute_ref_log_probs.value_or(!model.has_adapter)),
        train_(prepare("train_dataset", pairs, notes)),
        batching_{std::ssize(train_.contests), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_pairs.empty()) eval_ = prepare("eval_dataset", eval_pairs, notes);
  }

  std::string name() const override { return "DPO"; }
  Batching batching() const override { return batching_; }

  Demand demand() const override {
    std::vector<int64_t> sizes;
    double prompt_tokens = 0;
    double targets = 0;
    for (const auto& [chosen, rejected] : train_.contests) {
      const int64_t shared = std::min(common_rows(*chosen.row, *rejected.row), common_rows(*rejected.row, *chosen.row));
      sizes.push_back(length_of(*chosen.row) + length_of(*rejected.row) - 2 - (options_.share_prompts ? shared : 0));
      prompt_tokens += static_cast<double>(shared + 1);
      targets += static_cast<double>(count_targets(*chosen.row) + count_targets(*rejected.row));
    }
    TrainingDemand training;
    training.length = std::max(longest_of(train_.rows), longest_of(eval_.rows));
    training.step_tokens = batching_.largest_step(sizes);
    for (const int64_t index : batching_.typical_step(sizes)) {
      for (const int64_t side : {0, 1}) training.typical_step.push_back(length_of(train_.rows[2 * index + side]));
    }
    training.step_sequences = std::ssize(training.typical_step) / 2 * 3;
    training.target_share = targets / static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
    training.groups = {.size = 2,
                       .typical_prompt = std::lround(prompt_tokens / static_cast<double>(sizes.size())),
                       .most_rows = std::ranges::max(sizes),
                       .shared = options_.share_prompts,
                       .whole = true};
    training.reference = !ahead_;
    training.dropout = !options_.disable_dropout;

    Demand demand = limits_.offline_demand(training, options_.max_length);
    for (const Rows* rows : {&train_.rows, &eval_.rows}) {
      for (const Row& row : *rows) demand.host_bytes += 2 * length_of(row) * int64_t{sizeof(int32_t)};
    }
    return demand;
  }

  /// It runs before any step and before a checkpoint is read, so the policy is then still the reference.
  void begin(Host& host, const std::filesystem::path& /*checkpoint*/) override {
    for (PairSet* set : {&train_, &eval_}) compute_ahead(host, *set);
    has_begun_ = true;
  }

  StepResult add_step(Host& host, const Hooks& /*hooks*/, const Assignment& assignment, Averages& metrics) override {
    StepResult result;
    std::vector<Contest> contests;
    std::vector<Place> places;
    for (const std::span<const int64_t>& batch : assignment.batches) {
      for (const int64_t index : batch) contests.push_back(train_.contests[index]);
      places.resize(contests.size(), place_in(std::span(contests).last(batch.size()), assignment.batches.size()));
    }
    if (!ahead_) score_reference(host, contests, Scorer::reference, limits_.vocabulary);
    const auto loss_at = [&](size_t pair) { return loss_of(contests[pair], places[pair]); };
    add_pair_gradients(host, contests, limits_.vocabulary, assignment.key(Stream::dropout), loss_at);

    for (size_t pair = 0; pair < contests.size(); ++pair) {
      result.loss += loss_at(pair).loss;
      result.tokens += length_of(*contests[pair].chosen.row) + length_of(*contests[pair].rejected.row);
    }
    std::span rest(contests);
    for (const std::span<const int64_t>& batch : assignment.batches) {
      add_metrics(rest.first(batch.size()), metrics);
      rest = rest.subspan(batch.size());
    }
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    if (eval_.rows.empty()) return {};
    Averages blank;
    blank.add("loss", 0);
    add_metrics(std::vector<Contest>(1), blank);
    return blank.names();
  }

  Metrics evaluate(Host& host, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    std::vector<std::string> notes;
    PairSet given = data ? prepare("eval_dataset", data_as<std::vector<Pair>>(*data, "pairs"), notes) : PairSet();
    for (std::string& note : notes) host.note(std::move(note));
    // Pairs that the constructor had keep the reference scores that were computed for them.
    PairSet& set = !data || given.is_like(eval_) ? eval_ : given.is_like(train_) ? train_ : given;
    require(!set.rows.empty(), kNothingToEvaluate);
    require(
        !ahead_ || set.has_reference || !has_begun_, "These pairs need the reference model, whose scores were ",
        "computed before training. Give them to the trainer as eval_dataset, or set precompute_ref_log_probs=False.");
    compute_ahead(host, set);
    if (!ahead_) score_reference(host, set.contests, Scorer::reference, limits_.vocabulary);
    score_policy(host, set.contests, limits_.vocabulary);

    const Place place = place_in(set.contests, 1);
    double loss = 0;
    for (const Contest& contest : set.contests) loss += loss_of(contest, place).loss;
    Averages metrics;
    metrics.add("loss", loss);
    add_metrics(set.contests, metrics);
    return metrics.take();
  }

 private:
  /// What a pair's loss needs to know of its batch.
  struct Place {
    double share;  // of the step's loss
    double mean_chosen_tokens;
  };

  static Place place_in(std::span<const Contest> batch, size_t step_batches) {
    int64_t tokens = 0;
    for (const Contest& contest : batch) tokens += count_targets(*contest.chosen.row);
    const auto pairs = static_cast<double>(batch.size());
    return {1 / (pairs * static_cast<double>(step_batches)), static_cast<double>(tokens) / pairs};
  }

  PairLoss loss_of(const Contest& pair, const Place& place) const {
    PairLoss sum;
    for (size_t i = 0; i < options_.loss_type.size(); ++i) {
      const PairLoss own = pair_loss(options_, options_.loss_type[i], pair, place.mean_chosen_tokens);
      const double weight = options_.loss_weights[i] * place.share;
      sum = {sum.loss + weight * own.loss, sum.d_chosen + weight * own.d_chosen,
             sum.d_rejected + weight * own.d_rejected};
    }
    return sum;
  }

  void add_metrics(std::span<const Contest> batch, Averages& metrics) const {
    add_preference_metrics(batch, options_.beta, metrics);
    ScoreTotals chosen;
    ScoreTotals rejected;
    for (const Contest& contest : batch) {
      chosen.add(contest.chosen.policy);
      rejected.add(contest.rejected.policy);
    }
    metrics.add("entropy", (chosen.entropy + rejected.entropy) / (chosen.targets + rejected.targets));
    metrics.add("mean_token_accuracy", chosen.correct / chosen.targets);
  }

  void compute_ahead(Host& host, PairSet& set) const {
    if (!ahead_ || set.has_reference) return;
    constexpr size_t kPairsAtOnce = 4096;  // bounds the scores that the host holds
    for (size_t first = 0; first < set.contests.size(); first += kPairsAtOnce) {
      const std::span some =
          std::span(set.contests).subspan(first, std::min(kPairsAtOnce, set.contests.size() - first));
      score_reference(host, some, Scorer::policy, limits_.vocabulary);
    }
    set.has_reference = true;
  }

  PairSet prepare(const std::string& name, const std::vector<Pair>& pairs, std::vector<std::string>& notes) const {
    require(!pairs.empty(), name, " has no pairs.");
    const int64_t limit = options_.max_length.value_or(std::numeric_limits<int64_t>::max());
    PairSet set;
    Trimming trimming{.rows = std::ssize(pairs), .limit = limit};
    for (size_t i = 0; i < pairs.size(); ++i) {
      Rows sides(2);
      for (Row& side : sides) {
        append(side, pairs[i].prompt, false);
        append(side, &side == sides.data() ? pairs[i].chosen : pairs[i].rejected, true);
        check_row(concat("Row ", i, " of ", name), side, limits_.vocabulary);
      }
      trimming.cut += truncate(sides, limit, options_.truncation_mode == "keep_end") > 0 ? 1 : 0;
      if (count_targets(sides[0]) > 0 && count_targets(sides[1]) > 0) {
        std::ranges::move(sides, std::back_inserter(set.rows));
      } else {
        ++trimming.dropped;
      }
    }
    trimming.report(name, notes);
    limits_.check_length(name, longest_of(set.rows));
    for (size_t row = 0; row < set.rows.size(); row += 2)
      set.contests.push_back({{&set.rows[row]}, {&set.rows[row + 1]}});
    return set;
  }

  DpoOptions options_;
  RowLimits limits_;
  bool ahead_;
  bool has_begun_ = false;
  PairSet train_, eval_;
  Batching batching_;
};

}  // namespace

std::unique_ptr<Method> make_dpo(const ModelLimits& model, const TrainOptions& train, DpoOptions options,
                                 const std::vector<Pair>& pairs, const std::vector<Pair>& eval_pairs,
                                 std::vector<std::string>& notes) {
  require_one_of("truncation_mode", options.truncation_mode, {"keep_start", "keep_end"});
  options.max_length = RowLimits(model).settle(options.max_length);
  require(!options.loss_type.empty(), "loss_type must name at least one loss.");
  for (const std::string& type : options.loss_type) {
    require_one_of("loss_type", type, {"sigmoid", "hinge", "ipo", "robust", "sft"});
  }
  if (options.loss_weights.empty()) options.loss_weights.assign(options.loss_type.size(), 1);
  require(options.loss_weights.size() == options.loss_type.size(), "loss_weights has ", options.loss_weights.size(),
          " values for ", options.loss_type.size(), " losses. Give one for each.");
  for (const double weight : options.loss_weights) require(std::isfinite(weight), "loss_weights must be finite.");
  check_positive("beta", options.beta);
  require(options.label_smoothing >= 0 && options.label_smoothing < 0.5,
          "label_smoothing must be at least 0 and below 0.5, not ", options.label_smoothing, ".");
  require(options.label_smoothing == 0 || std::ranges::count(options.loss_type, "robust") > 0,
          "label_smoothing has no effect but on loss_type=\"robust\". Use that loss, or leave it out.");
  return std::make_unique<Dpo>(model, train, std::move(options), pairs, eval_pairs, notes);
}

}  // namespace onefit
