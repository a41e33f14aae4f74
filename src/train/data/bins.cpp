#include "train/data/bins.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace onefit {

std::vector<Bin> fill_bins(std::span<const Load> loads, Load capacity) {
  Bin order(loads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [loads](int64_t item) { return loads[item].rows; });
  std::vector<Bin> bins;
  std::vector<Load> held;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t item : order) {
    auto best = std::find_if(by_room.lower_bound(loads[item].rows), by_room.end(),
                             [&](const auto& open) { return (held[open.second] + loads[item]).is_within(capacity); });
    if (best == by_room.end()) {
      best = by_room.emplace(capacity.rows, bins.size());
      bins.emplace_back();
      held.emplace_back();
    }
    const size_t bin = best->second;
    by_room.erase(best);
    bins[bin].push_back(item);
    held[bin] = held[bin] + loads[item];
    // One with no room for another item like this would only slow the search.
    if ((held[bin] + Load{0, loads[item].sequences}).is_within(capacity)) {
      by_room.emplace(capacity.rows - held[bin].rows, bin);
    }
  }
  return bins;
}

std::vector<Bin> fill_bins(std::span<const int64_t> lengths, int64_t capacity, int64_t most) {
  std::vector<Load> loads(lengths.size());
  std::ranges::transform(lengths, loads.begin(), [](int64_t length) { return Load{length, 1}; });
  return fill_bins(loads, {capacity, most});
}

}  // namespace onefit
