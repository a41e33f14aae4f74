// The experts of a mixture of experts: permutation, grouped GEMMs, activation and combination, as one op each way.
//
// They work on tokens x k rows, sorted by expert on the device. No size depends on the routing, and no token is
// dropped.
#pragma once

#include "ops/gemm.h"
#include "ops/routing.h"

namespace onefit {

/// What `values` and `scales` of `ExpertMatrices` hold. A number is its code's value times its block's scale.
enum class ExpertFormat : uint8_t {
  dense,  ///< A floating dtype, and no scales. On a GPU it is the compute dtype.
  fp8,    ///< e4m3 codes and fp32 scales, as in `Fp8Matrix`.
  bnb4,   ///< u8 codes and fp32 or u8 scales, as in `Bnb4Matrix`. Blocks run on from one row into the next.
  int4,   ///< i32 words of codes, and i32 scales with zero points, as in `Int4Matrix` with its columns in order.
  mxfp4,  ///< u8 pairs of E2M1 codes, the even column in the low half, and a u8 exponent for 32 columns.
};

/// The rest of a `Bnb4Matrix` of [experts x rows, cols]. It stays on the device.
struct ExpertCodebooks {
  Tensor codebook{};
  Tensor nested_codebook{};
  Tensor nested_scales{};
  Tensor offset{};
};

/// Copies on the device of some of the experts that lie in host memory. See `CacheExperts`.
struct CachedExperts {
  Tensor values{};  ///< [slots, as in the matrices]
  Tensor scales{};  ///< [slots, as in the matrices]
};

/// One [rows, cols] matrix for each expert, in the device's memory or in mapped host memory. **Each row of `values`
/// and `scales` is one expert's,** laid out row-major as the format has it, and their strides are free.
struct ExpertMatrices {
  int64_t rows = 0;
  int64_t cols = 0;
  Tensor values;  ///< [experts, rows x cols], or fewer columns where an element holds several codes
  ExpertFormat format = ExpertFormat::dense;
  Tensor scales{};  ///< [experts, blocks]
  int block_rows = 1;
  int block_cols = 0;
  ExpertCodebooks codebooks{};
  CachedExperts cached{};

  int64_t experts() const { return values.rows; }
};

/// y += (x · Aᵀ) · B, with each expert's own A and B. B is transposed from PEFT's, and scaled. The rank is a multiple
/// of 8. With `Experts::adapters` it is that of all slots side by side.
struct ExpertLora {
  Tensor a{};  ///< [experts x rank, inputs], contiguous
  Tensor b{};  ///< [experts x rank, outputs], contiguous
};

struct ExpertLinear {
  ExpertMatrices weight;
  Tensor bias{};  ///< [experts, outputs], optional
  ExpertLora lora{};

  int64_t rank() const { return lora.a.rows / weight.experts(); }
};

enum class ExpertActivation : uint8_t {
  swiglu,
  geglu,  ///< With tanh.
  /// gpt-oss's: (u + 1) g sigmoid(1.702 g), with g at most `limit` and u within ± `limit`. Its outputs are interleaved:
  /// the gates are the even ones.
  clamped_swiglu,
};

struct ExpertGlu {
  ExpertActivation function = ExpertActivation::swiglu;
  float limit = 7;
};

/// out = addend + the sum over a token's choices of weight * down(glu(gate_up(in))), each with that expert's matrices.
/// It serves training, prefill and decoding, also in a CUDA graph, and reads only the experts that are chosen.
struct Experts {
  /// [tokens, hidden], in the compute dtype or fp32. It may be `addend`. Without it only `saved` is computed.
  Tensor out;
  Tensor in;             ///< [tokens, hidden]
  Tensor choices;        ///< i32 [tokens, k], contiguous. A token's experts differ.
  Tensor weights;        ///< fp32 [tokens, k], contiguous
  ExpertLinear gate_up;  ///< [2 x width, hidden], the gate's rows first unless they are interleaved
  ExpertLinear down;     ///< [hidden, width]
  ExpertGlu glu{};
  Tensor addend{};    ///< Like `out`, optional
  Tensor saved{};     ///< [tokens, saved_cols()], contiguous, optional: for the backward pass, in an order of its own
  Tensor adapters{};  ///< i32 [tokens, 1], optional: each token's adapter slot, or -1
  int64_t adapter_slots = 1;
  Tensor cache_slots{};  ///< i32 [experts, 1], optional: where in `cached` each expert lies, or -1
  int64_t capacity = 0;  ///< The workspace is that of so many tokens, if there are fewer.
  int first_expert = 0;  ///< A shard has the experts from this one on. Choices of others count as zero.

  int64_t experts() const { return down.weight.experts(); }
  int64_t width() const { return down.weight.cols; }
  int64_t saved_cols() const { return choices.cols * (2 * width() + gate_up.rank()); }
};

/// Each is fp32 and contiguous, and absent if frozen. All are added to.
struct ExpertGradients {
  Tensor weight{};                 ///< [experts x outputs, inputs]
  Tensor bias{};                   ///< [experts, outputs]
  ExpertLora lora{};               ///< Both or neither.
  float lora_scale = 1;            ///< Multiplies B's, as the forward pass's B is its master times this.
  bool overwrites_weight = false;  ///< `weight` is set instead, also for experts that no token chose.
};

/// It reads `in`, `choices`, `weights` and `saved` of `forward`, and spoils `saved`. `out` and `addend` are not read.
/// It takes no adapter slots and no cache.
struct ExpertsBackward {
  Tensor d_in;       ///< [tokens, hidden], optional. It is written last, so it may be `d_out` or `forward.in`.
  Tensor d_weights;  ///< fp32 [tokens, k], contiguous
  Tensor d_out;      ///< [tokens, hidden]
  Experts forward;
  ExpertGradients gate_up{};
  ExpertGradients down{};
  bool adds_to_d_in = false;
};

/// Brings the chosen experts into a layer's cache on the device, in place of those used least recently. One that finds
/// no slot stays out, and `Experts` reads it where it lies. Both tables start with every byte 0xFF.
struct CacheExperts {
  Tensor cache_slots;  ///< i32 [experts, 1], as in `Experts`
  Tensor owners;       ///< i32 [slots, 2], contiguous: each slot's expert, and the calls since it was last chosen
  Tensor choices;      ///< i32 [tokens, k], contiguous
  ExpertMatrices gate_up;
  ExpertMatrices down;
  int first_expert = 0;
};

/// out = the rows from `first_row` on of all the experts' matrices, stacked. For merging, export and checks.
struct DequantizeExperts {
  Tensor out;  ///< [rows, in.cols], in a floating dtype
  ExpertMatrices in;
  int64_t first_row = 0;
};

OpInfo op_info(const Experts& op, const Target& target);
OpInfo op_info(const ExpertsBackward& op, const Target& target);
OpInfo op_info(const CacheExperts& op, const Target& target);
OpInfo op_info(const DequantizeExperts& op, const Target& target);

}  // namespace onefit
