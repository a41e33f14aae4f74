#include "ops/attention.h"

#include <algorithm>

#include "ops/attention_tiles.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_queries(const Tensor& out, const Tensor& q, const Tensor& sinks, const Heads& heads) {
  return alike(out, q) && q.cols == heads.query_cols() && heads.query % heads.kv == 0 && heads.dim <= kMaxHeadDim &&
         (!sinks || is(sinks, DType::f32, 1, heads.query));
}

bool valid_segments(const Sequences& sequences, const Tensor& q, const Tensor& lookahead) {
  return sequences.count() <= sequences.limits.sequences && q.rows <= sequences.limits.rows &&
         (!sequences.parents || indexes(sequences.parents, sequences.count())) &&
         (!lookahead || indexes(lookahead, q.rows));
}

/// No kernel has tiles of fewer than 16 rows, nor more work tiles for a KV head than one for each of these and each
/// query head.
int64_t scheduler_bytes(const SequenceLimits& limits, const Heads& heads) {
  return round_up((limits.rows / 16 + 2 * limits.sequences) * heads.group() * kWorkTileBytes, 256);
}

/// In the FLOPs of a GEMM that takes as long: the softmax adds to each key, and a tile's start and end count as keys.
Cost forward_cost(const Tensor& q, const SequenceLimits& limits, const Heads& heads) {
  constexpr int64_t kFixedKeys = 512;
  const int64_t keys = heads.window > 0 ? std::min<int64_t>(limits.length, int64_t{2} * heads.window) : limits.length;
  return {.bytes = 4 * q.bytes(),
          .flops = 2.4 * static_cast<double>(q.count()) * static_cast<double>(keys + kFixedKeys),
          .dtype = q.dtype};
}

/// dQ, the log-sum-exp and delta for whole blocks of queries; and dK and dV, if several thread blocks add to them.
int64_t gpu_backward_workspace(const Attention& op, const Target& target) {
  const Heads& heads = op.heads;
  const SequenceLimits& limits = op.sequences.limits;
  const int64_t queries = (limits.rows + kQueryBlock * limits.sequences) * heads.query * (round_up(heads.dim, 16) + 2);
  const int64_t keys = backward_head_splits(target, op) > 1 ? 2 * limits.rows * heads.kv_cols() : 0;
  return scheduler_bytes(limits, heads) + (queries + keys) * kFloat + kKiB;
}

}  // namespace

OpInfo op_info(const Attention& op, const Target& target) {
  const SequenceLimits& limits = op.sequences.limits;
  const bool valid = valid_queries(op.out, op.q, op.sinks, op.heads) &&
                     is(op.k, op.q.dtype, op.q.rows, op.heads.kv_cols()) && alike(op.k, op.v) &&
                     valid_segments(op.sequences, op.q, op.lookahead) &&
                     is_dense(op.lse, DType::f32, op.q.rows, op.heads.query);
  const int64_t scores = kCpuQueryBlock * limits.length;
  return {valid, target.is_gpu() ? scheduler_bytes(limits, op.heads) : target.processors * scores * kFloat,
          forward_cost(op.q, limits, op.heads)};
}

OpInfo op_info(const AttentionBackward& op, const Target& target) {
  const Attention& forward = op.forward;
  const OpInfo info = op_info(forward, target);
  const bool valid =
      info.valid && alike(op.d_out, forward.out) && alike(op.d_q, forward.q) && alike(op.d_k, forward.k) &&
      alike(op.d_v, forward.v) && (!op.d_sinks || alike(op.d_sinks, forward.sinks)) &&
      (!op.rope || op_info(rope_alone(*op.rope, op.d_q, op.d_q, true), target).valid) &&
      (!op.norm_rope || (!op.rope && op.norm_rope->d_out.data == op.d_q.data && op_info(*op.norm_rope, target).valid));
  const int64_t cpu_keys = 2 * forward.sequences.limits.rows * forward.heads.kv_cols() * kFloat;
  return {valid,
          target.is_gpu() ? gpu_backward_workspace(forward, target) : 2 * info.workspace + cpu_keys,
          {.bytes = 3 * info.cost.bytes + (op.norm_rope ? 2 * op.norm_rope->d_out.bytes() : 0),
           .flops = 3 * info.cost.flops,
           .dtype = info.cost.dtype}};
}

OpInfo op_info(const PagedPrefill& op, const Target& target) {
  const SequenceLimits& limits = op.sequences.limits;
  const bool valid = valid_queries(op.out, op.q, op.sinks, op.heads) && op.heads.is_cache(op.cache, op.q.dtype) &&
                     valid_segments(op.sequences, op.q, op.lookahead) && !op.sequences.parents &&
                     indexes(op.positions, op.q.rows) && indexes(op.page_starts, op.sequences.count());
  const int64_t floats = kCpuQueryBlock * limits.length + kCpuKeyBlock * op.heads.dim;
  return {valid, target.is_gpu() ? scheduler_bytes(limits, op.heads) : target.processors * floats * kFloat,
          forward_cost(op.q, limits, op.heads)};
}

OpInfo op_info(const PagedAttention& op, const Target& target) {
  const Heads& heads = op.heads;
  const bool valid =
      valid_queries(op.out, op.q, op.sinks, heads) && heads.is_cache(op.cache, op.q.dtype) &&
      indexes(op.positions, op.q.rows) && indexes(op.page_starts, op.q.rows) &&
      (!op.shared || (is_dense(op.shared, DType::i32, op.q.rows, kWords<SharedPrefix>) && heads.window == 0)) &&
      (!op.rope || (op_info(*op.rope, target).valid && op.rope->rope.out.data == op.q.data));
  if (!target.is_gpu())
    return {valid, round_up(op.max_length, kPageTokens) * target.processors * heads.group() * kFloat, kLaunchOnly};
  // A partial result is a vector, its maximum and its sum. The bound grows with the rows, and holds with or without
  // `shared`, so that the largest step's covers all.
  const DecodeTiles tiles(target, op);
  const int64_t of_splits = tiles.split_partials;
  const int64_t of_prefix = heads.window > 0 ? 0 : std::max(of_splits * tiles.prefix_rows, op.q.rows * heads.query);
  return {valid, (of_splits + of_prefix) * (heads.dim + 4) * kFloat, kLaunchOnly};
}

}  // namespace onefit
