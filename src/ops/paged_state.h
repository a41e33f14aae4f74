#pragma once

#include "base/tensor.h"

namespace onefit {

/// Where each segment's recurrent state lies in the page pool. Element e of it is in its page e / `pool.cols`.
///
/// In an op whose rows are each a segment, a row past position 0 whose first page to read is negative is a draft: it
/// goes on from the state after the row before it. Each row leaves the state after itself in its own pages to write.
struct PagedState {
  Tensor pool;         ///< [pages, page elements], a multiple of 8
  Tensor read;         ///< i32 [segments, state pages]
  Tensor write;        ///< i32 [segments, state pages]; may be `read`. A negative page is not written.
  int64_t offset = 0;  ///< The op's first element, a multiple of 8.
};

}  // namespace onefit
