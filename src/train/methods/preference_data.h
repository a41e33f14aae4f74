// The data sets of the methods that train on given preferences.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "train/methods/methods.h"
#include "train/methods/preference.h"

namespace onefit {

/// Rows whose log-probabilities under the reference may be computed before training.
struct ScoredRows {
  RowStore rows;
  std::vector<double> references;  ///< Of each row, once they have been computed.
  DataPreview preview;

  /// Whether it has the same rows.
  bool is_like(const ScoredRows& other) const;
};

constexpr const char* kReferenceIsGone =
    " need the reference model, whose scores were computed before training. Give them to the trainer as eval_dataset, "
    "or set precompute_ref_log_probs=False.";

/// Pairs as rows, which their `PreferencePair`s point to.
struct Pairs {
  Rows rows;
  std::vector<PreferencePair> pairs;
};

/// Each chosen row is followed by its rejected one.
struct PairSet : ScoredRows {
  int64_t size() const { return rows.size() / 2; }

  template <class Indices>
  Pairs load(const Indices& indices) const {
    Pairs pairs;
    pairs.rows.reserve(2 * std::size(indices));
    const auto side = [&](int64_t row) {
      return Side{&pairs.rows.emplace_back(rows[row]), references.empty() ? 0 : references[row]};
    };
    for (const int64_t index : indices) pairs.pairs.push_back({side(2 * index), side(2 * index + 1)});
    return pairs;
  }
};

/// How a pair becomes two rows.
struct PairForm {
  std::optional<int64_t> max_length;
  bool keep_end = false;
  bool labels_chosen_prompt = false;
};

/// Checks and cuts the pairs, and drops those of which a completion is left with no token.
PairSet prepare_pairs(const std::string& name, Feed<Pair> pairs, const RowLimits& limits, const PairForm& form,
                      std::vector<std::string>& notes);

/// Cuts a step's items, one for each of `assignment.examples()`, into its batches.
template <class Item>
std::vector<std::span<Item>> by_batch(const Assignment& assignment, std::span<Item> items) {
  std::vector<std::span<Item>> batches;
  for (const std::span<const int64_t>& batch : assignment.batches) {
    batches.push_back(items.first(batch.size()));
    items = items.subspan(batch.size());
  }
  return batches;
}

/// What an evaluation of `set` reports: the loss, and the metrics that `add_blank` adds. None if the set is empty.
std::vector<std::string> metric_names(const ScoredRows& set, const std::function<void(Averages&)>& add_blank);

/// With each pair within one micro-batch.
TrainingWorkload pair_workload(const PairSet& set, const Batching& batching, bool share_prompts);

}  // namespace onefit
