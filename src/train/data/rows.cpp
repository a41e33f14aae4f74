#include "train/data/rows.h"

#include <algorithm>
#include <limits>

#include "generate/request.h"

namespace onefit {
namespace {

Row slice(const Row& row, int64_t begin, int64_t size) {
  const auto part = [=](const Tokens& tokens) {
    return tokens.empty() ? Tokens() : Tokens(tokens.begin() + begin, tokens.begin() + begin + size);
  };
  return {part(row.input_ids), part(row.labels)};
}

/// Puts the rest of the row before with it, as wrapped packing does.
Row joined(Row rest, const Row& row) {
  rest.input_ids.insert(rest.input_ids.end(), row.input_ids.begin(), row.input_ids.end());
  for (int64_t position = 0; position < length_of(row); ++position) rest.labels.push_back(label_at(row, position));
  return rest;
}

}  // namespace

Tokens without_images(Tokens ids) {
  std::ranges::replace_if(ids, is_image_id, 0);
  return ids;
}

void check_row(const std::string& what, const Row& row, int64_t vocabulary) {
  check_ids(what, without_images(row.input_ids), vocabulary);
  require(row.labels.empty() || row.labels.size() == row.input_ids.size(), what, " has ", row.input_ids.size(),
          " input_ids but ", row.labels.size(), " labels; give one label for each id.");
  for (const int32_t label : row.labels) {
    require(label == kNoLabel || is_image_id(label) || (label >= 0 && label < vocabulary), what, " holds the label ",
            label, "; labels are ids from 0 to ", vocabulary - 1, ", or ", kNoLabel, " for none.");
  }
}

bool truncate(Row& row, int64_t limit, bool keep_end) {
  if (length_of(row) <= limit) return false;
  row = slice(row, keep_end ? length_of(row) - limit : 0, limit);
  return true;
}

int64_t common_rows(const Row& row, const Row& other) {
  int64_t count = 0;
  while (count + 1 < length_of(row) && count < length_of(other) && label_at(row, count + 1) == kNoLabel &&
         row.input_ids[count] == other.input_ids[count]) {
    ++count;
  }
  // The tower gives an image's tokens all at once.
  while (count > 0 && is_image_id(row.input_ids[count]) && row.input_ids[count] == row.input_ids[count - 1]) --count;
  return count;
}

void append(Row& row, const Tokens& tokens, bool labelled) {
  row.input_ids.insert(row.input_ids.end(), tokens.begin(), tokens.end());
  for (const int32_t token : tokens) row.labels.push_back(labelled ? token : kNoLabel);
}

void report_trimming(const std::string& name, const DataPreview& data, int64_t limit, std::vector<std::string>& notes) {
  const auto& [first, rows, cut, dropped] = data;
  const std::string within = cut > 0 ? concat(" within max_length=", limit) : "";
  const char* remedy =
      cut > 0 ? "Raise max_length, or shorten the prompts." : "A row needs a label after its first token.";
  require(rows > dropped, "No row of ", name, " has a token to learn", within, ". ", remedy);
  if (cut > 0) notes.push_back(concat(name, ": ", cut, " of ", rows, " rows cut to ", limit, " tokens."));
  if (dropped > 0) {
    notes.push_back(concat(name, ": ", dropped, " of ", rows, " rows dropped, with no token to learn", within, "."));
  }
}

int64_t count_targets(const Row& row) {
  int64_t count = 0;
  for (int64_t position = 1; position < length_of(row); ++position) count += label_at(row, position) != kNoLabel;
  return count;
}

Packs prepare_rows(const std::string& name, Feed<Row> rows, const SftOptions& options, int64_t pack_length,
                   int64_t vocabulary, std::vector<std::string>& notes) {
  const bool wraps = options.packing && options.packing_strategy == "wrapped";
  const bool splits = options.packing && options.packing_strategy != "bfd";
  const int64_t limit = options.max_length.value_or(std::numeric_limits<int64_t>::max());
  Packs packs;
  int64_t kept_tokens = 0;
  const auto keep = [&](const Row& row) {
    const int64_t targets = count_targets(row);
    packs.targets += targets;
    ++packs.preview.rows;
    kept_tokens += targets > 0 ? std::min(length_of(row), pack_length) : 0;
    if (targets > 0) return packs.rows.add(row);
    ++packs.preview.dropped;
  };

  int64_t given = 0;
  Row rest;
  const auto take = [&](Row row) {
    check_row(concat("Row ", given++, " of ", name), row, vocabulary);
    if (!splits) {
      packs.preview.cut += truncate(row, limit, options.truncation_mode == "keep_end") ? 1 : 0;
      return keep(row);
    }
    if (wraps) row = joined(std::move(rest), row);
    int64_t begin = 0;
    for (; begin + pack_length <= length_of(row); begin += pack_length) keep(slice(row, begin, pack_length));
    rest = slice(row, begin, length_of(row) - begin);
    if (!wraps && length_of(rest) > 0) keep(rest);
  };
  rows.drain(take, [&] { return options.packing ? kept_tokens / pack_length : packs.rows.size(); });
  require(given > 0, name, " has no rows.");
  if (wraps && length_of(rest) > 0) keep(rest);
  report_trimming(name, packs.preview, limit, notes);
  packs.preview.first = {packs.rows[0]};

  if (!options.packing || wraps) return packs;
  std::vector<int64_t> lengths(packs.rows.size());
  for (int64_t row = 0; row < packs.rows.size(); ++row) lengths[row] = packs.rows.length(row);
  packs.bins = fill_bins(lengths, pack_length, pack_length);
  return packs;
}

}  // namespace onefit
