#include "checkpoint/read_ahead.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace onefit {
namespace {

/// One thread copies a few GB a second out of the page cache, so a GPU's link has work for many.
int64_t reader_count(const Target& target) { return target.is_gpu() ? 12 : 2; }

/// Chunk i goes through slot i modulo their number.
class Ring {
 public:
  Ring(Device& device, const std::vector<Chunk>& chunks)
      : chunks_(chunks),
        slot_bytes_(round_up(std::ranges::max(chunks, {}, &Chunk::bytes).bytes, Arena::kAlignment)),
        slots_(std::clamp<int64_t>(read_buffer_bytes(device.target()) / slot_bytes_, 1, std::ssize(chunks))),
        buffer_(device.host_memory(std::ssize(slots_) * slot_bytes_)) {
    for (int64_t i = 0; i < std::min(reader_count(device.target()), std::ssize(slots_)); ++i) {
      readers_.emplace_back([this](const std::stop_token& stop) { read(stop); });
    }
  }

  /// Waits for the chunk's bytes.
  std::byte* take(size_t index) {
    std::unique_lock lock(mutex_);
    Slot& slot = slot_of(index);
    filled_.wait(lock, [&slot] { return slot.full; });
    if (slot.error) std::rethrow_exception(slot.error);
    return bytes_of(index);
  }

  /// Lets a later chunk have its slot once `in_use` has passed.
  void give_back(size_t index, std::future<void> in_use) {
    const std::scoped_lock lock(mutex_);
    slot_of(index) = {std::move(in_use)};
    consumed_ = index + 1;
    freed_.notify_one();
  }

 private:
  struct Slot {
    std::future<void> in_use;
    bool full = false;
    std::exception_ptr error{};
  };

  Slot& slot_of(size_t index) { return slots_[index % slots_.size()]; }
  std::byte* bytes_of(size_t index) const { return buffer_.get() + index % slots_.size() * slot_bytes_; }

  void read(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto has_work = [this] { return next_ < std::min(chunks_.size(), consumed_ + slots_.size()); };
    while (freed_.wait(lock, stop, has_work) && !stop.stop_requested()) {
      const size_t index = next_++;
      Slot& slot = slot_of(index);
      lock.unlock();
      try {
        if (slot.in_use.valid()) slot.in_use.get();
        chunks_[index].read(bytes_of(index));
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      slot.full = true;
      filled_.notify_one();
    }
  }

  const std::vector<Chunk>& chunks_;
  int64_t slot_bytes_;
  std::vector<Slot> slots_;
  HostMemory buffer_;
  std::mutex mutex_;
  std::condition_variable_any filled_, freed_;
  size_t next_ = 0;
  size_t consumed_ = 0;
  std::vector<std::jthread> readers_;  // last, so that they end first
};

}  // namespace

int64_t chunk_bytes(const Target& target) { return target.is_gpu() ? 4 * kMiB : kMiB; }
int64_t read_buffer_bytes(const Target& target) { return 2 * reader_count(target) * chunk_bytes(target); }

void read_ahead(Device& device, const std::vector<Chunk>& chunks, const LoadListener& listener) {
  constexpr int64_t kReportEvery = 64 * kMiB;
  if (chunks.empty()) return;
  int64_t total = 0;
  for (const Chunk& chunk : chunks) total += chunk.bytes;
  if (listener) listener(0, total);
  Ring ring(device, chunks);
  int64_t done = 0;
  for (size_t index = 0; index < chunks.size(); ++index) {
    chunks[index].consume(ring.take(index));
    ring.give_back(index, device.fence());
    done += chunks[index].bytes;
    if (listener && (done == total || done % kReportEvery < chunks[index].bytes)) listener(done, total);
  }
}

}  // namespace onefit
