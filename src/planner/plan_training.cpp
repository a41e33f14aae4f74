#include <algorithm>
#include <limits>
#include <set>

#include "planner/planner.h"
#include "train/micro_batch.h"

namespace onefit {
namespace {

/// A saving of less than this is not worth any time.
constexpr double kSameSize = 1.02;

// Beyond these, GEMMs get no faster.
constexpr int64_t kMaxTokens = 20480;
constexpr int64_t kMostHeadRows = 4096;
constexpr int64_t kLeastHeadRows = 16;
constexpr int64_t kLeastTile = 128;

/// Gathering the rows that have targets costs a pass, which a few left out do not repay.
constexpr double kGatherBelow = 0.95;

using TrainingChoice = Choice<StepSettings>;

std::vector<Group> typical_groups(const TrainingWorkload& workload) {
  std::vector<Group> groups;
  for (int64_t index = 0; index < std::ssize(workload.typical_step); ++index) {
    if (index % workload.groups.size == 0)
      groups.push_back({index, std::max<int64_t>(0, workload.groups.typical_prompt - 1), {}});
    Group& group = groups.back();
    group.rows.push_back(workload.typical_step[index] - (workload.groups.size > 1 ? 1 : 0));
    group.common = std::min(group.common, group.rows.back() - 1);
  }
  return groups;
}

/// How many the groups take, and their mean rows.
std::pair<int64_t, int64_t> micro_batches(const std::vector<Group>& groups, const StepSettings& settings) {
  int64_t count = 0;
  int64_t rows = 0;
  for (const std::vector<Part>& parts : split_groups(groups, settings)) {
    ++count;
    for (const Part& part : parts) rows += part.load().rows;
  }
  return {count, std::max<int64_t>(2, ceil_div(rows, count))};
}

class TrainingSearch {
 public:
  TrainingSearch(const Job& job, DryRun& dry_run)
      : workload_(job.workload.training.value()),
        dry_run_(dry_run),
        layers_(std::ssize(job.model_config.spec.layers)),
        most_offloaded_(job.placement.can_offload() ? std::max<int64_t>(0, layers_ - 2) : 0),
        groups_(typical_groups(workload_)),
        group_rows_(std::min(workload_.groups.most_rows, workload_.groups.size * workload_.length)),
        least_tokens_(std::max(workload_.length, workload_.groups.whole ? group_rows_ : 0)),
        update_seconds_(dry_run.update().seconds) {
    for (const Group& group : groups_) {
      typical_ = typical_ + Part{&group, 0, std::ssize(group.rows), workload_.groups.shared ? group.common : 0}.load();
    }
  }

  TrainingChoice least() {
    const StepSettings settings = least_settings();
    std::vector candidates{measure(settings, {})};
    for (const int64_t tile : tiles_for(settings))
      candidates.push_back(measure(settings, {layers_, most_offloaded_, tile}));
    return std::ranges::min(candidates, {}, bytes_of);
  }

  TrainingChoice best(int64_t room) {
    std::vector<TrainingChoice> candidates;
    for (const int64_t tokens : token_counts()) {
      for (int64_t rows = kLeastHeadRows; rows == kLeastHeadRows || rows / 2 < std::min(tokens, kMostHeadRows);
           rows *= 2) {
        candidates.push_back(measure(settings_for(tokens, rows), {}));
      }
    }
    // The choice that ignores the room comes first, so that a plan which fits does not move with the free memory.
    TrainingChoice free_choice = smallest_of_fast(candidates);
    if (bytes_of(free_choice) <= room) return free_choice;
    std::ranges::stable_sort(candidates, {}, seconds_of);
    if (const std::vector<TrainingChoice> fitting = squeezed(candidates, room); !fitting.empty())
      return smallest_of_fast(fitting);
    // Offload takes much pinned memory, so it comes only when nothing else will do, and for the smallest micro-batch.
    for (const TrainingChoice& candidate : candidates) {
      if (candidate.settings.tokens > least_tokens_) continue;
      if (const auto found = offload(candidate.settings, room)) return measure(candidate.settings, *found);
    }
    return least();
  }

 private:
  static int64_t bytes_of(const TrainingChoice& candidate) { return candidate.footprint.bytes; }
  static double seconds_of(const TrainingChoice& candidate) { return candidate.footprint.seconds; }

  static TrainingChoice smallest_of_fast(std::vector<TrainingChoice> candidates) {
    const double fastest = seconds_of(std::ranges::min(candidates, {}, seconds_of));
    std::erase_if(candidates, [=](const TrainingChoice& each) { return seconds_of(each) > kTolerance * fastest; });
    const auto most =
        static_cast<int64_t>(kSameSize * static_cast<double>(bytes_of(std::ranges::min(candidates, {}, bytes_of))));
    std::erase_if(candidates, [most](const TrainingChoice& each) { return bytes_of(each) > most; });
    return std::ranges::min(candidates, {}, seconds_of);
  }

  /// Doublings of a row, and of a whole group.
  std::set<int64_t> token_counts() const {
    const int64_t most = std::max(least_tokens_, std::min(workload_.step_tokens, kMaxTokens));
    std::set<int64_t> counts{most};
    for (const int64_t unit : {least_tokens_, std::max(least_tokens_, group_rows_)}) {
      for (int64_t tokens = unit; tokens < most; tokens *= 2) counts.insert(tokens);
    }
    return counts;
  }

  StepSettings settings_for(int64_t tokens, int64_t head_rows) const {
    const GroupWorkload& groups = workload_.groups;
    // Room for twice the sequences that the usual rows would make.
    const int64_t sequences =
        std::min({ceil_div(2 * tokens * typical_.sequences, typical_.rows), workload_.step_sequences, tokens});
    return {.length = workload_.length,
            .tokens = tokens,
            .sequences = std::max(sequences, groups.whole ? groups.size + 1 : 0),
            .head_rows = std::min(head_rows, tokens),
            .gather_targets = workload_.target_share < kGatherBelow,
            .share_prompts = groups.shared,
            .dropout = workload_.dropout,
            .images = image_limits(tokens, groups.shared, ceil_div(tokens * std::ssize(groups_), typical_.rows))};
  }

  /// Room for the images of the row that has most, and for those of so many typical groups.
  ImageLimits image_limits(int64_t tokens, bool shared, int64_t groups) const {
    const int64_t copies = shared ? 1 : workload_.groups.size;
    const auto room = [&](int64_t ImageLoad::*field) {
      const int64_t most = (workload_.groups.whole ? copies : 1) * workload_.most_images.*field;
      return std::max(most, std::min(tokens, groups * copies * workload_.typical_images.*field));
    };
    return {{room(&ImageLoad::tokens), room(&ImageLoad::count)}, workload_.largest_image};
  }

  /// One row to a micro-batch, or one group if the loss needs it whole.
  StepSettings least_settings() const {
    const GroupWorkload& groups = workload_.groups;
    const bool shared = groups.shared && groups.whole;
    return {.length = workload_.length,
            .tokens = least_tokens_,
            .sequences = groups.whole ? groups.size + 1 : 1,
            .head_rows = std::min(kLeastHeadRows, least_tokens_),
            .gather_targets = false,
            .share_prompts = shared,
            .dropout = workload_.dropout,
            .images = image_limits(least_tokens_, shared, 0)};
  }

  /// Its seconds are those of a typical optimiser step.
  TrainingChoice measure(StepSettings settings, const RecomputePolicy& recompute) {
    settings.recompute = recompute;
    const auto [count, rows] = micro_batches(groups_, settings);
    Footprint footprint = dry_run_.micro_batch(settings, rows, true);
    footprint.seconds = static_cast<double>(count) * footprint.seconds + update_seconds_;
    return {settings, footprint};
  }

  /// None, then smaller and smaller ones.
  static std::vector<int64_t> tiles_for(const StepSettings& settings) {
    std::vector<int64_t> tiles{0};
    for (const int64_t parts : {4, 16}) {
      const int64_t tile = round_up(ceil_div(settings.tokens, parts), kLeastTile);
      if (tile < settings.tokens && tile != tiles.back()) tiles.push_back(tile);
    }
    return tiles;
  }

  bool fits(const StepSettings& settings, const RecomputePolicy& recompute, int64_t room) {
    return bytes_of(measure(settings, recompute)) <= room;
  }

  /// The least recomputation that fits or, past all of it, the largest tile.
  std::optional<RecomputePolicy> recomputing(const StepSettings& settings, int64_t room) {
    const auto fits_keeping = [&](int64_t kept) { return fits(settings, {layers_ - kept}, room); };
    if (fits_keeping(0)) return RecomputePolicy{layers_ - last_that_holds(0, layers_ - 1, fits_keeping)};
    for (const int64_t tile : tiles_for(settings)) {
      if (tile > 0 && fits(settings, {layers_, 0, tile}, room)) return RecomputePolicy{layers_, 0, tile};
    }
    return {};
  }

  /// The least that fits if every layer's mixer is recomputed before the rest of any layer is. Recomputing all must
  /// fit.
  RecomputePolicy recomputing_mixers_first(const StepSettings& settings, int64_t room) {
    const auto keeping = [this](int64_t halves) {
      const int64_t whole = std::max<int64_t>(0, layers_ - halves);
      return RecomputePolicy{.recomputed_layers = whole, .recomputed_mixers = std::min(halves, 2 * layers_ - halves)};
    };
    return keeping(
        last_that_holds(0, 2 * layers_ - 1, [&](int64_t halves) { return fits(settings, keeping(halves), room); }));
  }

  /// The tile with which the fewest layers need offloading.
  std::optional<RecomputePolicy> offload(const StepSettings& settings, int64_t room) {
    std::optional<RecomputePolicy> best;
    for (const int64_t tile : tiles_for(settings)) {
      const auto fits_keeping = [&](int64_t kept) {
        return fits(settings, {layers_, most_offloaded_ - kept, tile}, room);
      };
      if (!fits_keeping(0)) continue;
      const int64_t offloaded = most_offloaded_ - last_that_holds(0, most_offloaded_, fits_keeping);
      if (!best || offloaded < best->offloaded_layers) best = RecomputePolicy{layers_, offloaded, tile};
    }
    return best;
  }

  /// The candidates, which are fastest first, each made to fit by `recomputing`, but for those that cannot fit or
  /// cannot be chosen.
  std::vector<TrainingChoice> squeezed(const std::vector<TrainingChoice>& candidates, int64_t room) {
    std::vector<TrainingChoice> fitting;
    double fastest = std::numeric_limits<double>::infinity();
    for (TrainingChoice candidate : candidates) {
      if (seconds_of(candidate) > kTolerance * fastest) break;  // recomputation only adds to its time
      if (bytes_of(candidate) > room) {
        const std::optional<RecomputePolicy> found = recomputing(candidate.settings, room);
        if (!found) continue;
        candidate = measure(candidate.settings, *found);
      }
      fastest = std::min(fastest, seconds_of(candidate));
      fitting.push_back(candidate);
    }
    if (fitting.empty()) return fitting;
    const StepSettings best = std::ranges::min(fitting, {}, seconds_of).settings;
    if (best.recompute.recomputes() && best.recompute.mlp_tile == 0)
      fitting.push_back(measure(best, recomputing_mixers_first(best, room)));
    return fitting;
  }

  const TrainingWorkload& workload_;
  DryRun& dry_run_;
  int64_t layers_;
  int64_t most_offloaded_;
  std::vector<Group> groups_;  // of a typical step,
  Load typical_;               // and what they come to
  int64_t group_rows_;         // of the largest group
  int64_t least_tokens_;
  double update_seconds_;
};

}  // namespace

Choice<StepSettings> least_training(const Job& job, DryRun& dry_run) { return TrainingSearch(job, dry_run).least(); }

double typical_step_seconds(const Job& job, DryRun& dry_run, const StepSettings& settings, int64_t length) {
  const TrainingWorkload& workload = job.workload.training.value();
  const auto [count, rows] = micro_batches(typical_groups(workload), settings);
  StepSettings typical = settings;
  typical.length = length;
  typical.sequences = std::max(settings.sequences, ceil_div(rows, length));
  double each = dry_run.micro_batch(typical, rows, true).seconds;
  // That run scores with the policy too.
  if (workload.reference) each += dry_run.micro_batch(typical, rows, false).seconds / 2;
  return static_cast<double>(count) * each + dry_run.update().seconds;
}

Choice<StepSettings> choose_training(const Job& job, DryRun& dry_run, int64_t room) {
  return TrainingSearch(job, dry_run).best(room);
}

}  // namespace onefit
