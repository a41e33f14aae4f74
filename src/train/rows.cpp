#include "train/rows.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "generate/request.h"

namespace onefit {
namespace {

Row slice(const Row& row, int64_t begin, int64_t size) {
  const auto part = [=](const Tokens& tokens) {
    return tokens.empty() ? Tokens() : Tokens(tokens.begin() + begin, tokens.begin() + begin + size);
  };
  return {part(row.input_ids), part(row.labels)};
}

Row concatenate(const Rows& rows) {
  Row whole;
  for (const Row& row : rows) {
    whole.input_ids.insert(whole.input_ids.end(), row.input_ids.begin(), row.input_ids.end());
    for (int64_t position = 0; position < length_of(row); ++position) whole.labels.push_back(label_at(row, position));
  }
  return whole;
}

Rows split(const Rows& rows, int64_t limit) {
  Rows pieces;
  for (const Row& row : rows) {
    for (int64_t begin = 0; begin < length_of(row); begin += limit) {
      pieces.push_back(slice(row, begin, std::min(limit, length_of(row) - begin)));
    }
  }
  return pieces;
}

}  // namespace

void check_row(const std::string& what, const Row& row, int64_t vocabulary) {
  check_ids(what, row.input_ids, vocabulary);
  require(row.labels.empty() || row.labels.size() == row.input_ids.size(), what, " has ", row.input_ids.size(),
          " input_ids but ", row.labels.size(), " labels; give one label for each id.");
  for (const int32_t label : row.labels) {
    require(label == kNoLabel || (label >= 0 && label < vocabulary), what, " holds the label ", label,
            "; labels are ids from 0 to ", vocabulary - 1, ", or ", kNoLabel, " for none.");
  }
}

int64_t truncate(Rows& rows, int64_t limit, bool keep_end) {
  int64_t cut = 0;
  for (Row& row : rows) {
    if (length_of(row) <= limit) continue;
    row = slice(row, keep_end ? length_of(row) - limit : 0, limit);
    ++cut;
  }
  return cut;
}

int64_t longest_of(const Rows& rows) {
  int64_t longest = 0;
  for (const Row& row : rows) longest = std::max(longest, length_of(row));
  return longest;
}

int64_t common_rows(const Row& row, const Row& other) {
  int64_t count = 0;
  while (count + 1 < length_of(row) && count < length_of(other) && label_at(row, count + 1) == kNoLabel &&
         row.input_ids[count] == other.input_ids[count]) {
    ++count;
  }
  return count;
}

void append(Row& row, const Tokens& tokens, bool labelled) {
  row.input_ids.insert(row.input_ids.end(), tokens.begin(), tokens.end());
  for (const int32_t token : tokens) row.labels.push_back(labelled ? token : kNoLabel);
}

void Trimming::report(const std::string& name, std::vector<std::string>& notes) const {
  const std::string within = cut > 0 ? concat(" within max_length=", limit) : "";
  require(dropped<rows, "No row of ", name, " has a token to learn", within, ". ", cut> 0
              ? "Raise max_length, or shorten the prompts."
              : "A row needs a label after its first token.");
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

std::vector<Bin> fill_bins(std::span<const Load> loads, Load capacity) {
  Bin order(loads.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [loads](int64_t item) { return loads[item].rows; });
  std::vector<Bin> bins;
  std::vector<Load> held;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t item : order) {
    auto best = std::find_if(by_room.lower_bound(loads[item].rows), by_room.end(),
                             [&](const auto& open) { return (held[open.second] + loads[item]).is_within(capacity); });
    if (best == by_room.end()) {
      best = by_room.emplace(capacity.rows, bins.size());
      bins.emplace_back();
      held.emplace_back();
    }
    const size_t bin = best->second;
    by_room.erase(best);
    bins[bin].push_back(item);
    held[bin] = held[bin] + loads[item];
    // One with no room for another item like this would only slow the search.
    if ((held[bin] + Load{0, loads[item].keys - loads[item].rows, loads[item].sequences}).is_within(capacity)) {
      by_room.emplace(capacity.rows - held[bin].rows, bin);
    }
  }
  return bins;
}

std::vector<Bin> fill_bins(std::span<const int64_t> lengths, int64_t capacity, int64_t most) {
  std::vector<Load> loads(lengths.size());
  std::ranges::transform(lengths, loads.begin(), [](int64_t length) { return Load{length, length, 1}; });
  return fill_bins(loads, {capacity, capacity, most});
}

std::vector<Pack> prepare_rows(const std::string& name, Rows rows, const SftOptions& options, int64_t vocabulary,
                               std::vector<std::string>& notes) {
  require(!rows.empty(), name, " has no rows.");
  for (size_t i = 0; i < rows.size(); ++i) check_row(concat("Row ", i, " of ", name), rows[i], vocabulary);

  const bool wrapped = options.packing && options.packing_strategy == "wrapped";
  const int64_t limit = options.max_length.value_or(std::numeric_limits<int64_t>::max());
  int64_t cut = 0;
  if (wrapped) rows = {concatenate(rows)};
  if (options.packing && options.packing_strategy != "bfd") {
    rows = split(rows, limit);
  } else {
    cut = truncate(rows, limit, options.truncation_mode == "keep_end");
  }

  Trimming trimming{std::ssize(rows), limit, cut};
  trimming.dropped = static_cast<int64_t>(std::erase_if(rows, [](const Row& row) { return count_targets(row) == 0; }));
  trimming.report(name, notes);

  std::vector<Pack> packs;
  if (!options.packing || wrapped) {
    for (Row& row : rows) packs.emplace_back().push_back(std::move(row));
    return packs;
  }
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(), length_of);
  for (const Bin& bin : fill_bins(lengths, limit, limit)) {
    Pack& pack = packs.emplace_back();
    for (const int64_t index : bin) pack.push_back(std::move(rows[index]));
  }
  return packs;
}

}  // namespace onefit
