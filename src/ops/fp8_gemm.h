// GEMMs on FP8 weights, and what they keep in their workspace.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "memory/arena.h"
#include "ops/epilogue.h"
#include "ops/fp8.h"

namespace onefit {

/// A `MatMul` of the form `nt` or `nn` whose `b` is in FP8, with LoRA's product, and then the op that reads its output.
///
/// `a` is rounded to FP8 as well, with a scale for each row and `kFp8Block` columns, and the sum over each such group
/// is added in fp32. In `nn` the weights' row scales run along K, so `a` is multiplied by them before it is rounded.
struct Fp8MatMul {
  MatMul gemm;                     ///< Its `b` is only a shape, and its scale is one.
  std::vector<Fp8Matrix> weights;  ///< Stacked, they are `b`. See `suits_fp8_gemm`.
  Tensor ranks{};                  ///< [M, rank], optional: out += ranks · lora, without rounding to FP8
  Tensor lora{};                   ///< [N, rank] in `nt`, and [rank, N] in `nn`
  std::optional<std::variant<Activate, ActivateBackward, Rope>> epilogue{};
  bool keeps_output = false;  ///< As in `GemmEpilogue`.
};

/// Whether GEMM kernels can read this slice, in a stack that starts with `first`.
bool suits_fp8_gemm(const Fp8Matrix& slice, const Fp8Matrix& first);

/// None unless the op's weights are in FP8.
std::vector<Fp8Matrix> fp8_slices(const FusedLinear& op);

/// A thread block of a GEMM that may split K has so many weight rows, and at most so many input rows.
constexpr int kFp8Tile = 128;

/// A thread block that quantises inputs has a warp for each group of columns, and at most so many, so that it
/// fits on an SM beside a block of the GEMM.
constexpr int kFp8BlockGroups = 8;

/// A GPU's workspace for one of the two ops. What the op does not need is absent.
struct Fp8Workspace {
  Tensor codes;              ///< e4m3 [M, K rounded up to whole groups]: the input
  Tensor scales;             ///< fp32 [groups, M rounded up to whole tiles]
  Tensor partials;           ///< fp32 [thread blocks, a tile], where K is split without clusters
  Fp8Matrix transposed{};    ///< `nn`: the weights. It has no scales if theirs are by row.
  Tensor transposed_lora{};  ///< `nn`: [N, rank]
  Tensor normed{};           ///< [M, K], where the norm runs by itself
  Tensor ranks{};            ///< [M, splits x rank]: x · lora_aᵀ, over each quantising block's columns
  Tensor squares{};          ///< fp32 [M, splits]: likewise, the sums of the input's squares

  Fp8Workspace(const Fp8MatMul& op, const Target& target, Arena& arena);
  Fp8Workspace(const FusedLinear& op, const Target& target, Arena& arena);

  template <class AnyOp>
  static int64_t bytes(const AnyOp& op, const Target& target) {
    Arena imagined = Arena::imagined();
    const Fp8Workspace workspace(op, target, imagined);
    return imagined.top();
  }

 private:
  Fp8Workspace(const Tensor& in, int64_t outputs, const Target& target, Arena& arena);
};

/// Into how many parts a GEMM with few tiles splits K, to keep every SM busy.
int64_t fp8_splits(int64_t tiles, int64_t size_k, const Target& target);

OpInfo op_info(const Fp8MatMul& op, const Target& target);

}  // namespace onefit
