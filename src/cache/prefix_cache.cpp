#include "cache/prefix_cache.h"

#include <algorithm>
#include <utility>

namespace onefit {
namespace {

/// A branch that is nearer to the hit is not worth a snapshot. Each turn of a chat makes such a one.
constexpr int64_t kLeastBranchTokens = int64_t{2} * kPageTokens;

/// Beside its own state and window, a sequence wants those that it started from and those at the end of its prompt.
constexpr int64_t kWantedCheckpoints = 2;

std::span<const int32_t> block_of(std::span<const int32_t> tokens, int64_t block) {
  return tokens.subspan(block * kPageTokens, kPageTokens);
}

std::span<const int32_t> pages_of(const BlockTable& table, const PageGroup& group, int64_t block) {
  return std::span(table.pages).subspan((block - table.first) * group.width, group.width);
}

/// The size of the table if it reaches to block `end`. It never shrinks.
int64_t size_up_to(const BlockTable& table, const PageGroup& group, int64_t end) {
  return std::max(std::ssize(table.pages), (end - table.first) * group.width);
}

}  // namespace

PrefixCache::Match PrefixCache::match(int64_t adapter, std::span<const int32_t> tokens) {
  Match found;
  Node* last = nullptr;
  std::vector<int64_t> gap_ends(groups_.size());  // from these blocks on, each group has all
  const auto can_compute = [&](int64_t block) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (gap_ends[group] > groups_[group].first_visible(block)) return false;
    }
    return true;
  };
  int64_t blocks = 0;
  while (blocks < std::ssize(tokens) / kPageTokens) {
    Node* node = tree_.find(adapter, last, block_of(tokens, blocks));
    if (node == nullptr) break;
    found.path.push_back(last = node);
    ++blocks;
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (node->kv[group].empty()) gap_ends[group] = blocks;
    }
    if (can_compute(blocks) && (state_pages_ == 0 || !node->snapshot.empty())) found.hit = blocks * kPageTokens;
  }
  if (!keeps_endings_ || !can_compute(blocks)) return found;

  const auto rest = tokens.subspan(blocks * kPageTokens);
  for (int64_t count = std::min<int64_t>(std::ssize(rest), kPageTokens - 1); count > 0; --count) {
    // Keys can be cut back to where the tokens part, and a state cannot.
    const auto start = rest.first(count);
    Node* ending = state_pages_ > 0 ? tree_.find(adapter, last, start) : tree_.find_ending(adapter, last, start);
    if (ending == nullptr || (state_pages_ > 0 && ending->snapshot.empty())) continue;
    if (std::ranges::any_of(ending->kv, &PageTable::empty)) continue;
    found.path.push_back(ending);
    found.hit = blocks * kPageTokens + count;
    break;
  }
  return found;
}

bool PrefixCache::is_worth_waiting(int64_t adapter, std::span<const int32_t> tokens) {
  if (promised_.empty()) return false;
  const auto [path, hit] = match(adapter, tokens);
  return std::any_of(path.begin() + pages_for(hit), path.end(),
                     [this](const Node* node) { return promised_.contains(node); });
}

int64_t PrefixCache::reuse(SequencePages& pages, int64_t adapter, std::span<const int32_t> tokens, int64_t common) {
  pages.kv.resize(groups_.size());
  if (!is_on_) return 0;
  const auto [path, hit] = match(adapter, tokens);
  pages.adapter = adapter;
  pages.published = hit / kPageTokens;
  pages.origin = pages.tip = pages.published > 0 ? path[pages.published - 1] : nullptr;
  PrefixTree::pin(pages.tip);
  if (hit % kPageTokens > 0) pages.ending = path.back();
  for (size_t group = 0; group < groups_.size(); ++group) {
    BlockTable& table = pages.kv[group];
    table.first = groups_[group].first_visible(pages.published);
    for (int64_t block = table.first; block < pages_for(hit); ++block) pool_.share(table.pages, path[block]->kv[group]);
  }
  if (hit > 0) pool_.share(pages.parent, path[pages_for(hit) - 1]->snapshot);

  const int64_t branch = std::ssize(path) * kPageTokens;
  const int64_t last = common / kPageTokens * kPageTokens;
  pages.checkpoints = {pages.published * kPageTokens};
  if (branch >= hit + kLeastBranchTokens && branch < last) pages.checkpoints.push_back(branch);
  if (last > hit) pages.checkpoints.push_back(last);
  return hit;
}

/// The pool grows only for pages that are held, so sequences would otherwise evict each other's checkpoints.
void PrefixCache::reserve(SequencePages& pages, int64_t missing) {
  int64_t wanted = kWantedCheckpoints * state_pages_;
  for (size_t index = 0; index < groups_.size(); ++index) {
    const PageGroup& group = groups_[index];
    wanted += group.width * std::min(pages.kv[index].first, kWantedCheckpoints * pages_for(group.window));
  }
  reserved_ += wanted - std::exchange(pages.reserved, wanted);
  pool_.reserve(missing + reserved_);
}

bool PrefixCache::extend(SequencePages& pages, int64_t length) {
  const auto size_of_group = [&](size_t group) {
    const BlockTable& table = pages.kv[group];
    const int64_t end = std::min(pages_for(length), table.first + groups_[group].most_blocks(length));
    return size_up_to(table, groups_[group], end);
  };
  int64_t missing = state_pages_ - std::ssize(pages.state);
  for (size_t group = 0; group < groups_.size(); ++group)
    missing += size_of_group(group) - std::ssize(pages.kv[group].pages);
  if (missing == 0 && pages.ending == nullptr) return true;
  if (!pool_.has_room_for(missing)) return false;
  if (is_on_) reserve(pages, missing);
  pool_.extend(pages.state, state_pages_);
  for (size_t group = 0; group < groups_.size(); ++group) pool_.extend(pages.kv[group].pages, size_of_group(group));
  // Now that the sequence will run, the block that it continues is its own.
  if (pages.ending != nullptr) tree_.remove(*std::exchange(pages.ending, nullptr));
  return true;
}

int64_t PrefixCache::stretch(SequencePages& pages, int64_t end) {
  int64_t blocks = pages_for(end);
  int64_t held = blocks;
  for (size_t group = 0; group < groups_.size(); ++group)
    held = std::min(held, pages.kv[group].first + std::ssize(pages.kv[group].pages) / groups_[group].width);
  for (; blocks > held; blocks = (held + blocks) / 2) {
    int64_t missing = 0;
    for (size_t group = 0; group < groups_.size(); ++group)
      missing += size_up_to(pages.kv[group], groups_[group], blocks) - std::ssize(pages.kv[group].pages);
    if (!pool_.has_room_for(missing)) continue;
    for (size_t group = 0; group < groups_.size(); ++group)
      pool_.extend(pages.kv[group].pages, size_up_to(pages.kv[group], groups_[group], blocks));
    break;
  }
  return std::min(end, blocks * kPageTokens);
}

int64_t PrefixCache::reserve_drafts(SequencePages& pages, int64_t position, int64_t count) {
  count = stretch(pages, position + count) - position;
  while (count > 0 && !pool_.extend(pages.draft_states, count * state_pages_)) --count;
  return count;
}

void PrefixCache::accept_draft(SequencePages& pages) {
  pool_.release(pages.state);
  pages.state.assign(pages.draft_states.begin(), pages.draft_states.begin() + state_pages_);
  pages.draft_states.erase(pages.draft_states.begin(), pages.draft_states.begin() + state_pages_);
}

int64_t PrefixCache::stop_within(const SequencePages& pages, int64_t begin, int64_t end) const {
  if (state_pages_ == 0) return end;
  const auto next = std::ranges::upper_bound(pages.checkpoints, begin);
  return next == pages.checkpoints.end() ? end : std::min(end, *next);
}

/// As that of the tip.
void PrefixCache::offer_block(const SequencePages& pages, int64_t block) {
  for (size_t group = 0; group < groups_.size(); ++group)
    tree_.offer(*pages.tip, pages.tip->kv[group], pages_of(pages.kv[group], groups_[group], block));
}

void PrefixCache::publish(SequencePages& pages, std::span<const int32_t> tokens) {
  for (; is_on_ && pages.published < std::ssize(tokens) / kPageTokens; ++pages.published) {
    pages.tip = &tree_.descend(pages.adapter, pages.tip, block_of(tokens, pages.published));
    offer_block(pages, pages.published);
  }
}

bool PrefixCache::wants_snapshot(const SequencePages& pages, int64_t position) const {
  return state_pages_ > 0 && position == pages.published * kPageTokens &&
         std::ranges::binary_search(pages.checkpoints, position);
}

void PrefixCache::promise(const SequencePages& pages, int64_t position) {
  if (wants_snapshot(pages, position)) promised_.insert(pages.tip);
}

void PrefixCache::advance(SequencePages& pages, std::span<const int32_t> tokens) {
  pool_.release(pages.parent);
  publish(pages, tokens);
  for (size_t index = 0; index < groups_.size(); ++index) {
    const PageGroup& group = groups_[index];
    BlockTable& table = pages.kv[index];
    const int64_t first = group.first_visible(std::ssize(tokens) / kPageTokens);
    if (first == table.first) continue;
    // Most of a long sequence's pages pass through here, and must not push the useful ones out of the cache.
    for (int64_t block = table.first; block < first; ++block) {
      const bool is_wanted = std::ranges::any_of(pages.checkpoints, [&](int64_t position) {
        return group.first_visible(position / kPageTokens) <= block && block < position / kPageTokens;
      });
      pool_.release(pages_of(table, group, block), is_wanted ? Reuse::likely : Reuse::unlikely);
    }
    table.pages.erase(table.pages.begin(), table.pages.begin() + (first - table.first) * group.width);
    table.first = first;
  }
}

void PrefixCache::snapshot(SequencePages& pages, int64_t position) {
  if (!wants_snapshot(pages, position)) return;
  pages.origin = pages.tip;
  PageTable fresh;
  if (!pages.tip->snapshot.empty() || !pool_.extend(fresh, state_pages_)) return;
  pages.parent = std::exchange(pages.state, std::move(fresh));
  tree_.offer(*pages.tip, pages.tip->snapshot, pages.parent);
}

void PrefixCache::publish_ending(SequencePages& pages, std::span<const int32_t> tokens) {
  if (!keeps_endings_ || tokens.empty()) return;
  if (const auto rest = tokens.subspan(pages.published * kPageTokens); !rest.empty()) {
    pages.tip = &tree_.descend(pages.adapter, pages.tip, rest);
    offer_block(pages, pages.published);
  }
  tree_.offer(*pages.tip, pages.tip->snapshot, pages.state);
}

void PrefixCache::release(SequencePages& pages) {
  reserved_ -= pages.reserved;
  discard_drafts(pages);
  // What is released last is evicted last. The snapshot that it came from has been in use until now.
  pool_.release(pages.state);
  if (pages.origin != nullptr) pool_.share(pages.parent, pages.origin->snapshot);
  pool_.release(pages.parent);
  for (auto table = pages.kv.rbegin(); table != pages.kv.rend(); ++table) pool_.release(table->pages);
  tree_.unpin(pages.tip);
  pages = {};
}

}  // namespace onefit
