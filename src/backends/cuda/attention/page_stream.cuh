// How a warp of decoding's attention reads its pages: through a ring in shared memory, by asynchronous copies.
//
// So a warp has a page in flight while it computes, and has it with no registers and no lines of the L1 cache, which
// is small beside the linear modules' shared memory.
#pragma once

#include "backends/cuda/attention/kv_cache.cuh"

namespace onefit::cuda {

/// Every `step`-th entry of a page table, from `first` to before `last`. The tokens outside `begin` to `end` may hold
/// anything, and are read as zeros.
struct PageRange {
  const int32_t* table;
  int first, last, step;
  int begin, end;
};

/// Within a page, the tokens of which a lane has keys (two), and those of which it has scores and values (four).
__device__ __forceinline__ int key_token(int i) { return lane_row() + 8 * i; }
__device__ __forceinline__ int value_token(int i) { return lane_col() + i % 2 + i / 2 * 8; }

/// A page comes in spans of columns: first those of one head's keys, then those of its values.
template <class T, int kDim, bool kIsFp8>
class PageStream {
 public:
  static constexpr int kSpan = kDim < 128 ? kDim : 128;
  static constexpr int kSpans = 2 * kDim / kSpan;
  /// The spans in flight: a whole page, unless that would keep the neighbouring kernels off the SM.
  static constexpr int kSlots = kDim <= 256 ? kSpans : 2;

  using Element = std::conditional_t<kIsFp8, uint8_t, T>;
  using Eight = std::conditional_t<kIsFp8, EightCodes, Pairs>;
  /// A lane's part. Of keys it is [32 columns][`key_token`], and of values [64 columns][`value_token`].
  using Span = Pack<Eight, kSpan / 16>;
  using Ring = Eight[kSlots][kPageTokens][kSpan / 8];

  struct Page {
    const Element* keys;  ///< The first that this lane copies.
    int begin, end;
    uint8_t key_exponents[2], value_exponents[4];

    __device__ bool sees(int token) const { return token >= begin && token < end; }
  };

  /// It reads only the page table.
  __device__ __forceinline__ PageStream(const KvCache<T>& cache, int kv_head, const PageRange& range, Ring& ring)
      : cache_(cache), kv_head_(kv_head), range_(range), ring_(ring), entry_(read_entry()) {}

  __device__ __forceinline__ void start() {
    find_next();
#pragma unroll
    for (int span = 0; span < kSlots; ++span) fetch(next_, span);
  }

  /// To the next page, if there is one. All its spans must then be taken, in order.
  __device__ __forceinline__ bool advance() {
    if (range_.first >= range_.last) return false;
    page_ = next_;
    range_.first += range_.step;
    find_next();
    return true;
  }

  __device__ const Page& page() const { return page_; }

  __device__ __forceinline__ Span take(int span) {
    wait_for_groups<kSlots - 1>();
    __syncwarp();
    Span own;
#pragma unroll
    for (int i = 0; i < kSpan / 16; ++i) {
      own[i] = is_keys(span) ? place(span, key_token(i % 2), i / 2 * 4 + threadIdx.x % 4)
                             : place(span, value_token(i % 4), i / 4 * 8 + lane_row());
    }
    __syncwarp();
    fetch(span + kSlots < kSpans ? page_ : next_, (span + kSlots) % kSpans);
    return own;
  }

  __device__ __forceinline__ static Pairs widen(const Eight& numbers, uint8_t exponent) {
    if constexpr (kIsFp8) {
      return widen_cached<T>(numbers, scale_pair<T>(exponent));
    } else {
      return numbers;
    }
  }

 private:
  static constexpr int kChunks = kSpan / 8, kTokensAtOnce = kWarp / kChunks;

  __device__ static constexpr bool is_keys(int span) { return span < kSpans / 2; }
  __device__ static int copied_token() { return threadIdx.x % kWarp / kChunks; }
  __device__ static int copied_chunk() { return threadIdx.x % kChunks; }

  __device__ __forceinline__ int read_entry(int ahead = 0) const {
    return range_.first + ahead < range_.last ? range_.table[range_.first + ahead] : -1;
  }

  /// Past the last page, none of its tokens is seen.
  __device__ __forceinline__ void find_next() {
    const int first_token = range_.first * kPageTokens;
    next_ = {cache_.template vector<Element>(max(entry_, 0), kv_head_, copied_token()) + 8 * copied_chunk(),
             range_.begin - first_token, entry_ < 0 ? 0 : range_.end - first_token};
    if constexpr (kIsFp8) {
      const auto exponent = [this](int head, int token) {
        return next_.sees(token) ? *cache_.exponent(entry_, head, token) : uint8_t{0};
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) next_.key_exponents[i] = exponent(kv_head_, key_token(i));
#pragma unroll
      for (int i = 0; i < 4; ++i) next_.value_exponents[i] = exponent(cache_.heads.kv + kv_head_, value_token(i));
    }
    entry_ = read_entry(range_.step);
  }

  /// Swizzled, so that reads of 16-bit numbers have no bank conflicts.
  __device__ __forceinline__ Eight& place(int span, int token, int chunk) const {
    return ring_[span % kSlots][token][chunk ^ (is_keys(span) ? token % 2 * 4 : token & 6)];
  }

  /// Adjacent lanes copy adjacent chunks, so that the L2 cache is asked for whole lines.
  __device__ __forceinline__ void fetch(const Page& page, int span) {
    const Heads& heads = cache_.heads;
    const int first = span % (kSpans / 2) * kSpan;
    const Element* from = page.keys + (first + (is_keys(span) ? 0 : heads.page_offset(heads.kv, 0)));
    if (page.end > 0) {
#pragma unroll
      for (int i = 0; i < kPageTokens; i += kTokensAtOnce, from += kTokensAtOnce * heads.dim) {
        const int token = i + copied_token();
        copy(place(span, token, copied_chunk()), from, page.sees(token) && first + 8 * copied_chunk() < heads.dim);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ static void copy(Eight& to, const Element* from, bool real) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kIsFp8) {
      asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 8, %2, %3;" ::"r"(shared_address(&to)),
                   "l"(from), "r"(real ? 8 : 0), "l"(evict_first())
                   : "memory");
    } else {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(&to)),
                   "l"(from), "r"(real ? 16 : 0), "l"(evict_first())
                   : "memory");
    }
#else
    to = real ? *reinterpret_cast<const Eight*>(from) : Eight{};
#endif
  }

  const KvCache<T>& cache_;
  const int kv_head_;
  PageRange range_;  // from `next_` on
  Ring& ring_;
  int entry_;  // of the page that is found next, or -1
  Page page_{}, next_{};
};

}  // namespace onefit::cuda
