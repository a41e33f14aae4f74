#include "ops/workspace.h"

#include <algorithm>

namespace onefit {
namespace {

constexpr int64_t kFloat = sizeof(float);

/// A bound on cuDNN's fixed needs and on the offset tables that we build for it.
int64_t cudnn_tables(const SequenceLimits& limits) { return kMiB + 2 * kKiB * limits.sequences; }

template <class Other>
int64_t on_cpu(const Other& /*op*/) {
  return 0;
}
int64_t on_cpu(const MatMul& op) { return op.b.dtype == DType::f32 ? 0 : kCpuPanelCols * kCpuPanelDepth * kFloat; }
template <class Next>
int64_t on_cpu(const Chain<Next>& op) {
  return on_cpu(op.product);
}
int64_t on_cpu(const FusedLinear& op) { return op.in.cols * kFloat; }
int64_t on_cpu(const Attention& op) { return kCpuQueryBlock * op.sequences.limits.length * kFloat; }
int64_t on_cpu(const AttentionBackward& op) { return 2 * on_cpu(op.forward); }
int64_t on_cpu(const PagedAttention& op) { return op.heads.group() * round_up(op.max_length, kPageTokens) * kFloat; }
int64_t on_cpu(const Sample& op) { return op.logits.cols * kFloat; }

/// What the threads have in common, after their own parts.
template <class Other>
int64_t shared_on_cpu(const Other& /*op*/) {
  return 0;
}
int64_t shared_on_cpu(const FusedLinear& op) {
  return kFusedRows * (op.in.cols + op.down.rows + op.weight.rows) * kFloat;
}

template <class Other>
int64_t on_gpu(const Other& /*op*/, const Target& /*target*/) {
  return 0;
}

int64_t on_gpu(const MatMul& /*op*/, const Target& target) { return target.sm >= 90 ? 32 * kMiB : 4 * kMiB; }
template <class Next>
int64_t on_gpu(const Chain<Next>& op, const Target& target) {
  return on_gpu(op.product, target);
}
int64_t on_gpu(const FusedLinear& op, const Target& target) {
  if (op.packed.empty()) return op.in.rows * kRankSplits * op.down.rows * size_of(op.in.dtype);
  const int64_t parts = target.processors + ceil_div(op.weight.rows, kPackedBand);
  return kFusedPackedRows * (op.down.rows + op.in.cols) * size_of(op.in.dtype) +
         parts * kPackedPassRows * kPackedBand * kFloat;
}
int64_t on_gpu(const Attention& op, const Target& /*target*/) { return cudnn_tables(op.sequences.limits); }

int64_t on_gpu(const AttentionBackward& op, const Target& target) {
  const Heads& heads = op.forward.heads;
  const SequenceLimits& limits = op.forward.sequences.limits;
  const CudnnLayout layout = cudnn_layout(target, op.d_q.dtype, heads);
  if (layout == CudnnLayout::none) return limits.query_rows * heads.query * kFloat;
  // cuDNN keeps a sum for each query and head and dQ in fp32; with grouped heads, also dK and dV for each query head.
  const int64_t padded_rows = padded_group(limits) * round_up(limits.length, 128);
  const int64_t queries = layout == CudnnLayout::packed ? limits.query_rows : std::max(padded_rows, limits.query_rows);
  const int64_t keys = layout == CudnnLayout::packed ? limits.key_rows : padded_rows;
  const int64_t theirs =
      queries * (op.d_q.stride + heads.query) + (heads.group() > 1 ? 2 * keys * heads.query_cols() : 0);
  // Ours keeps dQ and two sums for whole runs of queries, and eight words for each block of keys.
  const int64_t ours = (queries + kQueryRun * limits.sequences) * heads.query * (heads.dim + 2) + 8 * keys / kBlockKeys;
  return std::max(theirs, has_own_attention(target, op.forward) ? ours : 0) * kFloat + cudnn_tables(limits);
}

int64_t on_gpu(const PagedAttention& op, const Target& target) {
  // Rows times splits never passes this, whatever the batch. Each part is a vector, its maximum and its sum.
  return 4 * int64_t{target.processors} * op.heads.group() * (op.heads.dim + 2) * kFloat;
}

int64_t on_gpu(const QuantizeScales& /*op*/, const Target& /*target*/) { return kSumParts * int64_t{sizeof(double)}; }
int64_t on_gpu(const SumSquares& /*op*/, const Target& /*target*/) { return kSumParts * kFloat; }
int64_t on_gpu(const Sample& op, const Target& /*target*/) { return op.logits.rows * (kSampleSplits + 1) * 8; }

}  // namespace

int64_t workspace_bytes(const Op& op, const Target& target) {
  return std::visit(
      [&target](const auto& arguments) {
        if (target.is_gpu()) return on_gpu(arguments, target);
        return on_cpu(arguments) * target.processors + shared_on_cpu(arguments);
      },
      op);
}

bool can_fuse(const Target& target, const FusedLinear& op) {
  if (!op.weight) {
    int64_t rows = 0;
    for (const Packed& slice : op.packed) rows += slice.codes ? slice.rows : 0;
    if (rows != op.weight.rows) return false;
    if (!target.is_gpu()) return op.in.rows <= kFusedRows;
    const auto in_tiles = [](const Packed& slice) { return slice.rows % 16 == 0 && slice.block >= 64; };
    return target.has_bf16() && op.in.dtype == DType::bf16 && op.in.rows <= kFusedPackedRows && op.in.cols % 64 == 0 &&
           op.packed.size() <= FusedLinear::kMostSlices && std::ranges::all_of(op.packed, in_tiles);
  }
  return target.has_bf16() && op.in.dtype == DType::bf16 && op.weight.dtype == DType::bf16 &&
         op.in.rows <= kFusedRows && op.in.cols % 64 == 0 && op.weight.rows % 16 == 0;
}

CudnnLayout cudnn_layout(const Target& target, DType dtype, const Heads& heads) {
  const bool packed = target.sm / 10 == 9 || target.sm / 10 == 10;
  const bool takes_size = (heads.dim % 16 == 0 && heads.dim <= 128) || (heads.dim == 256 && target.sm == 90);
  if (!target.has_bf16() || dtype != DType::bf16 || !takes_size || heads.score_cap > 0) return CudnnLayout::none;
  return packed ? CudnnLayout::packed : CudnnLayout::padded;
}

bool has_own_attention(const Target& target, const Attention& op) {
  const Heads& heads = op.heads;
  return target.sm == 90 && op.q.dtype == DType::bf16 && heads.dim == 64 && heads.score_cap == 0 &&
         (heads.window == 0 || heads.window >= op.sequences.limits.length);
}

int64_t padded_group(const SequenceLimits& limits) {
  return std::clamp<int64_t>(2 * limits.query_rows / limits.length, 1, limits.sequences);
}

int64_t attention_stats_size(const Target& target, DType dtype, const Heads& heads, const SequenceLimits& limits) {
  if (cudnn_layout(target, dtype, heads) != CudnnLayout::padded) return limits.query_rows * heads.query;
  return std::max(round_up(limits.sequences, padded_group(limits)) * limits.length, limits.query_rows) * heads.query;
}

int64_t paged_splits(const Target& target, const PagedAttention& op) {
  return std::clamp<int64_t>(4 * int64_t{target.processors} / (op.q.rows * op.heads.kv), 1, 32);
}

}  // namespace onefit
