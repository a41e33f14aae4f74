#include "cache/page_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace onefit {

int64_t PagePool::unused() const {
  return std::ssize(queues_[kEmpty]) + std::ssize(queues_[kUnlikely]) + std::ssize(queues_[kLikely]);
}

bool PagePool::grow_to(int64_t count) {
  if (count > limit_ || !commit_(count)) return false;
  const auto first_old = queues_[kEmpty].begin();
  for (auto page = static_cast<int32_t>(pages_.size()); page < count; ++page) {
    pages_.push_back({.place = queues_[kEmpty].insert(first_old, page)});
  }
  return true;
}

bool PagePool::has_room_for(int64_t count) {
  const int64_t needed = held() + count;
  if (needed <= std::ssize(pages_)) return true;
  // Committing is slow, so take some ahead where the device has it.
  return needed <= limit_ && (grow_to(std::min(limit_, needed + needed / 4)) || grow_to(needed));
}

void PagePool::reserve(int64_t count) { has_room_for(std::min(count, limit_ - held())); }

void PagePool::hold(PageTable& table, int32_t page) {
  if (pages_[page].users++ == 0) queues_[pages_[page].queue].erase(pages_[page].place);
  table.push_back(page);
}

void PagePool::share(PageTable& table, std::span<const int32_t> pages) {
  for (const int32_t page : pages) hold(table, page);
}

/// An unused page, to be written.
void PagePool::take(PageTable& table, int32_t page) {
  hold(table, page);
  if (const auto on_evict = std::exchange(pages_[page].on_evict, nullptr)) on_evict();
}

bool PagePool::extend(PageTable& table, int64_t count) {
  if (!has_room_for(count - std::ssize(table))) return false;
  while (std::ssize(table) < count) {
    take(table, std::ranges::find_if(queues_, [](const auto& queue) { return !queue.empty(); })->front());
  }
  return true;
}

bool PagePool::take_run(PageTable& table, int64_t count) {
  for (const bool evicts : {false, true}) {
    int32_t first = 0;
    for (int32_t page = 0; page < std::ssize(pages_) && page < first + count; ++page) {
      if (pages_[page].users > 0 || (!evicts && pages_[page].on_evict)) first = page + 1;
    }
    if (first + count > std::ssize(pages_) && !grow_to(first + count)) continue;
    for (int32_t page = first; page < first + count; ++page) take(table, page);
    return true;
  }
  return false;
}

void PagePool::release(PageTable& table) {
  release(table, Reuse::likely);
  table.clear();
}

void PagePool::release(std::span<const int32_t> pages, Reuse reuse) {
  // Last page first: a cached page is of no use once the one before it has gone.
  for (const int32_t index : std::views::reverse(pages)) {
    Page& page = pages_[index];
    if (--page.users > 0) continue;
    page.queue = !page.on_evict ? kEmpty : (reuse == Reuse::likely ? kLikely : kUnlikely);
    std::list<int32_t>& queue = queues_[page.queue];
    page.place = queue.insert(page.on_evict ? queue.end() : queue.begin(), index);
  }
}

void PagePool::forget(int32_t index) {
  Page& page = pages_[index];
  page.on_evict = nullptr;
  if (page.users > 0) return;
  queues_[kEmpty].splice(queues_[kEmpty].begin(), queues_[std::exchange(page.queue, kEmpty)], page.place);
}

}  // namespace onefit
