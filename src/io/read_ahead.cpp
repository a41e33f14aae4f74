#include "io/read_ahead.h"

#include <algorithm>

namespace onefit {
namespace {

/// One thread copies a few GB a second out of the page cache, so a GPU's link has work for many.
int64_t reader_count(const Target& target) { return target.is_gpu() ? 12 : 2; }

}  // namespace

int64_t chunk_bytes(const Target& target) { return target.is_gpu() ? kMostChunkBytes : kMiB; }
int64_t read_buffer_bytes(const Target& target) { return 2 * reader_count(target) * chunk_bytes(target); }

void read_ahead(Device& device, const std::vector<Chunk>& chunks, const LoadListener& listener) {
  constexpr int64_t kReportEvery = 64 * kMiB;
  if (chunks.empty()) return;
  ReadPlan plan{.slot_bytes = Arena::kAlignment, .threads = reader_count(device.target())};
  int64_t total = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t bytes = plan.regions.emplace_back(chunk.region).bytes();
    plan.regions.back().path = fs::absolute(chunk.region.path);  // a worker may be in another folder
    total += bytes;
    plan.slot_bytes = std::max(plan.slot_bytes, round_up(bytes, Arena::kAlignment));
  }
  if (listener) listener(0, total);
  plan.slots = std::clamp<int64_t>(read_buffer_bytes(device.target()) / plan.slot_bytes, 1, std::ssize(chunks));
  const HostMemory buffer = device.host_memory(plan.slots * plan.slot_bytes);
  plan.buffer = buffer.get();
  const std::unique_ptr<ReadRing> ring = device.read_ahead(plan);
  int64_t done = 0;
  for (int64_t index = 0; index < std::ssize(chunks); ++index) {
    ring->await(index);
    chunks[index].consume(plan.place_of(index));
    ring->give_back(index);
    const int64_t bytes = plan.regions[index].bytes();
    done += bytes;
    if (listener && (done == total || done % kReportEvery < bytes)) listener(done, total);
  }
}

}  // namespace onefit
