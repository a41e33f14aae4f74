#include "engine/planner.h"

#include <algorithm>

#include "checkpoint/stream.h"
#include "generate/generator.h"

namespace onefit {
namespace {

Sizes describe_settings(const Layout& layout) {
  Sizes settings;
  if (const auto& generation = layout.generation) {
    settings = {{"max_model_len", generation->length},
                {"max_num_seqs", generation->sequences},
                {"max_num_batched_tokens", generation->tokens},
                {"kv_cache_tokens", generation->pages * kPageTokens},
                {"full_length_sequences", generation->pages / pages_for(generation->length)}};
  }
  if (const auto& training = layout.training) {
    settings.insert({{"longest_row", training->length},
                     {"micro_batch_tokens", training->tokens},
                     {"head_chunk_rows", training->head_rows},
                     {"recomputed_layers", training->recomputed_layers}});
  }
  return settings;
}

}  // namespace

int64_t minimum_budget(const Job& job, Rehearsal& rehearsal) {
  const int64_t training = job.demand.training ? least_training(job, rehearsal).footprint.bytes : 0;
  const int64_t generation = job.generates ? least_generation(job, rehearsal).footprint.bytes : 0;
  return std::max({rehearsal.streaming().bytes, rehearsal.rewards().bytes, training, generation}) +
         job.placement.target().overhead();
}

Layout lay_out(const Job& job, Rehearsal& rehearsal) {
  DevicePlan device;
  device.overhead = job.placement.target().overhead();
  device.minimum = minimum_budget(job, rehearsal);
  device.budget = job.placement.budget();
  const int64_t room = std::max(device.budget, device.minimum) - device.overhead;
  const auto add_phase = [&device](const char* name, const Footprint& footprint) {
    device.phases[name] = footprint.bytes;
    if (footprint.bytes <= device.arena) return;
    device.arena = footprint.bytes;
    device.parts = footprint.parts;
  };

  Layout layout;
  add_phase("load_and_save", rehearsal.streaming());
  if (job.demand.training) {
    const auto [settings, footprint] = choose_training(job, rehearsal, room);
    layout.training = settings;
    add_phase("train", footprint);
  }
  if (!job.classifiers.empty()) add_phase("reward", rehearsal.rewards());
  if (job.generates) {
    const int64_t before = device.arena;
    const auto [settings, footprint] = choose_generation(
        job, rehearsal, job.demand.generation.incidental ? std::max(before, device.minimum - device.overhead) : room);
    layout.generation = settings;
    add_phase("generate", footprint);
    layout.first_commit =
        std::max(before, settings.cache_offset + pages_for(settings.length) * page_bytes(job.blueprint));
  }
  device.total = device.arena + device.overhead;
  layout.arena = device.arena;
  if (!job.grows) layout.first_commit = layout.arena;
  layout.plan = {.fits = device.minimum <= device.budget,
                 .host = kStreamBytes + job.demand.host_bytes,
                 .settings = describe_settings(layout),
                 .devices = {{job.placement.name(), device}}};
  return layout;
}

}  // namespace onefit
