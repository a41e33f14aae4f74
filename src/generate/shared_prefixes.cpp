#include "generate/shared_prefixes.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

namespace onefit {
namespace {

struct DecodingRow {
  std::span<const int32_t> pages;  ///< Those of full attention that lie wholly before its position.
  ScheduledChunk chunk;
};

/// Any lexicographic order makes neighbours of rows with a common prefix, and that of the bytes is the fastest.
bool comes_before(const DecodingRow& a, const DecodingRow& b) {
  const int order = std::memcmp(a.pages.data(), b.pages.data(), std::min(a.pages.size_bytes(), b.pages.size_bytes()));
  return order != 0 ? order < 0 : a.pages.size() < b.pages.size();
}

/// Splits the rows from `begin` to `end` into the runs that save the most reads, and returns that number. Row i has
/// `common[i]` blocks in common with the one before it.
int64_t choose_runs(const std::vector<int32_t>& common, int32_t begin, int32_t end, std::vector<SharedPrefix>& shared) {
  if (end - begin == 1) {
    shared[begin] = {.first_row = begin};
    return 0;
  }
  const int32_t blocks = *std::min_element(common.begin() + begin + 1, common.begin() + end);
  int64_t apart = 0;
  for (int32_t first = begin, row = begin + 1; row <= end; ++row) {
    if (row == end || common[row] == blocks) apart += choose_runs(common, std::exchange(first, row), row, shared);
  }
  const int64_t together = int64_t{end - begin - 1} * blocks;
  if (together <= apart) return apart;
  std::fill(shared.begin() + begin, shared.begin() + end, SharedPrefix{begin, end - begin, blocks});
  return together;
}

}  // namespace

int64_t least_shared_pages(const CacheLayout& cache) {
  const int64_t bytes = cache.full_attention_bytes();
  return bytes > 0 ? ceil_div(kLeastSharedBytes, bytes) : std::numeric_limits<int64_t>::max();
}

std::vector<SharedPrefix> find_shared_prefixes(std::span<ScheduledChunk> chunks, const CacheLayout& cache,
                                               int64_t least_pages) {
  int64_t reads = 0;
  for (const ScheduledChunk& chunk : chunks) reads += chunk.begin / kPageTokens * chunk.rows();
  const PageGroup& group = cache.groups().front();
  if (group.window > 0 || reads < least_pages) return {};

  std::vector<DecodingRow> rows;
  rows.reserve(chunks.size());
  for (const ScheduledChunk& chunk : chunks) {
    const std::span<const int32_t> pages = chunk.sequence->held.kv.front().pages;
    rows.push_back({pages.first(chunk.begin / kPageTokens * group.width), chunk});
  }
  std::ranges::sort(rows, comes_before);
  std::vector<int32_t> common;
  std::span<const int32_t> before;
  for (const auto& [pages, chunk] : rows) {
    const auto parting = std::ranges::mismatch(pages, std::exchange(before, pages)).in1;
    common.push_back(static_cast<int32_t>((parting - pages.begin()) / group.width));
    common.insert(common.end(), chunk.rows() - 1, static_cast<int32_t>(chunk.begin / kPageTokens));  // its drafts
  }
  std::vector<SharedPrefix> shared(common.size());
  if (choose_runs(common, 0, static_cast<int32_t>(common.size()), shared) < least_pages) return {};
  std::ranges::transform(rows, chunks.begin(), &DecodingRow::chunk);
  return shared;
}

}  // namespace onefit
