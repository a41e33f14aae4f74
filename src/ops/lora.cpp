#include "ops/lora.h"

#include <algorithm>

#include "ops/kernel_selection.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

OpInfo op_info(const DropoutMatMul& op, const Target& target) {
  const OpInfo plain = op_info(MatMul{op.out, op.a, op.b, op.form, op.add ? op.out : Tensor{}}, target);
  int64_t ranks = 0;
  for (const MaskedRanks& run : op.runs) ranks += run.ranks;
  const bool valid = plain.valid && ranks == (op.form == Form::nt ? op.out : op.a).cols && op.a.dtype == op.b.dtype &&
                     op.out.dtype == (op.form == Form::tn ? DType::f32 : op.a.dtype) &&
                     indexes(op.row_keys, op.a.rows) && (!op.add || op.form == Form::nn);
  return {valid, kNoWorkspace, plain.cost};
}

OpInfo op_info(const LoraExpandBackward& op, const Target& /*target*/) {
  const auto is_within = [&op](const LoraBlock& block) {
    return block.d_b.dtype == DType::f32 && block.first_output + block.d_b.rows <= op.b.rows &&
           block.first_rank + block.d_b.cols <= op.b.cols;
  };
  const bool valid =
      is(op.d_ranks, DType::f32, op.d_out.rows, op.b.cols) && is(op.ranks, op.d_out.dtype, op.d_out.rows, op.b.cols) &&
      is(op.b, op.d_out.dtype, op.d_out.cols, op.ranks.cols) && std::ranges::all_of(op.blocks, is_within);
  return {valid, kNoWorkspace, {op.d_out.bytes() + op.b.bytes() + 2 * op.d_ranks.bytes()}};
}

bool can_fuse(const Target& target, const DropoutMatMul& op) {
  int64_t tiles = 0;
  for (const MaskedRanks& run : op.runs) {
    if (run.ranks % 8 != 0) return false;
    tiles += ceil_div(run.ranks, kRankTile);
  }
  const int64_t size_k = op.b.cols;
  return target.is_gpu() && is_half_precision(op.a.dtype) && tiles <= kMaxRankTiles && op.first_col % 8 == 0 &&
         in_packs(size_k, op.out, op.a, op.b);
}

bool can_fuse(const Target& target, const LoraExpandBackward& op) {
  // Each tile of ranks reads `d_out` again, if only from the L2 cache.
  const auto suits = [](const LoraBlock& block) {
    return block.d_b.cols <= 2 * kRankTile && block.d_b.cols % 8 == 0 && block.first_rank % 8 == 0 &&
           block.d_b.rows % 8 == 0 && block.first_output % 8 == 0;
  };
  return target.sm >= 80 && is_half_precision(op.d_out.dtype) && 2 * op.blocks.size() <= kMaxRankTiles &&
         in_packs(8, op.d_out, op.ranks) && std::ranges::all_of(op.blocks, suits);
}

}  // namespace onefit
