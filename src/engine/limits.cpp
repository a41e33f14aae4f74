// The reverse questions: not what a run needs, but how much a budget allows.
#include <limits>

#include "engine/planner.h"
#include "generate/generator.h"

namespace onefit {
namespace {

/// The job if all its rows, and its sequences, had this length.
Job with_length(Job job, int64_t length) {
  job.demand.generation.least_length = job.demand.generation.most_length = length;
  if (auto& training = job.demand.training) {
    training->length = length;
    training->step_tokens = std::max(training->step_tokens, length);
    training->groups.most_rows = std::numeric_limits<int64_t>::max();
    std::ranges::fill(training->typical_step, length);
  }
  return job;
}

/// Zero if not even the shortest fits.
int64_t longest_row(const Job& job) {
  const auto fits = [&job](int64_t length) {
    return minimum_budget(with_length(job, length)) <= job.placement.budget();
  };
  return fits(2) ? last_that_holds(2, job.blueprint.spec.max_positions, fits) : 0;
}

int64_t most_sequences(const Job& given, GenerationSettings settings) {
  constexpr int64_t kMost = 4096;
  const Job job = most_parked(given);
  const int64_t room = job.placement.budget() - job.placement.target().overhead();
  const int64_t each = pages_for(settings.length) * page_bytes(job.blueprint);
  Rehearsal rehearsal(job);
  return last_that_holds(0, std::clamp<int64_t>(room / each, 0, kMost), [&](int64_t count) {
    settings.sequences = count;
    settings.tokens = std::max(count, std::min<int64_t>(kPageTokens, settings.length));
    return rehearsal.generation(settings).bytes + count * each <= room;
  });
}

}  // namespace

Sizes find_limits(const Job& job, const Layout& layout) {
  Sizes limits;
  if (job.demand.training || job.grows) limits["budget_allows_row_tokens"] = longest_row(job);
  if (layout.generation) limits["budget_allows_sequences"] = most_sequences(job, *layout.generation);
  return limits;
}

}  // namespace onefit
