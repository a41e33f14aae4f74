#include "generate/pages.h"

#include <algorithm>

namespace onefit {

PagePool::Key PagePool::next_key(const PageList& list, std::span<const int32_t> tokens) {
  Key key{list.prefix, {}};
  std::ranges::copy(tokens.subspan(list.named * kPageTokens, kPageTokens), key.second.begin());
  return key;
}

bool PagePool::grow_to(int64_t count) {
  if (count > limit_ || !commit_(count)) return false;
  const auto first_old = unused_.begin();
  for (auto page = static_cast<int32_t>(pages_.size()); page < count; ++page) {
    pages_.push_back({.place = unused_.insert(first_old, page)});
  }
  return true;
}

void PagePool::hold(PageList& list, int32_t page) {
  if (pages_[page].users++ == 0) unused_.erase(pages_[page].place);
  list.pages.push_back(page);
}

/// An unused page, to be written.
void PagePool::take(PageList& list, int32_t page) {
  auto& entry = pages_[page].entry;
  if (entry) cache_.erase(*entry);
  entry.reset();
  hold(list, page);
}

void PagePool::reuse(PageList& list, std::span<const int32_t> tokens) {
  for (; list.named < std::ssize(tokens) / kPageTokens; ++list.named) {
    const auto found = cache_.find(next_key(list, tokens));
    if (found == cache_.end()) return;
    hold(list, found->second.page);
    list.prefix = found->second.prefix;
  }
}

bool PagePool::extend(PageList& list, int64_t tokens) {
  const int64_t missing = pages_for(tokens) - std::ssize(list.pages) - std::ssize(unused_);
  if (const int64_t needed = std::ssize(pages_) + missing; missing > 0) {
    // Committing is slow, so take some ahead where the device has it.
    if (needed > limit_ || !(grow_to(std::min(limit_, needed + needed / 4)) || grow_to(needed))) return false;
  }
  while (std::ssize(list.pages) < pages_for(tokens)) take(list, unused_.front());
  return true;
}

bool PagePool::take_run(PageList& list, int64_t count) {
  int32_t first = 0;
  for (int32_t page = 0; page < std::ssize(pages_) && page < first + count; ++page) {
    if (pages_[page].users > 0) first = page + 1;
  }
  if (first + count > std::ssize(pages_) && !grow_to(first + count)) return false;
  for (int32_t page = first; page < first + count; ++page) take(list, page);
  return true;
}

void PagePool::publish(PageList& list, std::span<const int32_t> tokens) {
  for (; list.named < std::ssize(tokens) / kPageTokens; ++list.named) {
    const int32_t page = list.pages[list.named];
    const auto [entry, is_new] = cache_.try_emplace(next_key(list, tokens), Entry{++last_prefix_, page});
    if (is_new) pages_[page].entry = entry;
    list.prefix = entry->second.prefix;
  }
}

void PagePool::release(PageList& list) {
  // Last page first: a cached page is of no use once the one before it has gone.
  std::for_each(list.pages.rbegin(), list.pages.rend(), [this](int32_t index) {
    Page& page = pages_[index];
    if (--page.users == 0) page.place = unused_.insert(page.entry ? unused_.end() : unused_.begin(), index);
  });
  list = {};
}

}  // namespace onefit
