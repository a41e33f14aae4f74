// From the user's rows to the examples that batches are counted in.
#pragma once

#include <string>
#include <vector>

#include "train/data/bins.h"
#include "train/data/row_store.h"

namespace onefit {

/// What the token before `position` is trained to predict, or `kNoLabel`.
inline int32_t label_at(const Row& row, int64_t position) {
  return row.labels.empty() ? row.input_ids[position] : row.labels[position];
}

inline int64_t length_of(const Row& row) { return std::ssize(row.input_ids); }

/// The labels that enter the loss. The first token's never does.
int64_t count_targets(const Row& row);

/// The leading positions that `row` has in common with `other`, short of the one that predicts its first target.
int64_t common_rows(const Row& row, const Row& other);

/// Adds tokens to a row that has a label for each of its own.
void append(Row& row, const Tokens& tokens, bool labelled);

/// For checks of the other ids: with zeros in the place of the images'.
Tokens without_images(Tokens ids);

/// Refuses ids and labels that the model has no row for. `what` names the row in the message.
void check_row(const std::string& what, const Row& row, int64_t vocabulary);

/// Returns whether it was too long.
bool truncate(Row& row, int64_t limit, bool keep_end);

/// Adds notes on what was cut to `limit` and dropped, or throws if no row is left.
void report_trimming(const std::string& name, const DataPreview& data, int64_t limit, std::vector<std::string>& notes);

/// The units of the user's batch size: rows, or the rows that were packed together. Each attends to itself alone.
struct Packs {
  RowStore rows;
  std::vector<Bin> bins;  ///< Empty if each row is alone.
  int64_t targets = 0;
  DataPreview preview;

  int64_t size() const { return bins.empty() ? rows.size() : std::ssize(bins); }
  Bin operator[](int64_t index) const { return bins.empty() ? Bin{index} : bins[index]; }
};

/// Checks, cuts and packs rows as TRL does, and drops those with nothing to learn. `name` is the data set's, for errors
/// and for the notes on what was cut and dropped. A whole row that is longer than `pack_length` is a pack of its own.
Packs prepare_rows(const std::string& name, Feed<Row> rows, const SftOptions& options, int64_t pack_length,
                   int64_t vocabulary, std::vector<std::string>& notes);

}  // namespace onefit
