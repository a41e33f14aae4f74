#include "ops/rope.h"

#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

Rope rope_alone(const Rope& like, const Tensor& out, const Tensor& in, bool inverse) {
  return {.out = out,
          .q = in,
          .k = in.col_range(0, 0),
          .v = in.col_range(0, 0),
          .positions = like.positions,
          .frequencies = like.frequencies,
          .heads = {static_cast<int>(in.cols / like.heads.dim), 0, like.heads.dim},
          .inverse = inverse,
          .amplitude = like.amplitude};
}

OpInfo op_info(const Rope& op, const Target& /*target*/) {
  const int64_t rows = op.q.rows;
  const bool valid =
      op.q.cols == op.heads.query_cols() && is(op.k, op.q.dtype, rows, op.heads.kv_cols()) && alike(op.k, op.v) &&
      op.heads.dim <= kMaxHeadDim && op.heads.dim % 2 == 0 && is(op.out, op.q.dtype, rows, op.q.cols + 2 * op.k.cols) &&
      is_dense(op.positions, DType::i32, rows, op.frequencies ? op.frequencies.rows : op.positions.cols) &&
      (!op.frequencies || (op.frequencies.dtype == DType::f32 && op.frequencies.cols <= op.heads.dim / 2)) &&
      (!op.cache || (op.heads.is_cache(op.cache, op.q.dtype) && indexes(op.slots, rows)));
  return {valid, kNoWorkspace, {2 * op.out.bytes()}};
}

}  // namespace onefit
