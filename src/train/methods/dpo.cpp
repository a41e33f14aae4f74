#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "train/losses/objectives.h"
#include "train/methods/methods.h"
#include "train/methods/preference_data.h"
#include "train/options.h"

namespace onefit {
namespace {

PairLoss operator+(const PairLoss& a, const PairLoss& b) {
  return {a.loss + b.loss, a.d_chosen + b.d_chosen, a.d_rejected + b.d_rejected};
}

/// What a pair's loss needs to know of its batch.
struct Place {
  double share = 0;  // of the step's loss
  double mean_chosen_tokens = 0;
  // AOT sorts two lists over the batch, and compares each value with the other list's of the same rank.
  double reference_margin = 0;  // that the pair's margin under the policy is compared with
  double rejected_ratio = 0;    // likewise for its chosen side's log-ratio
  double chosen_ratio = 0;      // and for its rejected side's
};

bool is_aot(const std::string& type) { return type.starts_with("aot"); }

/// Sets that field of each pair's place to the value of `other` that has the rank of the pair's `own`.
template <class Own, class Other>
void match_ranks(std::span<const PreferencePair> batch, const Own& own, const Other& other, std::span<Place> places,
                 double Place::*field) {
  std::vector<size_t> order(batch.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t pair) { return own(batch[pair]); });
  std::vector<double> others(batch.size());
  std::ranges::transform(batch, others.begin(), other);
  std::ranges::stable_sort(others);
  for (size_t rank = 0; rank < order.size(); ++rank) places[order[rank]].*field = others[rank];
}

std::vector<Place> places_in(std::span<const PreferencePair> batch, size_t step_batches) {
  int64_t tokens = 0;
  for (const PreferencePair& pair : batch) tokens += count_targets(*pair.chosen.row);
  const auto pairs = static_cast<double>(batch.size());
  std::vector<Place> places(batch.size(),
                            {1 / (pairs * static_cast<double>(step_batches)), static_cast<double>(tokens) / pairs});
  const auto chosen = [](const PreferencePair& pair) { return pair.chosen.log_ratio(); };
  const auto rejected = [](const PreferencePair& pair) { return pair.rejected.log_ratio(); };
  const auto policy = [](const PreferencePair& pair) {
    return pair.chosen.policy.logprob - pair.rejected.policy.logprob;
  };
  const auto reference = [](const PreferencePair& pair) { return pair.chosen.reference - pair.rejected.reference; };
  match_ranks(batch, policy, reference, places, &Place::reference_margin);
  match_ranks(batch, chosen, rejected, places, &Place::rejected_ratio);
  match_ranks(batch, rejected, chosen, places, &Place::chosen_ratio);
  return places;
}

PairLoss aot_loss(const DpoOptions& options, bool paired, const PreferencePair& pair, const Place& place) {
  const auto of = [&options](double margin) { return dpo_smoothed(margin, options.beta, options.label_smoothing); };
  const auto& [chosen, rejected] = pair;
  if (paired) {
    const auto [loss, slope] = of(chosen.policy.logprob - rejected.policy.logprob - place.reference_margin);
    return {loss, slope, -slope};
  }
  const auto [loss, slope] = of(chosen.log_ratio() - place.rejected_ratio);
  return {loss, slope, -of(place.chosen_ratio - rejected.log_ratio()).slope};
}

/// One of the summed losses.
PairLoss pair_loss(const DpoOptions& options, const std::string& type, const PreferencePair& pair, const Place& place) {
  const auto& [chosen, rejected] = pair;
  const double mean_chosen_tokens = place.mean_chosen_tokens;
  if (is_aot(type)) return aot_loss(options, type == "aot", pair, place);
  if (type == "sft") return {-chosen.policy.logprob / mean_chosen_tokens, -1 / mean_chosen_tokens, 0};
  // Every other loss is made of terms, each for the margin c * the chosen one's log-ratio + r * the rejected one's.
  const auto term = [&](const auto& function, double c, double r, double share = 1) {
    const auto [loss, slope] = function(c * pair.chosen.log_ratio() + r * pair.rejected.log_ratio(), options.beta);
    return PairLoss{share * loss, share * slope * c, share * slope * r};
  };
  const auto robust = [&](double margin, double beta) { return dpo_robust(margin, beta, options.label_smoothing); };
  const auto exo = [&](double margin, double beta) { return dpo_exo(margin, beta, options.label_smoothing); };
  const auto discopop = [&](double margin, double beta) { return dpo_discopop(margin, beta, options.discopop_tau); };
  if (type == "exo_pair") return term(exo, 1, -1);
  if (type == "discopop") return term(discopop, 1, -1);
  if (type == "hinge") return term(dpo_hinge, 1, -1);
  if (type == "robust") return term(robust, 1, -1);
  // As in TRL, IPO's margin is of means over tokens.
  if (type == "ipo") return term(dpo_ipo, 1 / chosen.policy.targets, -1 / rejected.policy.targets);
  if (type == "sigmoid_norm") return term(dpo_sigmoid, 1 / chosen.policy.targets, -1 / rejected.policy.targets);
  if (type == "apo_zero") return term(dpo_anchored, 1, 0) + term(dpo_anchored, 0, -1);
  if (type == "apo_down") return term(dpo_anchored, -1, 0) + term(dpo_anchored, 1, -1);
  if (type == "bco_pair") return term(dpo_sigmoid, 1, 0) + term(dpo_sigmoid, 0, -1);
  if (type == "sppo_hard") return term(dpo_ipo, 1, 0) + term(dpo_ipo, 0, -1);
  if (type == "nca_pair")
    return term(dpo_sigmoid, 1, 0) + term(dpo_sigmoid, -1, 0, 0.5) + term(dpo_sigmoid, 0, -1, 0.5);
  return term(dpo_sigmoid, 1, -1);
}

class Dpo final : public Method {
 public:
  Dpo(const ModelLimits& model, const TrainOptions& train, DpoOptions options, Feed<Pair> pairs,
      const std::vector<Pair>& eval_pairs, std::vector<std::string>& notes)
      : options_(std::move(options)),
        limits_(model),
        ahead_(options_.precompute_ref_log_probs.value_or(!model.has_adapter && !train.sync_ref_model)),
        train_(prepare("train_dataset", std::move(pairs), notes)),
        batching_{train_.size(), train.per_device_train_batch_size, train.gradient_accumulation_steps,
                  train.dataloader_drop_last} {
    batching_.require_a_batch();
    if (!eval_pairs.empty()) eval_ = prepare("eval_dataset", eval_pairs, notes);
  }

  std::string name() const override { return "DPO"; }
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return train_.preview; }
  bool precomputes_reference() const override { return ahead_; }

  Workload workload() const override {
    TrainingWorkload training = pair_workload(train_, batching_, options_.share_prompts);
    training.length = std::max(training.length, eval_.rows.longest());
    training.reference = !ahead_;
    training.dropout = !options_.disable_dropout;

    Workload workload = limits_.offline_workload(training, options_.max_length);
    workload.host_bytes = train_.rows.host_bytes() + eval_.rows.host_bytes();
    return workload;
  }

  /// It runs before any step and before a checkpoint is read, so the policy is then still the reference.
  void begin(TrainContext& context, const std::filesystem::path& /*checkpoint*/) override {
    for (PairSet* set : {&train_, &eval_}) compute_ahead(context, *set);
    has_begun_ = true;
  }

  StepResult add_step(TrainContext& context, const Hooks& /*hooks*/, const Assignment& assignment,
                      Averages& metrics) override {
    StepResult result;
    Pairs loaded = train_.load(assignment.examples());
    std::vector<PreferencePair>& pairs = loaded.pairs;
    if (!ahead_) score_reference(context, pairs, Scorer::reference, limits_.vocabulary);
    // A batch's order must be known before any gradient.
    if (std::ranges::any_of(options_.loss_type, is_aot)) score_policy(context, pairs, limits_.vocabulary);
    std::vector<Place> places;
    const std::vector<std::span<PreferencePair>> batches = by_batch(assignment, std::span(pairs));
    for (const std::span<PreferencePair> batch : batches)
      std::ranges::copy(places_in(batch, batches.size()), std::back_inserter(places));
    const auto loss_at = [&](size_t pair) { return loss_of(pairs[pair], places[pair]); };
    add_pair_gradients(context, pairs, limits_.vocabulary, assignment.key(Stream::dropout), loss_at);

    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      result.loss += loss_at(pair).loss;
      result.tokens += length_of(*pairs[pair].chosen.row) + length_of(*pairs[pair].rejected.row);
    }
    for (const std::span<PreferencePair> batch : batches) add_metrics(batch, metrics);
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override {
    return metric_names(eval_, [this](Averages& blank) { add_metrics(std::vector<PreferencePair>(1), blank); });
  }

  Metrics evaluate(TrainContext& context, const Hooks& /*hooks*/, const Assignment& /*assignment*/,
                   std::optional<Data> data) override {
    std::vector<std::string> notes;
    PairSet given = data ? prepare("eval_dataset", data_as<std::vector<Pair>>(*data, "pairs"), notes) : PairSet();
    for (std::string& note : notes) context.note(std::move(note));
    // Pairs that the constructor had keep the reference scores that were computed for them.
    PairSet& set = !data || given.is_like(eval_) ? eval_ : given.is_like(train_) ? train_ : given;
    require(set.size() > 0, kNothingToEvaluate);
    require(!ahead_ || !set.references.empty() || !has_begun_, "These pairs", kReferenceIsGone);
    compute_ahead(context, set);
    Pairs pairs = set.load(std::views::iota(int64_t{0}, set.size()));
    if (!ahead_) score_reference(context, pairs.pairs, Scorer::reference, limits_.vocabulary);
    score_policy(context, pairs.pairs, limits_.vocabulary);

    const std::vector<Place> places = places_in(pairs.pairs, 1);
    double loss = 0;
    for (size_t pair = 0; pair < places.size(); ++pair) loss += loss_of(pairs.pairs[pair], places[pair]).loss;
    Averages metrics;
    metrics.add("loss", loss);
    add_metrics(pairs.pairs, metrics);
    return metrics.take();
  }

 private:
  PairLoss loss_of(const PreferencePair& pair, const Place& place) const {
    PairLoss sum;
    for (size_t i = 0; i < options_.loss_type.size(); ++i) {
      const PairLoss own = pair_loss(options_, options_.loss_type[i], pair, place);
      const double weight = options_.loss_weights[i] * place.share;
      sum = sum + PairLoss{weight * own.loss, weight * own.d_chosen, weight * own.d_rejected};
    }
    return sum;
  }

  void add_metrics(std::span<const PreferencePair> batch, Averages& metrics) const {
    add_preference_metrics(batch, options_.beta, metrics);
    ScoreTotals chosen;
    ScoreTotals rejected;
    for (const PreferencePair& pair : batch) {
      chosen.add(pair.chosen.policy);
      rejected.add(pair.rejected.policy);
    }
    metrics.add("entropy", (chosen.entropy + rejected.entropy) / (chosen.targets + rejected.targets));
    metrics.add("mean_token_accuracy", chosen.correct / chosen.targets);
  }

  void compute_ahead(TrainContext& context, PairSet& set) const {
    if (!ahead_ || !set.references.empty()) return;
    std::vector<double> references;
    for (int64_t first = 0; first < set.size(); first += kScoredAtOnce) {
      Pairs some = set.load(std::views::iota(first, std::min(first + kScoredAtOnce, set.size())));
      score_reference(context, some.pairs, Scorer::policy, limits_.vocabulary);
      for (const auto& [chosen, rejected] : some.pairs)
        references.insert(references.end(), {chosen.reference, rejected.reference});
    }
    set.references = std::move(references);
  }

  PairSet prepare(const std::string& name, Feed<Pair> pairs, std::vector<std::string>& notes) const {
    return prepare_pairs(name, std::move(pairs), limits_, {options_.max_length, options_.truncation_mode == "keep_end"},
                         notes);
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
                                 Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                                 std::vector<std::string>& notes) {
  require_one_of("truncation_mode", options.truncation_mode, {"keep_start", "keep_end"});
  options.max_length = RowLimits(model).settle(options.max_length);
  require(!options.loss_type.empty(), "loss_type must name at least one loss.");
  for (const std::string& type : options.loss_type) {
    require_one_of("loss_type", type,
                   {"sigmoid", "hinge", "ipo", "robust", "sft", "sigmoid_norm", "apo_zero", "apo_down", "bco_pair",
                    "nca_pair", "sppo_hard", "exo_pair", "aot", "aot_unpaired", "discopop"});
  }
  if (options.loss_weights.empty()) options.loss_weights.assign(options.loss_type.size(), 1);
  require(options.loss_weights.size() == options.loss_type.size(), "loss_weights has ", options.loss_weights.size(),
          " values for ", options.loss_type.size(), " losses. Give one for each.");
  for (const double weight : options.loss_weights) require(std::isfinite(weight), "loss_weights must be finite.");
  check_positive("beta", options.beta);
  require(options.label_smoothing >= 0 && options.label_smoothing < 0.5,
          "label_smoothing must be at least 0 and below 0.5, not ", options.label_smoothing, ".");
  const auto smooths = [](const std::string& type) { return type == "robust" || type == "exo_pair" || is_aot(type); };
  require(options.label_smoothing == 0 || std::ranges::any_of(options.loss_type, smooths),
          "label_smoothing has no effect but on loss_type=\"robust\", \"exo_pair\", \"aot\" and \"aot_unpaired\". ",
          "Use one of them, or leave it out.");
  require(options.label_smoothing > 0 || std::ranges::count(options.loss_type, "exo_pair") == 0,
          "loss_type=\"exo_pair\" needs a label_smoothing above 0. Its authors advise 0.001.");
  check_positive("discopop_tau", options.discopop_tau);
  return std::make_unique<Dpo>(model, train, std::move(options), std::move(pairs), eval_pairs, notes);
}

}  // namespace onefit
