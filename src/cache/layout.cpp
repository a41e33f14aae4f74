#include "cache/layout.h"

#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

namespace onefit {
namespace {

/// For each window, the elements that its sublayers take of a page.
using SizesByWindow = std::map<int, std::vector<int64_t>>;

/// Lays sublayers into pages in their order, and opens another page when one does not fit.
struct PagePacker {
  int64_t page_elements = 0;
  int64_t pages = 1;
  int64_t used = 0;  ///< Of the last page.

  /// Returns its offset in the last page.
  int64_t add(int64_t size) {
    if (used + size > page_elements) {
      ++pages;
      used = 0;
    }
    return std::exchange(used, used + size);
  }
};

/// The share of each group's pages that stays empty, summed, and a price for each page table that a step uploads.
double packing_cost(const SizesByWindow& groups, int64_t page_elements) {
  constexpr double kTableCost = 0.005;
  double cost = 0;
  for (const auto& [window, sizes] : groups) {
    if (std::ranges::max(sizes) > page_elements) return std::numeric_limits<double>::infinity();
    PagePacker packer{page_elements};
    for (const int64_t size : sizes) packer.add(size);
    const auto needed = static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
    cost += static_cast<double>(packer.pages) * (static_cast<double>(page_elements) / needed + kTableCost) - 1;
  }
  return cost;
}

/// The cheapest of the sizes that the first sublayers of a group fill exactly. With one group that is all of them.
int64_t choose_page_elements(const SizesByWindow& groups) {
  std::pair<double, int64_t> best{std::numeric_limits<double>::infinity(), 0};
  for (const auto& [window, sizes] : groups) {
    int64_t elements = 0;
    for (const int64_t size : sizes) {
      elements += size;
      best = std::min(best, {packing_cost(groups, elements), elements});
    }
  }
  return best.second;
}

}  // namespace

CacheLayout::CacheLayout(const std::vector<StateSpec>& states, DType dtype, int64_t page_bytes)
    : dtype_(dtype), places_(states.size()) {
  const auto in_whole_rows = [dtype](int64_t bytes) { return round_up(bytes, kStateRowBytes) / size_of(dtype); };
  SizesByWindow sizes;
  std::map<int, std::vector<size_t>> members;
  for (size_t sublayer = 0; sublayer < states.size(); ++sublayer) {
    if (const auto* paged = std::get_if<PagedKv>(&states[sublayer])) {
      const Heads& heads = paged->heads;
      sizes[heads.window].push_back(paged->in_fp8 ? heads.fp8_page_size() / size_of(dtype) : heads.page_size());
      members[heads.window].push_back(sublayer);
      places_[sublayer].in_fp8 = paged->in_fp8;
    } else if (const auto* state = std::get_if<RecurrentState>(&states[sublayer])) {
      places_[sublayer].offset = state_elements_;
      state_elements_ +=
          in_whole_rows(state->floats * size_of(DType::f32)) + in_whole_rows(state->elements * size_of(dtype));
    }
  }
  expect(!sizes.empty(), "a sublayer with paged state");
  page_elements_ = in_whole_rows(page_bytes > 0 ? page_bytes : choose_page_elements(sizes) * size_of(dtype));
  require(std::isfinite(packing_cost(sizes, page_elements_)),
          "One layer of the draft model keeps more keys and values than a page of the model holds. Use a smaller one.");

  int64_t tables = 0;
  for (const auto& [window, own] : sizes) {
    PagePacker packer{page_elements_};
    for (size_t i = 0; i < own.size(); ++i) {
      Place& place = places_[members[window][i]];
      place.offset = packer.add(own[i]);
      place.table = tables + packer.pages - 1;
    }
    groups_.push_back({.window = window, .width = packer.pages});
    tables += packer.pages;
    if (window == 0) full_attention_elements_ = std::ranges::max(own);
  }
}

Tensor CacheLayout::kv_pages(const Tensor& pool, size_t sublayer, const Heads& heads) const {
  const Place& place = places_.at(sublayer);
  if (!place.in_fp8) return pool.col_range(place.offset, heads.page_size());
  const Tensor bytes{pool.data, DType::e4m3, pool.rows, page_bytes(), page_bytes()};
  return bytes.col_range(place.offset * size_of(dtype_), heads.fp8_page_size());
}

int64_t CacheLayout::sequence_pages(int64_t length, int64_t chunk) const {
  int64_t pages = state_pages();
  for (const PageGroup& group : groups_) pages += group.width * group.most_blocks(length, chunk);
  return pages;
}

}  // namespace onefit
