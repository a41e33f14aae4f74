// Where each sublayer's state lies in the pages of the one pool.
#pragma once

#include <variant>
#include <vector>

#include "ops/attention.h"

namespace onefit {

struct NoState {};

/// Keys and values for every token.
struct PagedKv {
  Heads heads;
};

/// A fixed size for each sequence, whatever its length.
struct RecurrentState {
  int64_t elements = 0;
};

/// What a sublayer keeps of a sequence between the steps of generation.
using StateSpec = std::variant<NoState, PagedKv, RecurrentState>;

constexpr int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }

/// A page holds either the keys and values of `kPageTokens` tokens, with every sublayer's part side by side, or a
/// piece of one sequence's recurrent state, in which the sublayers' parts lie end to end over `state_pages` pages.
class CacheLayout {
 public:
  /// One state for each sublayer, of which at least one is paged.
  CacheLayout(const std::vector<StateSpec>& states, DType dtype);

  int64_t page_bytes() const { return page_elements_ * size_of(dtype_); }
  int64_t state_pages() const { return ceil_div(state_elements_, page_elements_); }

  /// With which one sequence of that length can run. It may read a cached state while it writes its own.
  int64_t least_pages(int64_t tokens) const { return pages_for(tokens) + 2 * state_pages(); }

  /// [pages, page elements]
  Tensor pool_at(std::byte* address, int64_t pages) const {
    return {address, dtype_, pages, page_elements_, page_elements_};
  }

  /// In elements: within a page for `PagedKv`, and within the whole state for `RecurrentState`.
  int64_t offset_of(size_t sublayer) const { return offsets_.at(sublayer); }

 private:
  int64_t place(NoState /*state*/) { return 0; }
  int64_t place(const PagedKv& state);
  int64_t place(const RecurrentState& state);

  DType dtype_;
  int64_t page_elements_ = 0;
  int64_t state_elements_ = 0;
  std::vector<int64_t> offsets_;
};

/// The pages of some sequences' recurrent state, each i32 [sequences, state pages]. A step reads the state from the
/// first and writes it to the second. They differ in the step after a fork. A negative page is not written.
struct StateTables {
  Tensor read, write;
};

/// What one attention sublayer reads and writes in a generation step. Index tensors are i32 [count, 1].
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
  Tensor pool;  ///< [pages, page elements]
  KvAccess tables;
  StateTables decode_states, prefill_states;
  int64_t max_length = 0;

  int64_t decoding_rows() const { return tables.decode_starts.rows; }

  KvAccess kv(size_t sublayer, const Heads& heads) const {
    KvAccess own = tables;
    own.cache = pool.col_range(layout->offset_of(sublayer), heads.page_size());
    return own;
  }
};

}  // namespace onefit
