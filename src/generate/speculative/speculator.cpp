#include "generate/speculative/speculator.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace onefit {
namespace {

/// The estimates are rough, so drafts must promise this much more speed.
constexpr double kLeastGain = 1.04;

/// A draft's row reads the pages that its sequence reads anyway, largely from a cache.
constexpr double kRereadShare = 0.5;

/// A completion is expected to go on for as long as it has, and for at least so many tokens.
constexpr int64_t kLeastHorizon = 32;

struct Candidate {
  double chance = 0;
  size_t sequence = 0;  ///< In the batch.
  size_t depth = 0;     ///< The drafts before it.
};

/// Takes from the drafts' chances what it costs to catch up with the sequence first. That is as much time as `tokens`
/// take in plain steps, and is spread over the steps that the sequence has left.
void charge_for_backlog(std::vector<double>& chances, const Sequence& sequence, double tokens) {
  const double gain = std::reduce(chances.begin(), chances.end());
  const int64_t horizon = std::min(sequence.room(), std::max(kLeastHorizon, std::ssize(sequence.completion().tokens)));
  const double loss = tokens * (1 + gain) / static_cast<double>(horizon);
  if (loss >= gain) chances.clear();
  for (double& chance : chances) chance *= 1 - loss / gain;
}

/// How many of the candidates, in their order, make the fastest step.
int64_t count_that_pays(std::span<const Candidate> candidates, const std::vector<Sequence*>& batch,
                        const SpeculationSettings& settings) {
  const StepCosts& costs = settings.costs;
  const auto reading = [&costs](const Sequence* sequence) {
    size_t pages = 0;
    for (const BlockTable& table : sequence->held.kv) pages += table.pages.size();
    return costs.page * static_cast<double>(pages);
  };
  auto tokens = static_cast<double>(batch.size());
  double beside_step = 0;
  for (const Sequence* sequence : batch) beside_step += reading(sequence);
  double best_speed = kLeastGain * tokens / (costs.step[batch.size()] + beside_step);
  int64_t best = 0;
  beside_step += costs.wait;
  std::vector<size_t> widths(settings.drafts);  // the sequences that draft to each depth
  for (int64_t count = 1; const Candidate& candidate : candidates) {
    const size_t width = ++widths[candidate.depth];
    beside_step += costs.draft[width] - costs.draft[width - 1] + kRereadShare * reading(batch[candidate.sequence]);
    tokens += candidate.chance;
    if (const double speed = tokens / (costs.step[batch.size() + count] + beside_step); speed > best_speed) {
      best_speed = speed;
      best = count;
    }
    ++count;
  }
  return best;
}

}  // namespace

Speculator::Speculator(Drafter& drafter, Scheduler& scheduler, const SpeculationSettings& settings)
    : drafter_(drafter), scheduler_(scheduler), settings_(settings) {
  drafter.reset();
}

std::vector<DraftRequest> Speculator::choose(const std::vector<Sequence*>& batch) {
  const int64_t spare_rows = settings_.rows - std::ssize(batch);
  if (batch.empty() || spare_rows <= 0) return {};
  std::vector<std::vector<double>> chances = drafter_.estimate(batch, settings_.drafts);
  std::vector<Candidate> candidates;
  for (size_t index = 0; index < batch.size(); ++index) {
    // The row of the last draft gives a token too.
    std::vector<double>& own = chances[index];
    own.resize(std::min(std::ssize(own), batch[index]->room() - 1));
    if (settings_.adaptive) {
      const double seconds = settings_.costs.prefill * static_cast<double>(drafter_.backlog(*batch[index]));
      const double plain_speed = static_cast<double>(batch.size()) / settings_.costs.step[batch.size()];
      charge_for_backlog(own, *batch[index], seconds * plain_speed);
    }
    for (size_t depth = 0; depth < own.size(); ++depth) candidates.push_back({own[depth], index, depth});
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::chance);
  candidates.resize(std::min(std::ssize(candidates), spare_rows));
  if (settings_.adaptive) candidates.resize(count_that_pays(candidates, batch, settings_));

  std::vector<DraftRequest> requests(batch.size());
  for (const Candidate& each : candidates)
    requests[each.sequence] = {batch[each.sequence], static_cast<int64_t>(each.depth) + 1};
  std::erase_if(requests, [](const DraftRequest& request) { return request.count == 0; });
  return requests;
}

bool Speculator::would_draft() {
  std::vector<Sequence*> batch;
  for (Sequence* sequence : scheduler_.batch()) {
    if (!sequence->wants_more()) continue;
    if (sequence->computed + 1 < sequence->length()) return false;
    batch.push_back(sequence);
  }
  return !choose(batch).empty();
}

bool Speculator::add_drafts(const Step& step) {
  std::vector<Sequence*> batch;
  for (const ScheduledChunk& chunk : step) {
    if (!chunk.decodes() || chunk.end < chunk.sequence->length()) return false;
    batch.push_back(chunk.sequence);
  }
  std::vector<DraftRequest> requests = choose(batch);
  for (auto& [sequence, count] : requests) count = scheduler_.reserve_drafts(*sequence, count);
  std::erase_if(requests, [](const DraftRequest& request) { return request.count == 0; });
  if (requests.empty()) return false;
  drafter_.propose(std::move(requests));
  for (Sequence* sequence : batch) {
    sequence->completion().draft_tokens += std::ssize(sequence->drafts);
    if (sequence->drafts.empty()) scheduler_.discard_drafts(*sequence);
  }
  return std::ranges::any_of(batch, [](const Sequence* sequence) { return !sequence->drafts.empty(); });
}

bool Speculator::check(Sequence& sequence) {
  const bool has_draft = !sequence.drafts.empty() && !sequence.finished();
  const bool is_accepted = has_draft && sequence.drafts.front() == sequence.tokens().back();
  if (has_draft) drafter_.observe(is_accepted);
  is_accepted ? scheduler_.accept_draft(sequence) : scheduler_.discard_drafts(sequence);
  sequence.completion().accepted_tokens += is_accepted ? 1 : 0;
  return is_accepted;
}

}  // namespace onefit
