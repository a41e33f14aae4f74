#include <fcntl.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "ops/backend.h"

namespace onefit {
namespace {

class ThreadedRing final : public ReadRing {
 public:
  ThreadedRing(Backend& backend, ReadPlan plan) : backend_(backend), plan_(std::move(plan)), slots_(plan_.slots) {
    for (const FileRegion& region : plan_.regions) files_.try_emplace(region.path, region.path, O_RDONLY);
    for (int64_t i = 0; i < std::min(plan_.threads, plan_.slots); ++i) {
      readers_.emplace_back([this](const std::stop_token& stop) { read(stop); });
    }
  }

  void await(int64_t index) override {
    std::unique_lock lock(mutex_);
    const Slot& slot = slot_of(index);
    filled_.wait(lock, [&slot] { return slot.full; });
    if (slot.error) std::rethrow_exception(slot.error);
  }

  void give_back(int64_t index) override {
    std::future<void> in_use = backend_.fence();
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

  Slot& slot_of(int64_t index) { return slots_[index % plan_.slots]; }

  void read(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto has_work = [this] { return next_ < std::min(std::ssize(plan_.regions), consumed_ + plan_.slots); };
    while (freed_.wait(lock, stop, has_work) && !stop.stop_requested()) {
      const int64_t index = next_++;
      Slot& slot = slot_of(index);
      lock.unlock();
      try {
        if (slot.in_use.valid()) slot.in_use.get();
        const FileRegion& region = plan_.regions[index];
        region.read(files_.at(region.path), plan_.place_of(index));
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      slot.full = true;
      filled_.notify_one();
    }
  }

  Backend& backend_;
  const ReadPlan plan_;
  std::map<std::string, File> files_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::condition_variable_any filled_, freed_;
  int64_t next_ = 0;
  int64_t consumed_ = 0;
  std::vector<std::jthread> readers_;  // last, so that they end first
};

}  // namespace

std::unique_ptr<ReadRing> Backend::read_ahead(const ReadPlan& plan) {
  return std::make_unique<ThreadedRing>(*this, plan);
}

}  // namespace onefit
