// Who holds which page. The pages' bytes are on the device.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <span>
#include <vector>

namespace onefit {

using PageTable = std::vector<int32_t>;

/// How likely a released page is to be read again. All that are `unlikely` are evicted first.
enum class Reuse { unlikely, likely };

/// Counts references. A page that nobody holds may keep its content, and is then evicted least recently used first.
class PagePool {
 public:
  /// Puts memory behind the first so many pages, or returns false.
  using Commit = std::function<bool(int64_t)>;

  /// Starts with no page. It grows towards `limit` by itself when all that it has are held.
  PagePool(int64_t limit, Commit commit) : limit_(limit), commit_(std::move(commit)) {}

  /// False, with nothing changed, if the limit or the device does not allow so many.
  bool grow_to(int64_t count);

  /// Whether so many more pages can be taken. It grows if it must.
  bool has_room_for(int64_t count);

  /// Grows towards so many pages beside those that are held, if the limit and the device allow it.
  void reserve(int64_t count);

  /// Gives the table pages to write until it has `count`, or returns false with nothing changed.
  bool extend(PageTable& table, int64_t count);

  /// Fills an empty table with pages that lie side by side, or returns false with nothing changed. It grows before it
  /// evicts.
  bool take_run(PageTable& table, int64_t count);

  /// Appends pages that are held or kept, to be read.
  void share(PageTable& table, std::span<const int32_t> pages);

  /// Empties the table.
  void release(PageTable& table);

  /// For pages that the caller takes out of its table.
  void release(std::span<const int32_t> pages, Reuse reuse);

  /// Keeps a held page's content after its release, until it is needed. `on_evict` is called then.
  void keep(int32_t page, std::function<void()> on_evict) { pages_[page].on_evict = std::move(on_evict); }

  /// Undoes `keep`.
  void forget(int32_t index);

  int64_t held() const { return std::ssize(pages_) - unused(); }

 private:
  /// Where the pages that nobody holds wait, in the order in which they are taken.
  enum Queue { kEmpty, kUnlikely, kLikely, kQueues };

  struct Page {
    int users = 0;
    std::function<void()> on_evict{};
    Queue queue = kEmpty;                // while it has no users,
    std::list<int32_t>::iterator place;  // and its place there
  };

  int64_t unused() const;
  void hold(PageTable& table, int32_t page);
  void take(PageTable& table, int32_t page);

  int64_t limit_;
  Commit commit_;
  std::vector<Page> pages_;
  std::array<std::list<int32_t>, kQueues> queues_;
};

}  // namespace onefit
