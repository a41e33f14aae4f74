// Who holds which KV page, and the prefix cache over the full ones. The pages' bytes are on the device.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "generate/settings.h"

namespace onefit {

/// Names a run of full pages by their tokens. Names are never reused, so a match is exact. The empty run is zero or,
/// under an adapter, minus its id.
using Prefix = int64_t;

/// A sequence's pages, in order.
struct PageList {
  std::vector<int32_t> pages;
  int64_t named = 0;  ///< The cache has seen this many of the first ones,
  Prefix prefix = 0;  ///< and knows them by this name.
};

class PagePool {
 public:
  /// Puts memory behind the first so many pages, or returns false.
  using Commit = std::function<bool(int64_t)>;

  /// Starts with no page. It grows towards `limit` by itself when sequences hold all that it has.
  PagePool(int64_t limit, Commit commit) : limit_(limit), commit_(std::move(commit)) {}

  /// False, with nothing changed, if the limit or the device does not allow so many.
  bool grow_to(int64_t count);

  /// Fills an empty list with the cached pages that `tokens` start with.
  void reuse(PageList& list, std::span<const int32_t> tokens);

  /// Makes the list long enough for `tokens`, or returns false with nothing changed.
  bool extend(PageList& list, int64_t tokens);

  /// Fills an empty list with pages that lie side by side, or returns false with nothing changed.
  bool take_run(PageList& list, int64_t count);

  /// Offers to the cache the pages that `tokens` fill. Their keys must be written before any later reader runs.
  void publish(PageList& list, std::span<const int32_t> tokens);

  /// Empties the list. Cached pages keep their content until they are needed.
  void release(PageList& list);

  int64_t held() const { return std::ssize(pages_) - std::ssize(unused_); }

 private:
  using Key = std::pair<Prefix, std::array<int32_t, kPageTokens>>;

  struct Entry {
    Prefix prefix;
    int32_t page;
  };
  using Cache = std::map<Key, Entry>;

  struct Page {
    int users = 0;
    std::optional<Cache::iterator> entry{};
    std::list<int32_t>::iterator place;  // in `unused_`, while it has no users
  };

  static Key next_key(const PageList& list, std::span<const int32_t> tokens);
  void hold(PageList& list, int32_t page);
  void take(PageList& list, int32_t page);

  int64_t limit_;
  Commit commit_;
  std::vector<Page> pages_;
  std::list<int32_t> unused_;  // empty pages, then cached ones from the least recently used on
  Cache cache_;
  Prefix last_prefix_ = 0;
};

}  // namespace onefit
