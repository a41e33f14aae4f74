#include "generate/layout.h"

#include <algorithm>

#include "generate/shared_prefixes.h"
#include "model/staging.h"

namespace onefit {

StepLayout::StepLayout(Step step, const CacheLayout& cache, int64_t least_shared) {
  const auto prefills = std::ranges::stable_partition(step, &ScheduledChunk::decodes);
  shared = find_shared_prefixes({step.begin(), prefills.begin()}, cache, least_shared);
  for (const PageGroup& group : cache.groups()) tables.resize(tables.size() + group.width);
  std::vector<int32_t> scored_rows;
  for (const ScheduledChunk& chunk : step) {
    Sequence& sequence = *chunk.sequence;
    add_rows(chunk);
    add_pages(chunk, cache.groups());
    const auto row_of = [&](int64_t position) { return size32(tokens) - static_cast<int32_t>(chunk.end - position); };
    for (int64_t at = chunk.first_new; at < std::min(chunk.end, sequence.positions_to_score()); ++at) {
      scored_rows.push_back(row_of(at));
      scored.push_back({&sequence, at});
      targets.push_back(sequence.tokens()[at + 1]);
    }
    if (chunk.end < sequence.length()) continue;
    samplers.push_back(sequence.sample(size32(wanted)));
    wanted.push_back(row_of(chunk.end - 1));
    sampled.push_back({&sequence, chunk.end - 1});
  }
  wanted.insert(wanted.end(), scored_rows.begin(), scored_rows.end());
  // A step in the middle of a prompt needs no logits, but no op may have an empty output.
  if (wanted.empty()) wanted.push_back(0);
  for (const int32_t row : wanted) wanted_adapters.push_back(adapters[row]);
}

void StepLayout::add_rows(const ScheduledChunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  const bool on_device = chunk.end > std::ssize(sequence.tokens());
  for (int64_t position = chunk.begin; position < chunk.end; ++position) {
    tokens.push_back(on_device ? 0 : sequence.tokens()[position]);
    positions.push_back(static_cast<int32_t>(position));
    adapters.push_back(sequence.slot);
  }
  std::ranges::copy(sequence.held.state_to_read(), std::back_inserter(chunk.decodes() ? decode_reads : prefill_reads));
  std::ranges::copy(sequence.held.state, std::back_inserter(chunk.decodes() ? decode_writes : prefill_writes));
  if (chunk.decodes()) {
    sources.push_back(on_device ? sequence.sampled_row() : -1);
    return;
  }
  expect(!on_device, "only a decoding row to wait for its token");
  query_starts.push_back(query_starts.back() + static_cast<int32_t>(chunk.size()));
}

void StepLayout::add_pages(const ScheduledChunk& chunk, const std::vector<PageGroup>& groups) {
  auto table = tables.begin();
  for (size_t group = 0; group < groups.size(); ++group) {
    const BlockTable& held = chunk.sequence->held.kv[group];
    const int64_t width = groups[group].width;
    const int64_t blocks = pages_for(chunk.end) - held.first;
    for (int64_t column = 0; column < width; ++column, ++table) {
      const auto start = static_cast<int32_t>(std::ssize(pages) - held.first);
      (chunk.decodes() ? table->decode_starts : table->prefill_starts).push_back(start);
      if (width == 1) {
        pages.insert(pages.end(), held.pages.begin(), held.pages.begin() + blocks);
      } else {
        for (int64_t block = 0; block < blocks; ++block) pages.push_back(held.pages[block * width + column]);
      }
      for (int64_t at = chunk.begin; at < chunk.end; ++at)
        table->slots.push_back(pages[start + at / kPageTokens] * kPageTokens + static_cast<int32_t>(at % kPageTokens));
    }
  }
}

std::vector<int32_t> StepLayout::wanted_starts() const {
  std::vector<int32_t> starts;
  for (const Table& table : tables) {
    const int32_t decoding = size32(table.decode_starts);
    for (const int32_t row : wanted) {
      const auto chunks_begun = std::ranges::upper_bound(query_starts, row - decoding) - query_starts.begin();
      starts.push_back(row < decoding ? table.decode_starts[row] : table.prefill_starts[chunks_begun - 1]);
    }
  }
  return starts;
}

void StepLayout::pad(int64_t rows) {
  for (PageTable* table : {&decode_reads, &decode_writes}) table->resize(table->size() / tokens.size() * rows, -1);
  for (std::vector<int32_t>* zeros : {&tokens, &positions}) zeros->resize(rows, 0);
  for (std::vector<int32_t>* absent : {&sources, &adapters}) absent->resize(rows, -1);
  for (Table& table : tables) {
    table.slots.resize(rows, -1);
    table.decode_starts.resize(rows, 0);
  }
  while (!shared.empty() && std::ssize(shared) < rows)
    shared.push_back({.first_row = static_cast<int32_t>(shared.size())});
}

}  // namespace onefit
