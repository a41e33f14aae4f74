#include "train/preference.h"

namespace onefit {
namespace {

/// Passage 2i is the chosen side of pair i, and the next the rejected one.
std::vector<Passage> passages_of(std::span<const Contest> contests) {
  std::vector<Passage> passages;
  for (int64_t pair = 0; pair < std::ssize(contests); ++pair) {
    for (const Row* row : {contests[pair].chosen.row, contests[pair].rejected.row}) passages.push_back({row, 0, pair});
  }
  return passages;
}

void set_policy(Contest& contest, const PassageScores& scores, size_t pair) {
  contest.chosen.policy = ScoreTotals().add(scores[2 * pair]);
  contest.rejected.policy = ScoreTotals().add(scores[2 * pair + 1]);
}

}  // namespace

void score_reference(Host& host, std::span<Contest> contests, Scorer scorer, int64_t vocabulary) {
  const PassageScores scores = score(host, passages_of(contests), scorer, {vocabulary});
  for (size_t pair = 0; pair < contests.size(); ++pair) {
    contests[pair].chosen.reference = ScoreTotals().add(scores[2 * pair]).logprob;
    contests[pair].rejected.reference = ScoreTotals().add(scores[2 * pair + 1]).logprob;
  }
}

void score_policy(Host& host, std::span<Contest> contests, int64_t vocabulary) {
  const PassageScores scores = score(host, passages_of(contests), Scorer::policy, {vocabulary});
  for (size_t pair = 0; pair < contests.size(); ++pair) set_policy(contests[pair], scores, pair);
}

void add_pair_gradients(Host& host, std::span<Contest> contests, int64_t vocabulary, uint64_t dropout_key,
                        const std::function<PairLoss(size_t)>& loss_of) {
  const Weigher weigher = [&](int64_t passage, const PassageScores& scores) {
    const size_t pair = passage / 2;
    expect(!scores[passage ^ 1].empty(), "a pair within one micro-batch");
    set_policy(contests[pair], scores, pair);
    const PairLoss loss = loss_of(pair);
    return std::vector(scores[passage].size(), passage % 2 == 0 ? -loss.d_chosen : -loss.d_rejected);
  };
  host.with_learner([&](const Learner& learner) {
    add_gradients(learner, passages_of(contests), {vocabulary}, dropout_key, weigher);
  });
}

void add_preference_metrics(std::span<const Contest> contests, double beta, Averages& metrics) {
  Averages batch;
  for (const Contest& contest : contests) {
    batch.add("rewards/chosen", beta * contest.chosen.log_ratio());
    batch.add("rewards/rejected", beta * contest.rejected.log_ratio());
    batch.add("rewards/margins", beta * contest.margin());
    batch.add("rewards/accuracies", contest.margin() > 0 ? 1 : 0);
    batch.add("logps/chosen", contest.chosen.policy.logprob);
    batch.add("logps/rejected", contest.rejected.policy.logprob);
  }
  metrics.add(batch.take());
}

}  // namespace onefit
