#include "train/methods/preference_data.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <ranges>

namespace onefit {

bool ScoredRows::is_like(const ScoredRows& other) const {
  return rows.size() == other.rows.size() &&
         std::ranges::all_of(std::views::iota(int64_t{0}, rows.size()), [&](int64_t row) {
           const Row own = rows[row];
           const Row theirs = other.rows[row];
           return own.input_ids == theirs.input_ids && own.labels == theirs.labels;
         });
}

PairSet prepare_pairs(const std::string& name, Feed<Pair> pairs, const RowLimits& limits, const PairForm& form,
                      std::vector<std::string>& notes) {
  const int64_t limit = form.max_length.value_or(std::numeric_limits<int64_t>::max());
  PairSet set;
  DataPreview& preview = set.preview;
  const auto take = [&](const Pair& pair) {
    Rows sides(2);
    bool cut = false;
    for (Row& side : sides) {
      append(side, pair.prompt, false);
      append(side, &side == sides.data() ? pair.chosen : pair.rejected, true);
      check_row(concat("Row ", preview.rows, " of ", name), side, limits.vocabulary);
      cut |= truncate(side, limit, form.keep_end);
    }
    ++preview.rows;
    preview.cut += cut ? 1 : 0;
    if (count_targets(sides[0]) > 0 && count_targets(sides[1]) > 0) {
      if (form.labels_chosen_prompt) sides[0].labels = sides[0].input_ids;
      for (const Row& side : sides) set.rows.add(side);
    } else {
      ++preview.dropped;
    }
  };
  pairs.drain(take, [&set] { return set.size(); });
  require(preview.rows > 0, name, " has no pairs.");
  report_trimming(name, preview, limit, notes);
  limits.check_length(name, set.rows.longest());
  preview.first = {set.rows[0], set.rows[1]};
  return set;
}

std::vector<std::string> metric_names(const ScoredRows& set, const std::function<void(Averages&)>& add_blank) {
  if (set.rows.size() == 0) return {};
  Averages blank;
  blank.add("loss", 0);
  add_blank(blank);
  return blank.names();
}

TrainingWorkload pair_workload(const PairSet& set, const Batching& batching, bool share_prompts) {
  std::vector<int64_t> sizes;
  double prompt_tokens = 0;
  double targets = 0;
  for (int64_t index = 0; index < set.size(); ++index) {
    const Row chosen = set.rows[2 * index];
    const Row rejected = set.rows[2 * index + 1];
    const int64_t shared = std::min(common_rows(chosen, rejected), common_rows(rejected, chosen));
    sizes.push_back(length_of(chosen) + length_of(rejected) - 2 - (share_prompts ? shared : 0));
    prompt_tokens += static_cast<double>(shared + 1);
    targets += static_cast<double>(count_targets(chosen) + count_targets(rejected));
  }
  TrainingWorkload training;
  training.length = set.rows.longest();
  training.step_tokens = batching.largest_step(sizes);
  for (const int64_t index : batching.typical_step(sizes)) {
    for (const int64_t side : {0, 1}) training.typical_step.push_back(set.rows.length(2 * index + side));
  }
  training.step_sequences = std::ssize(training.typical_step) / 2 * 3;
  training.target_share = targets / static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
  training.groups = {.size = 2,
                     .typical_prompt = std::lround(prompt_tokens / static_cast<double>(sizes.size())),
                     .most_rows = std::ranges::max(sizes),
                     .shared = share_prompts,
                     .whole = true};
  return training;
}

}  // namespace onefit
