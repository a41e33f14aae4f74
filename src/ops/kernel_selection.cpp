#include "ops/kernel_selection.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ops/delta_net_workspace.h"

namespace onefit {
namespace {

/// GEMM kernels are chosen by the power of two above M, as cuBLASLt's algorithms are, so that the warm-up loads them
/// all.
int64_t rounded_rows(const MatMul& op) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(op.out.rows)));
}

bool is_plain(const MatMul& op, Form form) {
  return op.form == form && is_half_precision(op.out.dtype) && !op.addend && !op.bias && op.scale == 1;
}

/// For an epilogue that goes through `cols` columns, `tile_cols` to a tile. With few tiles, or a last wave that is
/// mostly idle, cuBLASLt's choice of tiles gains more than the fusion saves.
bool suits_sm90a_gemm(const MatMul& op, const Target& target, KernelBuild build, Form form, int64_t cols,
                      int64_t tile_cols = kSm90aTileCols) {
  if (!has_sm90a(target, build) || op.out.dtype != DType::bf16) return false;
  if (!is_plain(op, form) || !in_packs(cols, op.out, op.a, op.b)) return false;
  const int64_t tiles_m = rounded_rows(op) / kSm90aClusterRows;
  const int64_t whole_waves = round_up(tiles_m * ceil_div(cols, tile_cols), target.processors / 2);
  return tiles_m >= 4 && whole_waves * tile_cols <= 1.1 * tiles_m * cols;
}

EpilogueKernel fused_if(bool suits) { return suits ? EpilogueKernel::sm90a : EpilogueKernel::unfused; }

template <class Next>
bool is_fusable_glu(const Next& op) {
  return op.gated() && has_fused_glu(op.function) && op.scale == 1;
}

/// Whether the op only rotates, and rotates all of each head, by one axis.
bool rotates_whole_heads(const Rope& op) {
  return !op.cache && 2 * op.frequencies.cols == op.heads.dim && op.positions.cols == 1;
}

/// Up to heads of 128, the backward pass has no registers to spare for the slope of a score cap. Only that pass pads.
template <class AnyAttention>
AttentionKernel select_attention(const AnyAttention& op, const Target& target, KernelBuild build, bool is_aligned,
                                 bool is_backward = false) {
  const Heads& heads = op.heads;
  if (!has_flash_attention(op.q.dtype, heads) || !is_aligned || !in_packs(heads.dim, op.out, op.q))
    return AttentionKernel::generic;
  const bool takes_size = heads.dim == 256 || ((heads.dim == 64 || heads.dim == 128) && heads.score_cap == 0);
  const bool pads = is_backward && heads.dim > 64 && heads.dim <= 96 && heads.score_cap == 0;
  const bool suits = has_sm90a(target, build) && op.q.dtype == DType::bf16 && (pads || (takes_size && !op.lookahead));
  return suits ? AttentionKernel::sm90a : AttentionKernel::flash;
}

bool decodes_with_sm90a(const Target& target, const FusedLinear& op) {
  return target.sm == 90 && !target.lacks_sm90a && op.in.dtype == DType::bf16;
}

/// Whether a GPU's decoding kernels read the slice, in the same launch as the first.
bool is_decodable(const Fp8Matrix& slice, const QuantizedMatrix& first) {
  return std::holds_alternative<Fp8Matrix>(first) && suits_fp8_gemm(slice, std::get<Fp8Matrix>(first));
}

bool is_decodable(const Bnb4Matrix& slice, const QuantizedMatrix& first) {
  const auto* other = std::get_if<Bnb4Matrix>(&first);
  return other != nullptr && slice.block >= 64 && slice.block == other->block &&
         !slice.nested_scales == !other->nested_scales;
}

bool is_decodable(const Int4Matrix& slice, const QuantizedMatrix& first) {
  const auto* other = std::get_if<Int4Matrix>(&first);
  const bool has_regular_groups =
      slice.group >= slice.cols || (slice.group >= 32 && std::has_single_bit(static_cast<uint64_t>(slice.group)));
  return other != nullptr && has_regular_groups && slice.group == other->group && !slice.groups &&
         !slice.order == !other->order && slice.order_key == other->order_key;
}

}  // namespace

GemmKernel select_kernel(const MatMul& op, const Target& target, KernelBuild build) {
  if (has_sm90(target, build) && op.b_is_ready && !op.batch_invariant && is_plain(op, Form::nt) && op.out.rows <= 128 &&
      op.out.cols <= 64 && op.out.cols % 8 == 0 && op.k() % kDecodeTileK == 0 && in_packs(8, op.a, op.b)) {
    return GemmKernel::skinny;
  }
  const bool wide = rounded_rows(op) >= kSm90aBand * kSm90aClusterRows && op.out.cols >= 32 * op.k();
  return wide && suits_sm90a_gemm(op, target, build, Form::nt, op.out.cols) ? GemmKernel::sm90a : GemmKernel::cublaslt;
}

EpilogueKernel select_kernel(const GemmEpilogue<Activate>& op, const Target& target, KernelBuild build) {
  const Tensor& out = op.epilogue.out;
  // Half of a tile is the gate, and half is up.
  return fused_if(is_fusable_glu(op.epilogue) && in_packs(out.cols, out) &&
                  suits_sm90a_gemm(op.gemm, target, build, Form::nt, out.cols, kSm90aTileCols / 2));
}

EpilogueKernel select_kernel(const GemmEpilogue<ActivateBackward>& op, const Target& target, KernelBuild build) {
  const Tensor& in = op.epilogue.in;
  MatMul gemm = op.gemm;
  const Tensor addend = std::exchange(gemm.addend, {});
  return fused_if(is_fusable_glu(op.epilogue) && in_packs(in.cols, in, addend) &&
                  suits_sm90a_gemm(gemm, target, build, Form::nn, op.epilogue.d_out.cols));
}

EpilogueKernel select_kernel(const GemmEpilogue<Rope>& op, const Target& target, KernelBuild build) {
  const Rope& rope = op.epilogue;
  MatMul gemm = op.gemm;
  const Tensor bias = std::exchange(gemm.bias, {});
  return fused_if(rotates_whole_heads(rope) && (rope.heads.dim == 64 || rope.heads.dim == 128) && in_packs(8, bias) &&
                  suits_sm90a_gemm(gemm, target, build, Form::nt, rope.out.cols));
}

EpilogueKernel select_kernel(const GemmEpilogue<NormRope>& op, const Target& target, KernelBuild build) {
  const NormRope& norm = op.epilogue;
  const Rope& rope = norm.rope;
  const bool is_plain_qk_norm = norm.query_weight && norm.key_weight && !norm.norms_values &&
                                norm.temperature.beta == 0 && rope.out.cols == op.gemm.out.cols &&
                                norm.query_pitch() == rope.heads.dim;
  if (!is_plain_qk_norm || !in_packs(8, rope.out, norm.query_weight, norm.key_weight) || op.gemm.bias)
    return EpilogueKernel::unfused;
  return select_kernel(GemmEpilogue<Rope>{op.gemm, rope}, target, build);
}

bool can_fuse(const Target& target, const FusedLinear& op) {
  if (!op.weight) {
    int64_t rows = 0;
    for (const auto& slice : op.quantized) rows += rows_of(slice);
    if (rows != op.weight.rows || op.unrounded) return false;
    if (!target.is_gpu()) return op.in.rows <= kFusedRows;
    const auto in_tiles = [&op](const QuantizedMatrix& slice) {
      return rows_of(slice) % 16 == 0 &&
             std::visit([&op](const auto& own) { return is_decodable(own, op.quantized[0]); }, slice);
    };
    return is_half_precision(op.in.dtype) && op.in.rows <= kFusedQuantizedRows && op.in.cols % kDecodeTileK == 0 &&
           op.quantized.size() <= FusedLinear::kMaxSlices && std::ranges::all_of(op.quantized, in_tiles);
  }
  if (op.weight.dtype != op.in.dtype) return false;
  if (op.in.rows > kFusedRows || op.unrounded) return fits_sm90a_decoding(target, op);
  return target.is_gpu() && is_half_precision(op.in.dtype) && op.in.cols % kDecodeTileK == 0 &&
         op.weight.rows % 16 == 0;
}

bool fits_sm90a_decoding(const Target& target, const FusedLinear& op) {
  return decodes_with_sm90a(target, op) && op.in.rows <= kMaxDecodeRows && op.in.cols % kDecodeTileK == 0 &&
         op.weight.rows % 16 == 0 && op.lora_a.rows <= kMaxDecodeRanks;
}

DenseLinearKernel select_dense_kernel(const FusedLinear& op, const Target& target) {
  if (op.in.rows > kFusedRows || op.unrounded) return DenseLinearKernel::sm90a;
  return decodes_with_sm90a(target, op) ? DenseLinearKernel::gemv : DenseLinearKernel::portable;
}

DecodeTiling select_tiling(const FusedLinear& op, const Target& target) {
  const auto tiles_of = [&op](int groups) { return ceil_div(op.weight.rows, int64_t{64} * groups); };
  const bool adds = op.addend || op.unrounded;
  // Blocks should leave some room on the card for those of the next kernel, and have two steps each.
  const auto splits_of = [&](int groups) {
    int splits = adds ? 2 : 1;
    while (splits < kMaxDecodeSplits && 4 * splits * tiles_of(groups) <= 3 * target.processors &&
           4 * splits * kDecodeTileK <= op.in.cols) {
      splits *= 2;
    }
    return splits;
  };
  // A tall tile reads the inputs half as often.
  const int groups = 3 * tiles_of(2) * splits_of(2) >= 2 * target.processors ? 2 : 1;
  const int tokens = std::max(8, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(op.in.rows))));
  const int splits = splits_of(groups);
  // The block scheduler may fill half of the SMs twice and leave the others idle. So few SMs cannot sustain the
  // bandwidth, and long blocks are therefore halved along K.
  constexpr int64_t kLongK = 32 * kDecodeTileK;
  if (splits < kMaxDecodeSplits && splits * tiles_of(groups) <= target.processors && op.in.cols > splits * kLongK)
    return {tokens, groups, 2 * splits};
  // With a short K, short tiles do the same with no exchange of sums, which costs most for a full batch.
  const bool short_tiles_fill = tiles_of(1) > target.processors && tiles_of(1) <= 2 * target.processors;
  if (short_tiles_fill && !adds && op.in.cols <= kLongK && (splits == 1 || tokens == kMaxDecodeRows))
    return {tokens, 1, 1};
  return {tokens, groups, splits};
}

QuantizedKernel select_quantized_kernel(int64_t rows, DType dtype, const Target& target, KernelBuild build) {
  if (rows <= kGemvRows) return QuantizedKernel::gemv;
  return dtype == DType::bf16 && has_sm90a(target, build) ? QuantizedKernel::sm90a : QuantizedKernel::gemm;
}

bool multiplies_in_fp8(const Target& target, DType dtype) {
  return target.sm == 90 ? dtype == DType::bf16 : is_half_precision(dtype) && (target.sm == 89 || target.sm >= 120);
}

Fp8Kernel select_fp8_kernel(DType dtype, const Target& target, KernelBuild build) {
  if (!multiplies_in_fp8(target, dtype)) return Fp8Kernel::widening;
  return has_sm90a(target, build) ? Fp8Kernel::split : Fp8Kernel::mma;
}

Fp8Kernel select_kernel(const Fp8MatMul& op, const Target& target, KernelBuild build) {
  if (!has_sm90a(target, build) || op.gemm.a.dtype != DType::bf16) return Fp8Kernel::mma;
  const int64_t clusters = rounded_rows(op.gemm) / kSm90aClusterRows * ceil_div(op.gemm.out.cols, kSm90aTileCols);
  const bool fills_card = 2 * clusters >= target.processors * 2 / 3;
  return fills_card ? Fp8Kernel::persistent : Fp8Kernel::split;
}

bool fuses_epilogue(const Fp8MatMul& op, const Target& target, KernelBuild build) {
  if (!op.epilogue || op.gemm.addend || select_kernel(op, target, build) != Fp8Kernel::persistent) return false;
  if (const auto* glu = std::get_if<Activate>(&*op.epilogue))
    return is_fusable_glu(*glu) && glu->out.cols % kDecodeTileK == 0 && in_packs(8, glu->out);
  if (const auto* glu = std::get_if<ActivateBackward>(&*op.epilogue))
    return is_fusable_glu(*glu) && in_packs(8, glu->in);
  const Rope& rope = std::get<Rope>(*op.epilogue);
  return rotates_whole_heads(rope) && (rope.heads.dim == 64 || rope.heads.dim == 128);
}

bool has_flash_attention(DType dtype, const Heads& heads) { return size_of(dtype) == 2 && heads.dim % 8 == 0; }

AttentionKernel select_kernel(const Attention& op, const Target& target, KernelBuild build) {
  return select_attention(op, target, build, in_packs(op.heads.dim, op.k, op.v));
}

AttentionKernel select_kernel(const AttentionBackward& op, const Target& target, KernelBuild build) {
  const Attention& forward = op.forward;
  return select_attention(forward, target, build,
                          in_packs(forward.heads.dim, forward.k, forward.v, op.d_q, op.d_k, op.d_v, op.d_out), true);
}

AttentionKernel select_kernel(const PagedPrefill& op, const Target& target, KernelBuild build) {
  return select_attention(op, target, build, in_packs(op.heads.dim, op.cache));
}

AttentionKernel select_kernel(const PagedAttention& op) {
  const bool suits = has_flash_attention(op.q.dtype, op.heads) && in_packs(op.heads.dim, op.out, op.q, op.cache);
  return suits ? AttentionKernel::flash : AttentionKernel::generic;
}

bool has_fast_delta_net(DType dtype, const DeltaHeads& heads) {
  using Chunked = ChunkedDeltaWorkspace;
  // An odd number of value heads leaves the projected rows unaligned.
  return size_of(dtype) == 2 && heads.key_dim == Chunked::kDim && heads.value_dim == Chunked::kDim &&
         heads.taps == Chunked::kTaps && heads.value % 2 == 0;
}

DeltaNetKernel select_kernel(const GatedDeltaNet& op, const Target& target) {
  if (!target.is_gpu() || !has_fast_delta_net(op.in.dtype, op.heads)) return DeltaNetKernel::generic;
  return op.sequences.starts ? DeltaNetKernel::chunked : DeltaNetKernel::step;
}

LogprobKernel select_kernel(const ScoreLogits& op, const Target& target, KernelBuild build) {
  const int64_t each = logits_per_block(op);
  const bool suits = has_sm90(target, build) && op.weights && op.logits.dtype == DType::bf16 &&
                     in_packs(op.logits.cols, op.logits) && each >= 2 * kKiB && each <= 32 * kKiB;
  return suits ? LogprobKernel::cluster : LogprobKernel::block;
}

}  // namespace onefit
