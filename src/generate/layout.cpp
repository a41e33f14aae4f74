#include "generate/layout.h"

#include <algorithm>

#include "model/staging.h"

namespace onefit {
namespace {

int32_t slot_of(const Sequence& sequence, int64_t position) {
  return sequence.held.kv[position / kPageTokens] * kPageTokens + static_cast<int32_t>(position % kPageTokens);
}

}  // namespace

StepLayout::StepLayout(Step step) {
  std::stable_partition(step.begin(), step.end(), [](const ScheduledChunk& chunk) { return chunk.decodes(); });
  std::vector<int32_t> scored_rows;
  for (const ScheduledChunk& chunk : step) {
    Sequence& sequence = *chunk.sequence;
    add_rows(chunk);
    const auto row_of = [&](int64_t position) { return size32(tokens) - static_cast<int32_t>(chunk.end - position); };
    for (int64_t at = chunk.first_new; at < std::min(chunk.end, sequence.positions_to_score()); ++at) {
      scored_rows.push_back(row_of(at));
      scored.push_back({&sequence, at});
      targets.push_back(sequence.tokens()[at + 1]);
    }
    if (chunk.end < sequence.length()) continue;
    samplers.push_back(sequence.sample(size32(wanted), edits, masks));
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
    slots.push_back(slot_of(sequence, position));
    adapters.push_back(sequence.slot);
  }
  std::ranges::copy(sequence.held.state_to_read(), std::back_inserter(chunk.decodes() ? decode_reads : prefill_reads));
  std::ranges::copy(sequence.held.state, std::back_inserter(chunk.decodes() ? decode_writes : prefill_writes));
  (chunk.decodes() ? page_starts : prefill_starts).push_back(size32(pages));
  pages.insert(pages.end(), sequence.held.kv.begin(), sequence.held.kv.end());
  if (chunk.decodes()) {
    sources.push_back(on_device ? sequence.sampled_row() : -1);
    return;
  }
  expect(!on_device, "only a decoding row to wait for its token");
  query_starts.push_back(query_starts.back() + static_cast<int32_t>(chunk.size()));
}

void StepLayout::pad(int64_t rows) {
  for (PageTable* table : {&decode_reads, &decode_writes}) table->resize(table->size() / tokens.size() * rows, -1);
  for (std::vector<int32_t>* zeros : {&tokens, &positions, &page_starts}) zeros->resize(rows, 0);
  for (std::vector<int32_t>* absent : {&slots, &sources, &adapters}) absent->resize(rows, -1);
}

}  // namespace onefit
