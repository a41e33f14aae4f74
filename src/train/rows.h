// From the user's rows to the examples that batches are counted in.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "onefit/training.h"

namespace onefit {

/// What the token before `position` is trained to predict, or `kNoLabel`.
inline int32_t label_at(const Row& row, int64_t position) {
  return row.labels.empty() ? row.input_ids[position] : row.labels[position];
}

inline int64_t length_of(const Row& row) { return std::ssize(row.input_ids); }

/// The labels that enter the loss. The first token's never does.
int64_t count_targets(const Row& row);

/// One unit of the user's batch size: a row, or the rows that were packed together. Each attends to itself alone.
using Pack = std::vector<Row>;

/// Indices into a list of lengths.
using Bin = std::vector<int64_t>;

/// Best-fit decreasing: bins of at most `capacity` in length and `most` items. No length may pass `capacity`.
std::vector<Bin> fill_bins(std::span<const int64_t> lengths, int64_t capacity, int64_t most);

/// Checks, cuts and packs rows as TRL does, and drops those with nothing to learn. `name` is the data set's, for errors
/// and for the notes on what was cut and dropped.
std::vector<Pack> prepare_rows(const std::string& name, Rows rows, const SftOptions& options, int64_t vocabulary,
                               std::vector<std::string>& notes);

}  // namespace onefit
