#include "backends/cpu/pool.h"

#include <algorithm>
#include <chrono>

#include "base/numeric.h"

namespace onefit::cpu {
namespace {

int await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == old && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  value.wait(old);
  return value;
}

}  // namespace

Pool::Pool(int threads) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  task_ = nullptr;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::serve(int thread) {
  for (int seen = await_change(round_, 0); task_ != nullptr; seen = await_change(round_, seen)) {
    work(thread);
    ++finished_;
    finished_.notify_one();
  }
}

void Pool::work(int thread) {
  for (int64_t index = next_++; index < count_; index = next_++) (*task_)(index, thread);
}

void Pool::run(int64_t count, const Task& task) {
  if (count == 1) return task(0, 0);
  task_ = &task;
  count_ = count;
  next_ = 0;
  finished_ = 0;
  ++round_;
  round_.notify_all();
  work(0);
  for (int done = finished_; done < size() - 1;) done = await_change(finished_, done);
}

void Pool::split(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kWorthAThread = 16384;
  const int64_t ranges = std::clamp<int64_t>(count * cost / kWorthAThread, 1, 4 * int64_t{size()});
  const int64_t each = std::max<int64_t>(1, ceil_div(count, ranges));
  run(ceil_div(count, each), [&](int64_t i, int) { body(i * each, std::min(count, (i + 1) * each)); });
}

}  // namespace onefit::cpu
