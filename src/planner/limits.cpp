// The reverse questions: not what a run needs, but how much a budget allows.
#include "planner/planner.h"

namespace onefit {
namespace {

/// Zero if not even the shortest fits.
int64_t longest_row(const Job& job) {
  const auto fits = [&job](int64_t length) {
    return minimum_budget(with_length(job, length, length)) <= job.placement.budget();
  };
  return fits(2) ? last_that_holds(2, job.model_config.spec.max_positions, fits) : 0;
}

int64_t most_sequences(const Job& given, GenerationSettings settings) {
  constexpr int64_t kMost = 4096;
  const Job job = most_offloaded(given);
  const int64_t room = job.placement.budget() - job.placement.target().overhead();
  const CacheLayout cache = job.model_config.cache_layout();
  const int64_t each = cache.sequence_pages(settings.length) * cache.page_bytes();
  const int64_t once = cache.least_pages(settings.length, kPageTokens) * cache.page_bytes() - each;
  DryRun dry_run(job);
  return last_that_holds(0, std::clamp<int64_t>(room / each, 0, kMost), [&](int64_t count) {
    settings.sequences = count;
    settings.tokens = std::max(count, std::min<int64_t>(kPageTokens, settings.length));
    return dry_run.generation(settings).bytes + count * each + once <= room;
  });
}

}  // namespace

Sizes find_limits(const Job& job, const PlannedJob& layout) {
  Sizes limits;
  if (job.workload.training || job.grows) limits["budget_allows_row_tokens"] = longest_row(job);
  if (layout.generation) limits["budget_allows_sequences"] = most_sequences(job, *layout.generation);
  return limits;
}

}  // namespace onefit
