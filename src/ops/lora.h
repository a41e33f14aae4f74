// LoRA's thin GEMMs in training, which take as long as the reading of the activations. See `can_fuse`.
#pragma once

#include <vector>

#include "ops/gemm.h"

namespace onefit {

/// Consecutive ranks that see the input through one mask, which is that of a `Dropout` with this key.
struct MaskedRanks {
  int64_t ranks = 0;
  uint64_t key = 0;
};

/// A GEMM with LoRA's dropout inside it. With R the ranks of all `runs`, and D the dropout of each rank's run:
///
///   nt:  out [rows, R] = D(a [rows, K]) · b [R, K]ᵀ
///   tn:  fp32 out [R, K] += a [rows, R]ᵀ · D(b [rows, K])
///   nn:  out [rows, K] = the sum over the runs of D(a [rows, R] · b [R, K]), or += with `add`
struct DropoutMatMul {
  Tensor out;
  Tensor a;
  Tensor b;
  Form form = Form::nt;
  std::vector<MaskedRanks> runs;
  Tensor row_keys;  ///< i32 [rows, 1]
  float rate = 0;
  int64_t first_col = 0;  ///< Where K starts in a wider matrix.
  bool add = false;
};

/// One of the blocks on the diagonal of B.
struct LoraBlock {
  Tensor d_b;  ///< fp32 [its outputs, its ranks]; added to
  int64_t first_output = 0;
  int64_t first_rank = 0;
  float scale = 1;
};

/// The backward pass of y = ranks · bᵀ, in one pass over `d_out`: d_ranks += d_out · b, and for each block
/// d_b += scale * d_outᵀ · ranks.
struct LoraExpandBackward {
  Tensor d_ranks;  ///< fp32 [rows, R]
  Tensor d_out;    ///< [rows, N]
  Tensor ranks;    ///< [rows, R]
  Tensor b;        ///< [N, R], which is zero outside the blocks
  std::vector<LoraBlock> blocks;
};

OpInfo op_info(const DropoutMatMul& op, const Target& target);
OpInfo op_info(const LoraExpandBackward& op, const Target& target);

/// A GPU's kernels take the ranks of a run or a block in tiles of so many, and so many tiles in all.
constexpr int kRankTile = 16;
constexpr int kMaxRankTiles = 24;

/// Whether the op beats its parts on this target. A GPU runs no others.
bool can_fuse(const Target& target, const DropoutMatMul& op);
bool can_fuse(const Target& target, const LoraExpandBackward& op);

}  // namespace onefit
