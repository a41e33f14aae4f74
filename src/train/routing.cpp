#include "train/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/ops.h"

namespace onefit {
namespace {

/// For each segment, `weight` or, for a shared prompt, which is no sequence of its own, zero.
std::vector<float> weigh_segments(const Segments& segments, float weight) {
  std::vector<float> weights(segments.parents.size(), weight);
  for (const int32_t parent : segments.parents) {
    if (parent != Segments::kNoParent) weights[parent] = 0;
  }
  return weights;
}

}  // namespace

RoutingMeter::RoutingMeter(const MixtureSpec& mixture, std::optional<double> coefficient)
    : experts_(mixture.experts),
      coefficient_(mixture.layers > 0 ? coefficient.value_or(mixture.aux_loss_coef.value_or(0)) : 0) {
  require(coefficient.value_or(0) == 0 || (mixture.layers > 0 && mixture.aux_loss_coef), "router_aux_loss_coef is ",
          coefficient.value_or(0), ", but this model has no balancing loss. Leave it out.");
  require(std::isfinite(coefficient_) && coefficient_ >= 0, "router_aux_loss_coef must be at least 0, not ",
          coefficient_, ".");
}

void RoutingMeter::restart(bool counts_scoring) {
  counts_scoring_ = counts_scoring;
  loss_ = 0;
  sequences_ = 0;
  picks_.clear();
}

void RoutingMeter::add(const std::vector<float>& losses, const std::vector<float>& picks) {
  const std::scoped_lock lock(mutex_);
  loss_ += std::accumulate(losses.begin(), losses.end(), 0.0);
  sequences_ += std::ssize(losses);
  picks_.resize(picks.size());
  std::ranges::transform(picks_, picks, picks_.begin(), std::plus());
}

double RoutingMeter::weighted_loss() const { return coefficient_ > 0 ? coefficient_ * mean_loss() : 0; }

Metrics RoutingMeter::metrics() const {
  if (picks_.empty()) return {};
  const auto blocks = static_cast<double>(std::ssize(picks_) / experts_);  // NOLINT(bugprone-integer-division)
  double busiest = 0;
  for (auto first = picks_.begin(); first != picks_.end(); first += experts_) {
    const double even = std::accumulate(first, first + experts_, 0.0) / static_cast<double>(experts_);
    busiest += *std::max_element(first, first + experts_) / even / blocks;
  }
  const auto idle = static_cast<double>(std::ranges::count(picks_, 0.0));
  Metrics metrics{{"experts/max_load", busiest}, {"experts/idle", idle / static_cast<double>(picks_.size())}};
  if (coefficient_ > 0) metrics["aux_loss"] = mean_loss();
  return metrics;
}

void RoutingMeter::add_picks_to(std::vector<std::vector<double>>& load) const {
  if (picks_.empty()) return;
  load.resize(picks_.size() / experts_, std::vector<double>(experts_));
  for (int64_t at = 0; at < std::ssize(picks_); ++at) load[at / experts_][at % experts_] += picks_[at];
}

RoutedBatch::RoutedBatch(const Model& model, const StepSettings& settings)
    : device_(model.device()), mixture_(model.spec().mixture), capacity_(settings.tokens) {
  if (mixture_.layers == 0) return;
  const auto take = [this](int64_t rows, int64_t cols, DType dtype = DType::f32) {
    return device_.arena().take(Purpose::activations, dtype, rows, cols);
  };
  choices_ = take(mixture_.layers * settings.tokens, mixture_.top_k, DType::i32);
  stats_ = take(mixture_.layers + 1, 2 * settings.sequences * mixture_.experts);
  picks_ = take(mixture_.layers, mixture_.experts);
  d_probabilities_ = take(settings.sequences, mixture_.experts);
  weights_ = take(settings.sequences, 1);
  losses_ = take(settings.sequences, 1);
}

void RoutedBatch::stage(StagingBuffer& staging, const MicroBatch& micro, bool counts, Batch& batch) {
  if (!choices_) return;
  const std::vector<int32_t>& starts = micro.segments.starts;
  const int32_t count = size32(starts) - 1;
  std::vector<int32_t> segments;
  for (int32_t segment = 0; segment < count; ++segment) segments.resize(starts[segment + 1], segment);
  choices_ = choices_.head(mixture_.layers * std::ssize(segments));
  stats_ = counts ? stats_.view(0, stats_.rows, 2 * count * mixture_.experts) : Tensor{};
  batch.routing = {choices_, true, staging.add(segments, capacity_), stats_.head(mixture_.layers)};
}

void RoutedBatch::begin(const MicroBatch& micro, bool replays) {
  if (!choices_) return;
  if (stats_) device_.run(Fill{stats_});
  if (!replays || micro.replayed.empty()) return device_.run(Fill{choices_, 0xFF});
  const int64_t top_k = mixture_.top_k;
  std::vector<int32_t> choices(choices_.count(), -1);
  for (const auto& [row, experts] : micro.replayed) {
    require(std::ssize(experts) == mixture_.layers * top_k &&
                std::ranges::all_of(experts, [this](int16_t expert) { return expert < mixture_.experts; }),
            "A row's routed_experts are not those of this model.");
    for (int64_t block = 0; block < mixture_.layers; ++block)
      std::copy_n(&experts[block * top_k], top_k, &choices[(block * std::ssize(micro.tokens) + row) * top_k]);
  }
  device_.upload(choices_, choices);
}

void RoutedBatch::balance(const MicroBatch& micro, float weight, Batch& batch) {
  if (!stats_) return;
  const Routing all{.stats = stats_};
  device_.run(Fill{picks_});
  for (int64_t block = 0; block < mixture_.layers; ++block)
    device_.run(SumRows{picks_.row_range(block, 1), all.stats_of(block, mixture_.experts).picks});
  device_.run(SumRows{stats_.row_range(mixture_.layers, 1), stats_.head(mixture_.layers)});
  const int64_t segments = std::ssize(micro.segments.parents);
  device_.upload(weights_, weigh_segments(micro.segments, weight));
  device_.run(BalancingLoss{losses_.head(segments), d_probabilities_.head(segments),
                            all.stats_of(mixture_.layers, mixture_.experts), weights_.head(segments),
                            batch.sequences.parents});
  if (weight != 0) batch.routing.d_probabilities = d_probabilities_.head(segments);
  coming_losses_ = device_.download<float>(losses_.head(segments));
  coming_picks_ = device_.download<float>(picks_);
}

void RoutedBatch::report(const MicroBatch& micro, RoutingMeter* meter) {
  if (!coming_losses_) return;
  const std::vector<float> all = coming_losses_.get();
  const std::vector<float> picks = coming_picks_.get();
  const std::vector<float> counts = weigh_segments(micro.segments, 1);
  std::vector<float> losses;
  for (size_t segment = 0; segment < all.size(); ++segment) {
    if (counts[segment] > 0) losses.push_back(all[segment]);
  }
  if (meter != nullptr) meter->add(losses, picks);
}

}  // namespace onefit
