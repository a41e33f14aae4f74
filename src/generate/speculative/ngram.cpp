#include "generate/speculative/ngram.h"

#include <algorithm>
#include <set>
#include <utility>

namespace onefit {
namespace {

/// Of a chain, the latest so many entries are tried.
constexpr int kMostTries = 32;

/// Until more is known, a match of this length goes on half of the time.
constexpr double kEvenLength = 4;

}  // namespace

void NgramDrafter::reset() {
  members_.clear();
  indexes_.clear();
  for (std::vector<HitRate>& rates : rates_) {
    rates.clear();
    for (int length = 0; length <= settings_.most_match; ++length) rates.emplace_back(length / (length + kEvenLength));
  }
}

void NgramDrafter::remove(const Sequence& sequence) {
  members_.erase(sequence.request_id());
  indexes_.erase(sequence.request_id());
}

uint64_t NgramDrafter::hash_before(const Tokens& tokens, int64_t position) const {
  uint64_t hash = 0;
  for (int64_t at = position - settings_.least_match; at < position; ++at) hash = derive_key(hash, tokens[at]);
  return hash;
}

void NgramDrafter::update(int64_t request) {
  const std::vector<const Sequence*>& members = members_.at(request);
  Index& index = indexes_[request];
  index.cursors.resize(members.size());
  for (const Sequence* member : members) {
    const Tokens& tokens = member->tokens();
    // The prompt is indexed once, as the first completion's.
    const int64_t first = member->index() == 0 ? 0 : std::ssize(tokens) - std::ssize(member->completion().tokens);
    int64_t& at = index.cursors[member->index()].indexed;
    for (at = std::max<int64_t>({at, first, settings_.least_match}); at < std::ssize(tokens); ++at) {
      int32_t& latest = index.latest.try_emplace(hash_before(tokens, at), -1).first->second;
      const int32_t earlier = std::exchange(latest, static_cast<int32_t>(index.entries.size()));
      index.entries.push_back({member, static_cast<int32_t>(at), earlier});
    }
  }
}

/// The chance that the match goes on once more, after it has done so `further` times.
HitRate& NgramDrafter::rate_of(const Sequence& sequence, const Match& match, int64_t further) {
  const int64_t prompt = std::ssize(sequence.tokens()) - std::ssize(sequence.completion().tokens);
  const bool is_in_another = match.source != &sequence && match.position >= prompt;
  return rates_[is_in_another ? 1 : 0][std::min<int64_t>(match.length + further, settings_.most_match)];
}

/// Scores the last match on the tokens that have come since. If it still holds, returns it as it stands now.
NgramDrafter::Match NgramDrafter::follow(const Sequence& sequence, const Index::Cursor& cursor) {
  Match match = cursor.match;
  if (match.source == nullptr) return {};
  for (const int32_t token : std::span(sequence.tokens()).subspan(cursor.matched)) {
    const bool is_hit = match.source->tokens()[match.position] == token;
    rate_of(sequence, match).add(is_hit);
    if (!is_hit || ++match.position == std::ssize(match.source->tokens())) return {};
    match.length = std::min(match.length + 1, settings_.most_match);
  }
  return match;
}

NgramDrafter::Match NgramDrafter::find(const Sequence& sequence) {
  Index& index = indexes_.at(sequence.request_id());
  Index::Cursor& cursor = index.cursors[sequence.index()];
  const Tokens& tokens = sequence.tokens();
  const int64_t end = std::ssize(tokens);
  if (cursor.matched == end || end < settings_.least_match) return cursor.match;
  Match best = follow(sequence, cursor);
  const auto chain = index.latest.find(hash_before(tokens, end));
  int32_t next = chain == index.latest.end() ? -1 : chain->second;
  for (int tries = 0; next >= 0 && tries < kMostTries && best.length < settings_.most_match; ++tries) {
    const auto& [source, position, earlier] = index.entries[next];
    const int64_t most = std::min<int64_t>({settings_.most_match, position, end});
    int32_t length = 0;
    while (length < most && source->tokens()[position - 1 - length] == tokens[end - 1 - length]) ++length;
    if (length > best.length) best = {source, position, length};
    next = earlier;
  }
  cursor.matched = end;
  return cursor.match = best;
}

std::vector<std::vector<double>> NgramDrafter::estimate(std::span<Sequence* const> batch, int64_t most) {
  std::erase_if(indexes_,
                [this](const auto& each) { return std::ranges::all_of(members_.at(each.first), &Sequence::finished); });
  std::set<int64_t> updated;
  std::vector<std::vector<double>> all;
  for (const Sequence* sequence : batch) {
    if (updated.insert(sequence->request_id()).second) update(sequence->request_id());
    std::vector<double>& chances = all.emplace_back();
    const Match match = find(*sequence);
    if (match.source == nullptr) continue;
    // A match that runs into the sequence's own end goes on through the drafts, and so repeats.
    const int64_t known = match.source == sequence ? most : std::ssize(match.source->tokens()) - match.position;
    double chance = 1;
    for (int64_t depth = 0; depth < std::min(most, known); ++depth)
      chances.push_back(chance *= rate_of(*sequence, match, depth).value());
  }
  return all;
}

void NgramDrafter::propose(std::vector<DraftRequest> requests) {
  for (const auto& [sequence, count] : requests) {
    const Match match = find(*sequence);
    const auto following = std::span(match.source->tokens()).subspan(match.position);
    for (int64_t depth = 0; depth < count; ++depth)
      sequence->drafts.push_back(following[depth % std::ssize(following)]);
  }
}

}  // namespace onefit
