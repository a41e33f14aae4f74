#pragma once

#include <vector>

#include "generate/image_encoder.h"
#include "generate/scheduler.h"

namespace onefit {

/// A position of a sequence, whose logits a step computes.
struct LogitPosition {
  Sequence* sequence = nullptr;
  int64_t position = 0;
};

/// A step as the arrays that the device reads. The chunks that decode come first.
struct StepLayout {
  /// The rows' places in one of the cache's page tables. See `KvAccess`.
  struct Table {
    std::vector<int32_t> slots, decode_starts, prefill_starts;
  };

  /// It samples for the sequences that the step takes to their end, and after each of their drafts. For
  /// `least_shared`, see `find_shared_prefixes`.
  StepLayout(Step step, const CacheLayout& cache, int64_t least_shared);

  /// Whether every row decodes. Such steps differ in nothing but their size.
  bool only_decodes() const { return tokens.size() == sampled.size() && images.owners.empty(); }

  /// See `Batch::wanted_starts`.
  std::vector<int32_t> wanted_starts() const;
  std::vector<int32_t> wanted_positions() const;

  /// Adds decoding rows that write nothing, up to `rows`.
  void pad(int64_t rows);

  bool has_drafts = false;
  // One a row. The next token is zero if it has yet to be sampled.
  std::vector<int32_t> tokens, positions, adapters, next_tokens;
  // One a decoding row. A source is the row of the last step's samples that holds its token, or -1.
  std::vector<int32_t> sources;
  std::vector<SharedPrefix> shared;  ///< Empty unless it pays.
  // `pages` has the entries of all tables.
  std::vector<Table> tables;
  std::vector<int32_t> pages;
  // For the prefill chunks.
  std::vector<int32_t> query_starts{0};
  // For each decoding row and prefill chunk in turn, the pages of its recurrent state. See `StateTables`.
  PageTable decode_reads, decode_writes, prefill_reads, prefill_writes;
  // The rows whose logits are needed: those that are sampled from, then those that are scored for a prompt's token.
  std::vector<int32_t> wanted, wanted_adapters;
  std::vector<LogitPosition> sampled, scored;
  std::vector<Sampler> samplers;
  std::vector<int32_t> targets;
  StepImages images;

 private:
  void add_rows(const ScheduledChunk& chunk);
  void add_drafts(const ScheduledChunk& chunk);
  void add_images(const ScheduledChunk& chunk);
  void add_pages(const ScheduledChunk& chunk, const std::vector<PageGroup>& groups);
};

}  // namespace onefit
