#include "planner/planner.h"

#include <algorithm>
#include <array>
#include <limits>

#include "checkpoint/stream.h"
#include "io/read_ahead.h"

namespace onefit {
namespace {

Sizes describe_settings(const PlannedJob& layout, const Job& job) {
  const ModelConfig& model_config = job.model_config;
  const CacheLayout cache = model_config.cache_layout();
  Sizes settings;
  if (const auto& generation = layout.generation) {
    // In sequences of the full length, whose tokens cost less where layers have a window or recurrent state.
    const int64_t each = cache.sequence_pages(generation->length);
    settings = {{"max_model_len", layout.longest_generation().length},
                {"max_num_seqs", generation->sequences},
                {"max_num_batched_tokens", generation->tokens},
                {"kv_cache_tokens", generation->pages * round_up(generation->length, kPageTokens) / each},
                {"full_length_sequences", generation->pages / each}};
    if (generation->speculation.drafts > 0) settings["num_speculative_tokens"] = generation->speculation.drafts;
    if (generation->image_tokens > 0) settings["max_image_tokens"] = layout.longest_generation().image_tokens;
    if (cache.state_pages() > 0) settings["recurrent_state_bytes"] = cache.state_pages() * cache.page_bytes();
  }
  if (model_config.slots.count > 0) {
    settings.insert({{"max_loras", model_config.slots.count}, {"max_lora_rank", model_config.slots.rank}});
  }
  if (const auto& training = layout.training) {
    settings.insert({{"longest_row", training->length},
                     {"micro_batch_tokens", training->tokens},
                     {"head_chunk_rows", training->head_rows},
                     {"recomputed_layers", training->recompute.recomputed_layers}});
    if (const int64_t tokens = training->images.load.tokens; tokens > 0) settings["micro_batch_image_tokens"] = tokens;
    if (const int64_t layers = training->recompute.recomputed_mixers; layers > 0)
      settings["recomputed_mixers"] = layers;
    if (const int64_t rows = training->recompute.mlp_tile; rows > 0) settings["mlp_tile_rows"] = rows;
    if (const int64_t layers = training->recompute.offloaded_layers; layers > 0)
      settings["parked_layer_inputs"] = layers;
  }
  if (job.placement.names().size() > 1) {
    settings.insert(
        {{"data_parallel_size", job.placement.replicas()}, {"tensor_parallel_size", job.placement.shards()}});
    if (job.workload.training) settings["global_batch_size"] = job.workload.training->global_batch;
  }
  if (model_config.offload >= Offload::embedding && model_config.can_offload_embedding())
    settings["parked_embedding"] = 1;
  if (model_config.offload == Offload::optimizer) settings["parked_optimizer"] = 1;
  if (const auto [layers, cached] = model_config.expert_offload; layers > 0)
    settings.insert({{"parked_expert_layers", layers}, {"cached_experts", cached}});
  return settings;
}

/// Those that make a difference, cheapest first.
std::vector<Offload> offload_levels(const Job& job) {
  if (job.inherits || !job.placement.can_offload()) return {job.model_config.offload};
  std::vector levels{Offload::nothing};
  if (job.model_config.can_offload_embedding()) levels.push_back(Offload::embedding);
  if (job.model_config.trainable) levels.push_back(Offload::optimizer);
  return levels;
}

/// Frozen ones, if that frees more than the two layers' buffers take.
bool can_offload_experts(const Job& job) {
  return job.model_config.spec.mixture.layers > 2 && !job.inherits && job.placement.can_offload() &&
         (job.grows || !job.model_config.changes_experts());
}

int64_t least_budget(const Job& job, DryRun& dry_run) {
  const int64_t training = job.workload.training ? least_training(job, dry_run).footprint.bytes : 0;
  const int64_t generation = job.generates ? least_generation(job, dry_run).footprint.bytes : 0;
  return std::max({dry_run.streaming().bytes, dry_run.rewards().bytes, training, generation}) +
         job.placement.target().overhead();
}

/// A layout, and what its lack of room costs.
struct Rated {
  PlannedJob layout;
  Offload level = Offload::nothing;
  int64_t waves = 1;
  double seconds = 0;  ///< Of a training step.

  bool is_cramped() const { return waves > 1 || (layout.training && layout.training->recompute.recomputes()); }
  bool beats(const Rated& other) const {
    return waves != other.waves ? waves < other.waves : kTolerance * seconds < other.seconds;
  }
};

Rated lay_out_as_offloaded(const Job& job, DryRun& dry_run, int64_t minimum) {
  DevicePlan device;
  device.overhead = job.placement.target().overhead();
  device.minimum = minimum;
  device.budget = job.placement.budget();
  const int64_t room = std::max(device.budget, device.minimum) - device.overhead;
  const auto add_phase = [&device](const char* name, const Footprint& footprint) {
    device.phases[name] = footprint.bytes;
    if (footprint.bytes <= device.arena) return;
    device.arena = footprint.bytes;
    device.parts = footprint.parts;
  };

  Rated rated{.level = job.model_config.offload};
  PlannedJob& layout = rated.layout;
  add_phase("load_and_save", dry_run.streaming());
  if (job.workload.training) {
    const auto [settings, footprint] = choose_training(job, dry_run, room);
    layout.training = settings;
    layout.offload = settings.recompute.offloaded_layers * offloaded_layer_bytes(dry_run.model(), settings.tokens);
    rated.seconds = footprint.seconds;
    add_phase("train", footprint);
  }
  if (!job.classifiers.empty()) add_phase("reward", dry_run.rewards());
  if (job.generates) {
    const int64_t before = device.arena;
    const bool incidental = job.workload.generation.incidental;
    const auto [settings, footprint] =
        incidental ? choose_incidental_generation(job, dry_run, before) : choose_generation(job, dry_run, room);
    if (!incidental) rated.waves = rollout_waves(job, settings);
    layout.generation = settings;
    add_phase("generate", footprint);
    if (!job.grows && !incidental) {
      const GenerationSettings longer = choose_incidental_generation(job, dry_run, device.arena).settings;
      if (longer.length > settings.length) layout.long_generation = longer;
    }
    const CacheLayout cache = job.model_config.cache_layout();
    layout.first_commit = std::max(
        before, settings.cache_offset + cache.least_pages(settings.length, settings.tokens) * cache.page_bytes());
  }
  device.total = device.arena + device.overhead;
  layout.arena = device.arena;
  if (!job.grows) layout.first_commit = layout.arena;
  const int64_t host_each =
      std::max(kStreamBytes, read_buffer_bytes(job.placement.target())) + dry_run.offloaded() + layout.offload;
  layout.plan = {.fits = device.minimum <= device.budget,
                 .host = std::ssize(job.placement.names()) * host_each + job.workload.host_bytes,
                 .settings = describe_settings(layout, job)};
  for (const std::string& name : job.placement.names()) layout.plan.devices[name] = device;
  return rated;
}

/// For a job that cannot hold all its experts on the device. What the smallest settings leave of the budget goes to
/// experts but for a share, which is for larger steps and the cache.
class ExpertSearch {
 public:
  ExpertSearch(Job& job, int64_t minimum)
      : job_(job),
        mixture_(job.model_config.spec.mixture),
        minimum_(minimum),
        budget_(std::max(job.placement.budget(), minimum)) {}

  /// Also leaves the job with as much offloaded as it can have, but for the experts.
  bool is_needed() {
    job_.model_config.offload = offload_levels(job_).back();
    return !fits({}, 0);
  }

  PlannedJob best() {
    const bool trains = job_.workload.training.has_value();
    // Real routing is uneven, so copies of the busiest experts of every layer serve decoding better than whole layers.
    if (job_.grows) {
      const auto fits_caching = [this](int64_t cached) { return fits({mixture_.layers, cached}, kCacheShare); };
      const int64_t cached = last_that_holds(0, mixture_.experts / job_.placement.shards(), fits_caching);
      if (cached >= mixture_.top_k) consider({mixture_.layers, cached});
    }
    if (trains) {
      for (const double share : kTrainingShares) consider(fewest_layers(share));
    }
    for (const double share : {kCacheShare, 0.0}) {
      if (!best_ || !best_->layout.plan.fits) consider(fewest_layers(share));
    }
    job_.model_config.expert_offload = chosen_;
    return std::move(best_.value().layout);
  }

 private:
  static constexpr double kCacheShare = 1.0 / 16;
  static constexpr std::array kTrainingShares{1.0 / 8, 1.0 / 4};

  bool fits(ExpertOffload offload, double spare) {
    job_.model_config.expert_offload = offload;
    DryRun dry_run(job_);
    return least_budget(job_, dry_run) <= budget_ - static_cast<int64_t>(spare * static_cast<double>(budget_));
  }

  ExpertOffload fewest_layers(double spare) {
    const auto fits_keeping = [&](int64_t kept) { return fits({mixture_.layers - kept}, spare); };
    return {mixture_.layers - last_that_holds(0, mixture_.layers - 3, fits_keeping)};
  }

  void consider(ExpertOffload offload) {
    if (best_ && offload.layers == chosen_.layers && offload.cached == chosen_.cached) return;
    job_.model_config.expert_offload = offload;
    DryRun dry_run(job_);
    Rated rated = lay_out_as_offloaded(job_, dry_run, minimum_);
    rated.layout.plan.fits &= host_shortfall(job_, rated.layout.plan) == 0;
    if (best_ && best_->layout.plan.fits && !(rated.layout.plan.fits && rated.beats(*best_))) return;
    best_ = std::move(rated);
    chosen_ = offload;
  }

  Job& job_;
  const MixtureSpec& mixture_;
  int64_t minimum_, budget_;
  std::optional<Rated> best_;
  ExpertOffload chosen_;
};

}  // namespace

Job most_offloaded(Job job) {
  job.model_config.offload = offload_levels(job).back();
  if (can_offload_experts(job)) job.model_config.expert_offload = {job.model_config.spec.mixture.layers};
  return job;
}

Job with_length(Job job, int64_t length, int64_t row) {
  job.workload.generation.least_length = job.workload.generation.most_length = length;
  if (auto& training = job.workload.training) {
    training->length = row;
    training->groups.most_rows = std::numeric_limits<int64_t>::max();
    std::ranges::fill(training->typical_step, row);
  }
  return job;
}

int64_t minimum_budget(const Job& job) {
  const Job offloaded = most_offloaded(job);
  DryRun dry_run(offloaded);
  return least_budget(offloaded, dry_run);
}

int64_t host_shortfall(const Job& job, const Plan& plan) {
  // On the CPU the budget has seen to it. The token ids are in memory already, and so is what an earlier job offloaded.
  if (!job.placement.target().is_gpu() || job.placement.is_imagined()) return 0;
  const int64_t each = (plan.host - job.workload.host_bytes) / std::ssize(job.placement.names()) -
                       (job.placement.inherited() > 0 ? DryRun(job).offloaded() : 0);
  return job.placement.host_shortfall(each);
}

PlannedJob lay_out(Job& job) {
  const int64_t minimum = minimum_budget(job);
  if (ExpertSearch experts(job, minimum); can_offload_experts(job) && experts.is_needed()) return experts.best();
  const std::vector<Offload> levels = offload_levels(job);
  std::optional<Rated> best;
  for (const Offload level : levels) {
    job.model_config.offload = level;
    DryRun dry_run(job);
    if (level != levels.back() && least_budget(job, dry_run) > std::max(job.placement.budget(), minimum)) continue;
    Rated rated = lay_out_as_offloaded(job, dry_run, minimum);
    const bool host_has_room = host_shortfall(job, rated.layout.plan) == 0;
    rated.layout.plan.fits &= host_has_room;
    if (!best || (host_has_room && (!best->layout.plan.fits || rated.beats(*best)))) best = std::move(rated);
    if (!best->is_cramped()) break;
  }
  job.model_config.offload = best.value().level;
  return std::move(best->layout);
}

}  // namespace onefit
