// Each sequence's pages, and the prefix cache through which sequences share them.
#pragma once

#include <set>

#include "cache/layout.h"
#include "cache/prefix_tree.h"

namespace onefit {

/// A sequence's pages in one group.
struct BlockTable {
  int64_t first = 0;  ///< The blocks before this one are behind the window, and have been given back.
  PageTable pages;    ///< [blocks from `first` on, the group's width]
};

struct SequencePages {
  std::vector<BlockTable> kv;  ///< For each group.
  PageTable state;             ///< Its own recurrent state.
  PageTable parent;            ///< After a fork: the snapshot that its next step starts from, in place of `state`.
  PageTable draft_states;      ///< [drafts, state pages]: the state after each, since a state cannot be cut back.

  const PageTable& state_to_read() const { return parent.empty() ? state : parent; }

  // The prefix cache's accounts.
  int64_t adapter = 0;
  int64_t reserved = 0;                ///< Pages for what it leaves in the cache and does not hold.
  int64_t published = 0;               ///< The tree has seen this many blocks,
  PrefixTree::Node* tip = nullptr;     ///< and this, which is pinned, is the last of them.
  PrefixTree::Node* origin = nullptr;  ///< The latest on that path whose snapshot it has used.
  PrefixTree::Node* ending = nullptr;  ///< Another sequence's last tokens, which it is about to continue.
  std::vector<int64_t> checkpoints;    ///< Ascending block boundaries, in tokens, where later hits are likely to end.
};

/// A hit is the longest prefix for which every group has what it needs: all blocks for full attention, the last window
/// for sliding layers, and a snapshot for recurrent ones, whose state exists only for the latest token. Forks read a
/// snapshot and never write it.
class PrefixCache {
 public:
  /// The pool and the layout must outlive it, and the pool must hand out no page after it has gone. With
  /// `keeps_endings` a hit may end within a block even if there is no recurrent state. See `publish_ending`.
  PrefixCache(PagePool& pool, const CacheLayout& layout, bool is_on, bool keeps_endings = false)
      : pool_(pool),
        groups_(layout.groups()),
        state_pages_(layout.state_pages()),
        is_on_(is_on),
        keeps_endings_(is_on && (keeps_endings || state_pages_ > 0)),
        tree_(pool, groups_.size()) {}

  /// Whether the next step will have a snapshot that takes these tokens further than any hit does now.
  bool is_worth_waiting(int64_t adapter, std::span<const int32_t> tokens);

  /// Forks an empty sequence from the longest hit within `tokens`, and returns its length. The sequence gets a
  /// checkpoint in the block boundary at or before `common`, and one where it parts from the cached tokens, since other
  /// prompts are likely to part there too.
  int64_t reuse(SequencePages& pages, int64_t adapter, std::span<const int32_t> tokens, int64_t common);

  /// Takes what the sequence cannot run without: the state, all blocks of `length` tokens for full attention, and a
  /// window's worth for sliding layers. False, with nothing changed, if the pool has too few.
  bool extend(SequencePages& pages, int64_t length);

  /// Takes the sliding layers' pages for a chunk that goes up to `end`, or as many as the pool has. Returns how far the
  /// chunk can go, which after `extend` is at least one token.
  int64_t stretch(SequencePages& pages, int64_t end);

  /// Takes the pages for up to `count` drafts, of which the first stands at `position`. Returns how many have them.
  int64_t reserve_drafts(SequencePages& pages, int64_t position, int64_t count);

  /// The state after the first draft becomes the sequence's own. Keys of rejected drafts are simply overwritten.
  void accept_draft(SequencePages& pages);
  void discard_drafts(SequencePages& pages) { pool_.release(pages.draft_states); }

  /// How far a chunk from `begin` to `end` goes before it must stop for a snapshot.
  int64_t stop_within(const SequencePages& pages, int64_t begin, int64_t end) const;

  /// Offers the blocks that `tokens` fill. Their keys must be written before any later reader runs.
  void publish(SequencePages& pages, std::span<const int32_t> tokens);

  /// Says that a step under way takes the sequence up to `position`. See `is_worth_waiting`.
  void promise(const SequencePages& pages, int64_t position);

  /// Starts the next step, for which each running sequence is then to `advance`.
  void begin_step() { promised_.clear(); }

  /// The steps so far have taken the sequence through `tokens`. It gives back what no later step reads.
  void advance(SequencePages& pages, std::span<const int32_t> tokens);

  /// After `advance` to a checkpoint: the state goes to the cache and the sequence forks from it, if there are pages.
  void snapshot(SequencePages& pages, int64_t position);

  /// Before the release of a sequence whose state is that after `tokens`: offers the state, with the last block even if
  /// it is not full. Nothing is copied, so only one sequence can continue such a block.
  void publish_ending(SequencePages& pages, std::span<const int32_t> tokens);

  /// Empties the sequence. Cached pages keep their content until they are needed.
  void release(SequencePages& pages);

  int64_t held_pages() const { return pool_.held(); }
  int64_t known_blocks() const { return tree_.size(); }

 private:
  using Node = PrefixTree::Node;

  struct Match {
    std::vector<Node*> path;  ///< The blocks that the tree knows, with pages or not.
    int64_t hit = 0;          ///< In tokens.
  };

  Match match(int64_t adapter, std::span<const int32_t> tokens);
  bool wants_snapshot(const SequencePages& pages, int64_t position) const;
  void reserve(SequencePages& pages, int64_t missing);
  void offer_block(const SequencePages& pages, int64_t block);

  PagePool& pool_;
  const std::vector<PageGroup>& groups_;
  int64_t state_pages_;
  int64_t reserved_ = 0;  // for all sequences
  bool is_on_, keeps_endings_;
  PrefixTree tree_;
  std::set<const Node*> promised_;
};

}  // namespace onefit
