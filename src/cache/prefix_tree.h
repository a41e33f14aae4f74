// The prefix cache's index: a tree of token blocks, with the pages that are kept for each.
#pragma once

#include <array>
#include <map>
#include <span>
#include <tuple>

#include "cache/page_pool.h"
#include "ops/attention.h"

namespace onefit {

/// A node stands for the tokens on the path to it, so a match is exact. Each group's pages and the snapshot are evicted
/// on their own. A node stays while it has any of them, a child or a pin, so that a path still leads to the last window
/// of a sequence whose earlier pages have all gone.
class PrefixTree {
 public:
  struct Node;

  /// The adapter's id, the parent and the block's tokens, which -1 fills up if they are fewer than a page.
  using Key = std::tuple<int64_t, Node*, std::array<int32_t, kPageTokens>>;

  struct Node {
    std::vector<PageTable> kv;  ///< For each group, the block's pages or none.
    PageTable snapshot;         ///< The recurrent state after the block, or none.
    const Key* key = nullptr;
    int64_t references = 0;  ///< Children and pins.
  };

  /// The pool must outlive it, and hand out no page after it has gone.
  PrefixTree(PagePool& pool, size_t groups) : pool_(pool), groups_(groups) {}

  /// Null if there is none. A null parent is the root.
  Node* find(int64_t adapter, Node* parent, std::span<const int32_t> block);

  /// A child that starts with these tokens and does not fill its page, or null.
  Node* find_ending(int64_t adapter, Node* parent, std::span<const int32_t> start);

  /// Finds or makes the child, and moves the caller's pin from the parent to it.
  Node& descend(int64_t adapter, Node* parent, std::span<const int32_t> block);

  /// Both take the root too.
  static void pin(Node* node);
  void unpin(Node* node);

  /// Keeps held pages as `part`, which is one of the node's tables, unless that has pages already.
  void offer(Node& node, PageTable& part, std::span<const int32_t> pages);

  /// Removes a leaf with all its pages, so that whoever holds them may write them.
  void remove(Node& leaf);

  int64_t size() const { return std::ssize(nodes_); }

 private:
  static Key key_of(int64_t adapter, Node* parent, std::span<const int32_t> block);
  void forget(PageTable& part);
  void prune(Node* node);

  PagePool& pool_;
  size_t groups_;
  std::map<Key, Node> nodes_;
};

}  // namespace onefit
