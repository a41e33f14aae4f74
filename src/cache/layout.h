// Where each sublayer's state lies in the pages of the one pool.
#pragma once

#include <algorithm>
#include <variant>
#include <vector>

#include "ops/attention.h"

namespace onefit {

struct NoState {};

/// Keys and values for every token that is in the window.
struct PagedKv {
  Heads heads;
  bool in_fp8 = false;
};

/// A page, and each sublayer's recurrent state, are multiples of this. So an aligned row never crosses a page.
constexpr int64_t kStateRowBytes = 512;

/// A fixed size for each sequence, whatever its length. The floats come first, and the elements start on a new row.
struct RecurrentState {
  int64_t elements = 0;  ///< In the pool's dtype.
  int64_t floats = 0;    ///< In fp32.
};

/// What a sublayer keeps of a sequence between the steps of generation.
using StateSpec = std::variant<NoState, PagedKv, RecurrentState>;

constexpr int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }

/// The attention sublayers that have the same window. Their keys and values for one block of `kPageTokens` tokens fill
/// `width` pages, which are taken and given back together. So a sequence has `width` page tables for the group.
struct PageGroup {
  int window = 0;  ///< Zero is full attention.
  int64_t width = 0;

  /// The first block that the tokens of `block` attend to.
  int64_t first_visible(int64_t block) const {
    return window > 0 ? std::max<int64_t>(0, block - pages_for(window - 1)) : 0;
  }

  /// The most blocks that a sequence of that length holds: in decoding, or to prefill `chunk` tokens at a time.
  int64_t most_blocks(int64_t length, int64_t chunk = 0) const {
    return std::min(pages_for(length), pages_for(window > 0 ? window - 1 : length) + 1 + pages_for(chunk));
  }
};

/// All pages have one size. A page holds either the keys and values of `kPageTokens` tokens for some sublayers of one
/// group, side by side, or a piece of one sequence's recurrent state, in which the sublayers' parts lie end to end over
/// `state_pages` pages.
class CacheLayout {
 public:
  /// One state for each sublayer, of which at least one is paged. A model that shares another's pool is given that
  /// one's `page_bytes`.
  CacheLayout(const std::vector<StateSpec>& states, DType dtype, int64_t page_bytes = 0);

  int64_t page_bytes() const { return page_elements_ * size_of(dtype_); }
  int64_t state_pages() const { return ceil_div(state_elements_, page_elements_); }

  /// Full attention, if there is any, comes first. Page tables are numbered through the groups in this order.
  const std::vector<PageGroup>& groups() const { return groups_; }

  /// What the largest sublayer with full attention reads of one page. Zero if there is none.
  int64_t full_attention_bytes() const { return full_attention_elements_ * size_of(dtype_); }

  /// The most that a sequence of that length holds: in decoding, or to prefill `chunk` tokens at a time.
  int64_t sequence_pages(int64_t length, int64_t chunk = 0) const;

  /// With which one such sequence can run. It may read a cached state while it writes its own.
  int64_t least_pages(int64_t length, int64_t chunk = 0) const { return sequence_pages(length, chunk) + state_pages(); }

  /// [pages, page elements]
  Tensor pool_at(std::byte* address, int64_t pages) const {
    return {address, dtype_, pages, page_elements_, page_elements_};
  }

  /// In elements: within a page for `PagedKv`, and within the whole state for `RecurrentState`.
  int64_t offset_of(size_t sublayer) const { return places_.at(sublayer).offset; }

  /// The page table of a sublayer with `PagedKv`.
  int64_t table_of(size_t sublayer) const { return places_.at(sublayer).table; }

  /// [pages, its page size]: what such a sublayer, or one that shares its keys, has of the pool.
  Tensor kv_pages(const Tensor& pool, size_t sublayer, const Heads& heads) const;

 private:
  struct Place {
    int64_t table = 0;
    int64_t offset = 0;
    bool in_fp8 = false;
  };

  DType dtype_;
  int64_t page_elements_ = 0;
  int64_t state_elements_ = 0;
  int64_t full_attention_elements_ = 0;
  std::vector<PageGroup> groups_;
  std::vector<Place> places_;
};

/// The pages of some sequences' recurrent state, each i32 [sequences, state pages]. A step reads the state from the
/// first and writes it to the second. They differ in the step after a fork. See `PagedState` for negative pages.
struct StateTables {
  Tensor read, write;
};

/// What one attention sublayer reads and writes in a generation step. Index tensors are i32 [count, 1]. A page table
/// has no entries behind the window, so it may start before `pages` does.
struct KvAccess {
  Tensor cache;           ///< [pages, its page size]
  Tensor slots;           ///< [rows]: where each row's key and value go, as page x `kPageTokens` + token.
  Tensor decode_starts;   ///< [decoding rows]: where each one's page table starts in `pages`.
  Tensor prefill_starts;  ///< [prefill chunks]: likewise.
  Tensor pages;
  Tensor shared;  ///< [decoding rows] `SharedPrefix`, optional
};

/// How a generation step reaches the pool. The batch's first rows are one new token each of sequences that decode; the
/// rest are prefill chunks.
struct CacheAccess {
  const CacheLayout* layout = nullptr;
  Tensor pool;                   ///< [pages, page elements]
  std::vector<KvAccess> tables;  ///< One for each page table, with no `cache` yet.
  StateTables decode_states, prefill_states;
  int64_t max_length = 0;
  bool has_drafts = false;  ///< Whether consecutive decoding rows may be consecutive tokens of one sequence.

  int64_t decoding_rows() const { return tables.front().decode_starts.rows; }

  KvAccess kv(size_t sublayer, const Heads& heads) const {
    KvAccess own = tables[layout->table_of(sublayer)];
    own.cache = layout->kv_pages(pool, sublayer, heads);
    return own;
  }
};

}  // namespace onefit
