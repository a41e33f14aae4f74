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

int64_t longest_of(const Rows& rows);

/// The leading positions that `row` has in common with `other`, short of the one that predicts its first target.
int64_t common_rows(const Row& row, const Row& other);

/// Adds tokens to a row that has a label for each of its own.
void append(Row& row, const Tokens& tokens, bool labelled);

/// Refuses ids and labels that the model has no row for. `what` names the row in the message.
void check_row(const std::string& what, const Row& row, int64_t vocabulary);

/// Returns how many rows were too long.
int64_t truncate(Rows& rows, int64_t limit, bool keep_end);

/// What became of a data set's rows.
struct Trimming {
  int64_t rows = 0;
  int64_t limit = 0;
  int64_t cut = 0;
  int64_t dropped = 0;

  /// Adds notes on them, or throws if none is left.
  void report(const std::string& name, std::vector<std::string>& notes) const;
};

/// One unit of the user's batch size: a row, or the rows that were packed together. Each attends to itself alone.
using Pack = std::vector<Row>;

/// What something takes of a micro-batch or a pack.
struct Load {
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t sequences = 0;

  Load operator+(const Load& other) const {
    return {rows + other.rows, keys + other.keys, sequences + other.sequences};
  }
  bool is_within(const Load& most) const {
    return rows <= most.rows && keys <= most.keys && sequences <= most.sequences;
  }
};

/// Indices into a list of loads.
using Bin = std::vector<int64_t>;

/// Best-fit decreasing by rows. Each load alone must be within `capacity`.
std::vector<Bin> fill_bins(std::span<const Load> loads, Load capacity);

/// The same for sequences that share nothing, of which a bin takes at most `most`.
std::vector<Bin> fill_bins(std::span<const int64_t> lengths, int64_t capacity, int64_t most);

/// Checks, cuts and packs rows as TRL does, and drops those with nothing to learn. `name` is the data set's, for errors
/// and for the notes on what was cut and dropped.
std::vector<Pack> prepare_rows(const std::string& name, Rows rows, const SftOptions& options, int64_t vocabulary,
                               std::vector<std::string>& notes);

}  // namespace onefit
