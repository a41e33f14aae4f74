#include <algorithm>
#include <limits>
#include <numeric>

#include "engine/planner.h"

namespace onefit {
namespace {

/// How much slower than the fastest plan a smaller one may be.
constexpr double kTolerance = 1.03;

// Beyond these, products get no faster.
constexpr int64_t kMostTokens = 16384;
constexpr int64_t kMostHeadRows = 4096;
constexpr int64_t kLeastHeadRows = 16;

/// Gathering the rows that have targets costs a pass, which a few left out do not repay.
constexpr double kGatherBelow = 0.95;

using Candidate = Choice<StepSettings>;

class Search {
 public:
  Search(const Job& job, Rehearsal& rehearsal)
      : demand_(job.demand.training.value()),
        rehearsal_(rehearsal),
        layers_(std::ssize(job.blueprint.spec.layers)),
        typical_tokens_(std::reduce(demand_.typical_step.begin(), demand_.typical_step.end())),
        update_seconds_(rehearsal.update().seconds) {}

  Candidate least() {
    const StepSettings settings = settings_for(demand_.length, kLeastHeadRows);
    return std::ranges::min({measure(settings, 0), measure(settings, layers_)}, {}, bytes_of);
  }

  Candidate best(int64_t room) {
    std::vector<Candidate> candidates;
    const int64_t most = std::max(demand_.length, std::min(demand_.step_tokens, kMostTokens));
    for (int64_t tokens = demand_.length; tokens < 2 * most; tokens *= 2) {
      for (int64_t rows = kLeastHeadRows; rows == kLeastHeadRows || rows / 2 < std::min(tokens, kMostHeadRows);
           rows *= 2) {
        candidates.push_back(measure(settings_for(std::min(tokens, most), rows), 0));
      }
    }
    // The choice that ignores the room comes first, so that a plan which fits does not move with the free memory.
    const Candidate free_choice = smallest_of_fast(candidates);
    return bytes_of(free_choice) <= room ? free_choice : smallest_of_fast(squeezed(std::move(candidates), room));
  }

 private:
  static int64_t bytes_of(const Candidate& candidate) { return candidate.footprint.bytes; }
  static double seconds_of(const Candidate& candidate) { return candidate.footprint.seconds; }

  static Candidate smallest_of_fast(std::vector<Candidate> candidates) {
    const double fastest = seconds_of(std::ranges::min(candidates, {}, seconds_of));
    std::erase_if(candidates, [fastest](const Candidate& each) { return seconds_of(each) > kTolerance * fastest; });
    return std::ranges::min(candidates, {}, bytes_of);
  }

  StepSettings settings_for(int64_t tokens, int64_t head_rows) const {
    // Room for twice the sequences that rows of the usual length would make.
    const int64_t sequences = ceil_div(2 * tokens * std::ssize(demand_.typical_step), typical_tokens_);
    return {.length = demand_.length,
            .tokens = tokens,
            .sequences = std::min({sequences, demand_.step_sequences, tokens / 2}),
            .head_rows = std::min(head_rows, tokens),
            .gather_targets = demand_.target_share < kGatherBelow};
  }

  /// Its seconds are those of a typical optimiser step.
  Candidate measure(StepSettings settings, int64_t recomputed_layers) {
    settings.recomputed_layers = recomputed_layers;
    const int64_t count = std::ssize(fill_bins(demand_.typical_step, settings.tokens, settings.sequences));
    Footprint footprint = rehearsal_.micro_batch(settings, ceil_div(typical_tokens_, count), true);
    footprint.seconds = static_cast<double>(count) * footprint.seconds + update_seconds_;
    return {settings, footprint};
  }

  /// Each candidate with the least recomputation that fits, but for those that cannot fit or cannot be chosen.
  std::vector<Candidate> squeezed(std::vector<Candidate> candidates, int64_t room) {
    std::ranges::stable_sort(candidates, {}, seconds_of);
    std::vector<Candidate> fitting;
    double fastest = std::numeric_limits<double>::infinity();
    for (Candidate& candidate : candidates) {
      if (seconds_of(candidate) > kTolerance * fastest) break;  // recomputation only adds to its time
      if (bytes_of(candidate) > room) {
        const auto fits_keeping = [&](int64_t kept) {
          return bytes_of(measure(candidate.settings, layers_ - kept)) <= room;
        };
        if (!fits_keeping(0)) continue;
        candidate = measure(candidate.settings, layers_ - last_that_holds(0, layers_ - 1, fits_keeping));
      }
      fastest = std::min(fastest, seconds_of(candidate));
      fitting.push_back(candidate);
    }
    return fitting;
  }

  const TrainingDemand& demand_;
  Rehearsal& rehearsal_;
  int64_t layers_;
  int64_t typical_tokens_;
  double update_seconds_;
};

}  // namespace

Choice<StepSettings> least_training(const Job& job, Rehearsal& rehearsal) { return Search(job, rehearsal).least(); }

Choice<StepSettings> choose_training(const Job& job, Rehearsal& rehearsal, int64_t room) {
  return Search(job, rehearsal).best(room);
}

}  // namespace onefit
