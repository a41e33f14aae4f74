#include "train/methods.h"

#include <algorithm>

namespace onefit {

std::optional<int64_t> RowLimits::settle(std::optional<int64_t> max_length) const {
  if (max_length) require(*max_length >= 2, "max_length must be at least 2, not ", *max_length, ".");
  return max_model_len ? std::min(*max_model_len, max_length.value_or(*max_model_len)) : max_length;
}

void RowLimits::check_length(const std::string& name, int64_t longest) const {
  require(longest <= max_positions, name, " has a row of ", longest, " tokens, but the model has ", max_positions,
          " positions. Set max_length=", max_positions, ".");
}

Demand RowLimits::offline_demand(TrainingDemand training, std::optional<int64_t> max_length) const {
  // Each further batch size costs a GPU time at the start.
  constexpr int64_t kSequences = 64;
  if (max_model_len) training.length = max_length.value();
  const int64_t most = max_model_len.value_or(std::min(max_positions, max_length.value_or(max_positions)));
  Demand demand;
  demand.generation = {.least_length = max_model_len.value_or(training.length),
                       .most_length = most,
                       .sequences = kSequences,
                       .typical_length = most,
                       .incidental = true};
  demand.training = std::move(training);
  if (!max_model_len) demand.length_option = "max_length";
  return demand;
}

PassageScores score(Host& host, const std::vector<Passage>& passages, Scorer scorer, Distribution distribution) {
  int64_t longest = 0;
  for (const Passage& passage : passages) longest = std::max(longest, length_of(*passage.row));
  const StepSettings settings = host.scoring_settings(longest);
  PassageScores scores;
  host.with_learner([&](Learner learner) {
    learner.settings = settings;
    scores = score_passages(learner, scorer, passages, distribution);
  });
  return scores;
}

}  // namespace onefit
