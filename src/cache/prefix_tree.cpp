#include "cache/prefix_tree.h"

#include <algorithm>

namespace onefit {

PrefixTree::Key PrefixTree::key_of(int64_t adapter, Node* parent, std::span<const int32_t> block) {
  std::array<int32_t, kPageTokens> tokens{};
  std::fill(std::ranges::copy(block, tokens.begin()).out, tokens.end(), -1);
  return {adapter, parent, tokens};
}

PrefixTree::Node* PrefixTree::find(int64_t adapter, Node* parent, std::span<const int32_t> block) {
  const auto found = nodes_.find(key_of(adapter, parent, block));
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixTree::Node* PrefixTree::find_ending(int64_t adapter, Node* parent, std::span<const int32_t> start) {
  for (auto next = nodes_.lower_bound(key_of(adapter, parent, start)); next != nodes_.end(); ++next) {
    const auto& [its_adapter, its_parent, tokens] = next->first;
    if (its_adapter != adapter || its_parent != parent || !std::equal(start.begin(), start.end(), tokens.begin()))
      break;
    if (tokens.back() < 0) return &next->second;
  }
  return nullptr;
}

PrefixTree::Node& PrefixTree::descend(int64_t adapter, Node* parent, std::span<const int32_t> block) {
  const auto [place, is_new] = nodes_.try_emplace(key_of(adapter, parent, block));
  Node& child = place->second;
  if (is_new) {
    child.kv.resize(groups_);
    child.key = &place->first;
    pin(parent);
  }
  pin(&child);
  unpin(parent);
  return child;
}

void PrefixTree::pin(Node* node) {
  if (node != nullptr) ++node->references;
}

void PrefixTree::unpin(Node* node) {
  if (node != nullptr) --node->references;
  prune(node);
}

void PrefixTree::offer(Node& node, PageTable& part, std::span<const int32_t> pages) {
  if (!part.empty()) return;
  part.assign(pages.begin(), pages.end());
  for (const int32_t page : pages) {
    pool_.keep(page, [this, &node, &part] {
      forget(part);
      prune(&node);
    });
  }
}

void PrefixTree::remove(Node& leaf) {
  for (PageTable& part : leaf.kv) forget(part);
  forget(leaf.snapshot);
  prune(&leaf);
}

void PrefixTree::forget(PageTable& part) {
  for (const int32_t page : part) pool_.forget(page);
  part.clear();
}

/// Erases the node, and then its ancestors, while nothing keeps them.
void PrefixTree::prune(Node* node) {
  while (node != nullptr && node->references == 0 && node->snapshot.empty() &&
         std::ranges::all_of(node->kv, &PageTable::empty)) {
    const Key key = *node->key;
    nodes_.erase(key);
    node = std::get<Node*>(key);
    if (node != nullptr) --node->references;
  }
}

}  // namespace onefit
