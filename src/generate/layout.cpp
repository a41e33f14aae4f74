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
    const auto row_of = [&, first = size32(tokens)](int64_t position) {
      return first + static_cast<int32_t>(position - chunk.begin);
    };
    add_rows(chunk);
    add_drafts(chunk);
    add_images(chunk);
    add_pages(chunk, cache.groups());
    for (int64_t at = chunk.first_new; at < std::min(chunk.end, sequence.positions_to_score()); ++at) {
      scored_rows.push_back(row_of(at));
      scored.push_back({&sequence, at});
      targets.push_back(sequence.tokens()[at + 1]);
    }
    if (chunk.end < sequence.length()) continue;
    for (int64_t at = chunk.end - 1; at < chunk.begin + chunk.rows(); ++at) {
      samplers.push_back(sequence.sampler(at + 1));
      wanted.push_back(row_of(at));
      sampled.push_back({&sequence, at});
    }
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
    next_tokens.push_back(position + 1 < std::ssize(sequence.tokens()) ? sequence.tokens()[position + 1] : 0);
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

void StepLayout::add_drafts(const ScheduledChunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  for (const int32_t token : sequence.drafts) {
    has_drafts = true;
    tokens.push_back(token);
    positions.push_back(positions.back() + 1);
    adapters.push_back(sequence.slot);
    next_tokens.push_back(0);
    sources.push_back(-1);
  }
  const auto states = std::span(sequence.held.draft_states).first(sequence.drafts.size() * sequence.held.state.size());
  decode_reads.insert(decode_reads.end(), states.size(), -1);
  decode_writes.insert(decode_writes.end(), states.begin(), states.end());
}

/// Of the rows that were added last.
void StepLayout::add_images(const ScheduledChunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  const ImageFormat* format = sequence.images().format();
  if (format == nullptr) return;
  const int64_t rows = std::ssize(tokens) - std::ssize(images.layout.sources);
  images.layout.add(*format, sequence.images().spans(), chunk.begin, chunk.begin + rows);
  images.layout.replace_tokens(*format, tokens);
  images.owners.resize(images.layout.uses.size(),
                       {sequence.adapter() != nullptr ? sequence.adapter()->id : 0, sequence.slot});
}

void StepLayout::add_pages(const ScheduledChunk& chunk, const std::vector<PageGroup>& groups) {
  auto table = tables.begin();
  const int64_t end = chunk.begin + chunk.rows();
  for (size_t group = 0; group < groups.size(); ++group) {
    const BlockTable& held = chunk.sequence->held.kv[group];
    const int64_t width = groups[group].width;
    const int64_t blocks = pages_for(end) - held.first;
    for (int64_t column = 0; column < width; ++column, ++table) {
      const auto start = static_cast<int32_t>(std::ssize(pages) - held.first);
      std::vector<int32_t>& starts = chunk.decodes() ? table->decode_starts : table->prefill_starts;
      starts.insert(starts.end(), chunk.decodes() ? chunk.rows() : 1, start);
      if (width == 1) {
        pages.insert(pages.end(), held.pages.begin(), held.pages.begin() + blocks);
      } else {
        for (int64_t block = 0; block < blocks; ++block) pages.push_back(held.pages[block * width + column]);
      }
      for (int64_t at = chunk.begin; at < end; ++at)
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

std::vector<int32_t> StepLayout::wanted_positions() const {
  std::vector<int32_t> own(wanted.size());
  std::ranges::transform(wanted, own.begin(), [this](int32_t row) { return positions[row]; });
  return own;
}

void StepLayout::pad(int64_t rows) {
  for (PageTable* table : {&decode_reads, &decode_writes}) table->resize(table->size() / tokens.size() * rows, -1);
  for (std::vector<int32_t>* zeros : {&tokens, &positions, &next_tokens}) zeros->resize(rows, 0);
  for (std::vector<int32_t>* absent : {&sources, &adapters}) absent->resize(rows, -1);
  for (Table& table : tables) {
    table.slots.resize(rows, -1);
    table.decode_starts.resize(rows, 0);
  }
  while (!shared.empty() && std::ssize(shared) < rows)
    shared.push_back({.first_row = static_cast<int32_t>(shared.size())});
}

}  // namespace onefit
