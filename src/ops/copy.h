// Ops that fill and move data.
#pragma once

#include "ops/op_info.h"

namespace onefit {

/// Sets every byte.
struct Fill {
  Tensor out;  ///< Any shape, contiguous
  uint8_t byte = 0;
};

/// Uniform within `mean` ± `radius`. An element depends only on the key and its row and column.
struct FillRandom {
  Tensor out;  ///< [rows, cols]
  uint64_t key = 0;
  float mean = 0;
  float radius = 1;
  int64_t first_row = 0;  ///< Where `out` starts in a larger matrix.
  int64_t first_col = 0;
};

/// out = scale * in, or += with `add`, between any two floating dtypes. Integers are copied as they are.
struct Copy {
  Tensor out;  ///< [rows, cols]
  Tensor in;   ///< [rows, cols]
  float scale = 1;
  bool add = false;
};

/// Sets `flag` to `mark` if an element is not finite.
struct FlagOverflow {
  Tensor flag;  ///< i32 [1, 1]
  Tensor in;    ///< fp16 [rows, cols]
  int32_t mark = 1;
};

/// Copies between the arena and `Backend::host_memory`, either way. It starts when the work before it has ended, and
/// runs beside the work after it, up to an `AwaitTransfers`. Transfers keep their order.
struct Transfer {
  Tensor out;  ///< Any shape, contiguous
  Tensor in;   ///< The same bytes, contiguous
};

struct AwaitTransfers {};

/// out[i] = table[indices[i]], or += with `add`. An index outside the table leaves its row alone. Also copies i32.
struct GatherRows {
  Tensor out;      ///< [rows, cols]
  Tensor table;    ///< [entries, cols]
  Tensor indices;  ///< i32 [rows, 1]
  bool add = false;
  int64_t first = 0;  ///< The index of the table's first row.
};

/// table[indices[i]] += in[i], but for index `skip` and those outside the table. Indices may repeat only if the
/// table is fp32.
struct ScatterRows {
  Tensor table;    ///< [entries, cols]
  Tensor in;       ///< [rows, cols]
  Tensor indices;  ///< i32 [rows, 1]
  int32_t skip = -1;
  int64_t first = 0;  ///< The index of the table's first row.
};

OpInfo op_info(const Fill& op, const Target& target);
OpInfo op_info(const FillRandom& op, const Target& target);
OpInfo op_info(const Copy& op, const Target& target);
OpInfo op_info(const FlagOverflow& op, const Target& target);
OpInfo op_info(const Transfer& op, const Target& target);
OpInfo op_info(const AwaitTransfers& op, const Target& target);
OpInfo op_info(const GatherRows& op, const Target& target);
OpInfo op_info(const ScatterRows& op, const Target& target);

}  // namespace onefit
