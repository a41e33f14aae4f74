// Prompt lookup: drafts what followed the longest earlier match of a sequence's last tokens, in its prompt, in itself,
// or in another completion of its request.
#pragma once

#include <array>
#include <unordered_map>

#include "generate/speculative/drafter.h"

namespace onefit {

/// Each match is held against the tokens that really come, drafted or not. So it knows its chances at no cost.
class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(const SpeculationSettings& settings) : settings_(settings) {}

  void reset() override;
  void add(const Sequence& sequence) override { members_[sequence.request_id()].push_back(&sequence); }
  void remove(const Sequence& sequence) override;
  std::vector<std::vector<double>> estimate(std::span<Sequence* const> batch, int64_t most) override;
  void propose(std::vector<DraftRequest> requests) override;

 private:
  struct Match {
    const Sequence* source = nullptr;  ///< Null if there is none.
    int32_t position = 0;              ///< Of the token that follows it there.
    int32_t length = 0;
  };

  /// A request's shortest n-grams, in hash chains.
  struct Index {
    struct Entry {
      const Sequence* source;
      int32_t position;  ///< Of the token after the n-gram.
      int32_t earlier;   ///< The entry before it with the same hash, or -1.
    };

    /// One for each completion.
    struct Cursor {
      int64_t indexed = 0;
      int64_t matched = 0;  ///< The sequence's length when `match` was found.
      Match match;
    };

    std::vector<Entry> entries;
    std::unordered_map<uint64_t, int32_t> latest;
    std::vector<Cursor> cursors;
  };

  uint64_t hash_before(const Tokens& tokens, int64_t position) const;
  void update(int64_t request);
  HitRate& rate_of(const Sequence& sequence, const Match& match, int64_t further = 0);
  Match follow(const Sequence& sequence, const Index::Cursor& cursor);
  Match find(const Sequence& sequence);

  const SpeculationSettings& settings_;
  std::unordered_map<int64_t, std::vector<const Sequence*>> members_;  // by request
  std::unordered_map<int64_t, Index> indexes_;                         // of those that have been looked up in
  std::array<std::vector<HitRate>, 2> rates_;  // in the sequence itself and in another, by a match's length
};

}  // namespace onefit
