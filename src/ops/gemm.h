// GEMM, and the fused linear module of decoding.
#pragma once

#include <variant>
#include <vector>

#include "ops/bnb4.h"
#include "ops/formulas.h"
#include "ops/fp8.h"
#include "ops/int4.h"
#include "ops/op_info.h"

namespace onefit {

/// Which operand of a GEMM is transposed.
enum class Form : uint8_t { nt, nn, tn };

/// out = scale * a · b + addend + bias. `addend` may be `out`. On a GPU `a` and `b` share a dtype and `out` has that
/// or fp32; on the CPU all is fp32 but `b`.
struct MatMul {
  Tensor out;  ///< [M, N]
  Tensor a;    ///< [M, K], or [K, M] in `tn`
  Tensor b;    ///< [N, K] in `nt`, otherwise [K, N]
  Form form = Form::nt;
  Tensor addend{};  ///< [M, N], optional
  Tensor bias{};    ///< [1, N], optional
  float scale = 1;
  bool b_is_ready = false;  ///< The op before this one does not write `b`, which may then be read while that one runs.
  bool batch_invariant = false;  ///< No split-K, so a row's result is the same whatever M is.

  int64_t k() const { return form == Form::tn ? a.rows : a.cols; }
};

/// Where LoRA's ranks are those of several adapters side by side, `width` for each: the adapter of each row, or -1.
struct RowAdapters {
  Tensor slots;  ///< i32 [rows, 1]
  int64_t width = 0;
};

/// Zeroes in each row the ranks of all adapters but its own.
struct KeepRanks {
  Tensor ranks;  ///< [rows, adapters x width]
  RowAdapters adapters;
};

/// A quantised matrix that a `FusedLinear` may read as it is.
using QuantizedMatrix = std::variant<Bnb4Matrix, Int4Matrix, Fp8Matrix>;

inline int64_t rows_of(const QuantizedMatrix& matrix) {
  return std::visit([](const auto& own) { return own.rows; }, matrix);
}

/// A whole linear module in one pass over its weights, for the few rows of decoding, where launches cost as much as
/// bytes. See `can_fuse`. All are in the compute dtype, and all but `out`, `in` and `weight` are optional:
///
///   x = RMSNorm(in);  y = x · weightᵀ + (x · lora_aᵀ) · lora_bᵀ + bias
///   out = y + addend, or f(gate) * up of y's halves.
struct FusedLinear {
  Tensor out;            ///< [M, N], or [M, N / 2] if gated
  Tensor in;             ///< [M, K]
  Tensor weight;         ///< [N, K]
  Tensor bias{};         ///< [1, N]
  Tensor addend{};       ///< [M, N]
  Tensor lora_a{};       ///< [rank, K]
  Tensor lora_b{};       ///< [N, rank]
  Tensor norm_weight{};  ///< [1, K]
  float epsilon = 0;
  /// Up to `kMaxSlices` matrices that are stacked in the place of `weight`, which then has a shape but no data.
  /// Their codebooks, if they have any, have the same entries.
  std::vector<QuantizedMatrix> quantized{};
  RowAdapters adapters{};                  ///< For a `KeepRanks` of x · lora_aᵀ.
  float gain_offset = 0;                   ///< Added to each weight of the norm: zero or one.
  Activation function = Activation::silu;  ///< f. See `has_fused_glu`.
  /// fp32 [M, N], in the place of `addend`: y is added to it, and `out` is that sum, rounded.
  Tensor unrounded{};

  static constexpr int kMaxSlices = 4;
  bool gated() const { return weight.rows == 2 * out.cols; }
};

/// Whether GEMM kernels can apply it to a gate: SwiGLU and GeGLU.
constexpr bool has_fused_glu(Activation function) {
  return function == Activation::silu || function == Activation::gelu_tanh;
}

OpInfo op_info(const MatMul& op, const Target& target);
OpInfo op_info(const KeepRanks& op, const Target& target);
OpInfo op_info(const FusedLinear& op, const Target& target);

/// A CPU thread converts this much of a 16-bit operand to fp32 at a time.
constexpr int64_t kCpuPanelCols = 512;
constexpr int64_t kCpuPanelK = 384;

/// The most rows of a `FusedLinear` on every GPU. Hopper takes more: see `fits_sm90a_decoding`.
constexpr int64_t kFusedRows = 8;

/// The same for quantised weights, which cuBLASLt could take only after they are dequantised.
constexpr int64_t kFusedQuantizedRows = 128;

/// Such a GEMM goes this many input rows at a time, a block accumulates a band of this many weight rows, and it takes
/// K in these steps.
constexpr int64_t kQuantizedPassRows = 64;
constexpr int64_t kQuantizedBand = 256;
constexpr int64_t kQuantizedStepK = 256;

/// The most splits of K for LoRA's A matrix in decoding.
constexpr int64_t kRankSplits = 8;

}  // namespace onefit
