// The one place that says which kernel runs an op on a GPU. The CUDA back end dispatches on these functions, and they
// need no device, so tests and the plan can ask them too. An op that is not named here has one kernel.
#pragma once

#include "ops/attention.h"
#include "ops/delta_net.h"
#include "ops/epilogue.h"
#include "ops/fp8_gemm.h"
#include "ops/gemm.h"
#include "ops/logits.h"

namespace onefit {

/// What the kernels that a card runs were compiled for. The defaults are those of the default build on Hopper; a card
/// older than Hopper ignores both.
struct KernelBuild {
  int capability = 90;  ///< Times ten. From 9.0 on there are clusters, mbarriers and programmatic dependent launch.
  bool sm90a = true;    ///< wgmma, which only Hopper has.
};

inline bool has_sm90(const Target& target, KernelBuild build) { return target.sm >= 90 && build.capability >= 90; }
inline bool has_sm90a(const Target& target, KernelBuild build) { return target.sm == 90 && build.sm90a; }

/// The shared memory that a thread block may have on every card that runs kernels compiled for `capability`. Those for
/// 8.0 also run on 8.6 and 8.9.
constexpr int64_t shared_memory_limit(int capability) {
  return (capability < 80 ? 64 : capability == 90 || capability / 10 == 10 ? 227 : 99) * kKiB;
}

/// Whether every row of these tensors, and runs of `width` columns in it, can be read as aligned packs of 8.
template <class... Tensors>
bool in_packs(int64_t width, const Tensors&... tensors) {
  return width % 8 == 0 && ((reinterpret_cast<uintptr_t>(tensors.data) % 16 == 0 && tensors.stride % 8 == 0) && ...);
}

// GEMM.

enum class GemmKernel : uint8_t {
  cublaslt,
  skinny,  ///< Split K, for small M and N, such as LoRA's A matrix in decoding.
  sm90a,   ///< The persistent wgmma kernel, for large M and an N as wide as the head's.
};

enum class EpilogueKernel : uint8_t {
  unfused,  ///< The GEMM, and then the epilogue, each as an op of its own.
  sm90a,
};

/// For four-bit weights of every format.
enum class QuantizedKernel : uint8_t {
  gemv,   ///< A block takes its rows of the weights whole.
  gemm,   ///< Stream-K, with `mma`.
  sm90a,  ///< Stream-K, with wgmma, in bf16.
};

/// The sm_90a GEMM: the rows of a cluster's tile, its columns, and the tiles of M that share a pass over `b`.
constexpr int kSm90aClusterRows = 256;
constexpr int kSm90aTileCols = 256;
constexpr int kSm90aBand = 8;

/// The decoding GEMMs take a K that is a multiple of this.
constexpr int kDecodeTileK = 64;
constexpr int kGemvRows = 16;

GemmKernel select_kernel(const MatMul& op, const Target& target, KernelBuild build = {});
EpilogueKernel select_kernel(const GemmEpilogue<Activate>& op, const Target& target, KernelBuild build = {});
EpilogueKernel select_kernel(const GemmEpilogue<ActivateBackward>& op, const Target& target, KernelBuild build = {});
EpilogueKernel select_kernel(const GemmEpilogue<Rope>& op, const Target& target, KernelBuild build = {});
EpilogueKernel select_kernel(const GemmEpilogue<NormRope>& op, const Target& target, KernelBuild build = {});

/// Whether the op beats its parts on this target, which may be the CPU. A GPU runs no other `FusedLinear`.
bool can_fuse(const Target& target, const FusedLinear& op);

/// Whether Hopper's kernel for decoding takes a dense module of this shape.
bool fits_sm90a_decoding(const Target& target, const FusedLinear& op);

enum class DenseLinearKernel : uint8_t {
  portable,  ///< With `mma`, for up to `kFusedRows`.
  gemv,      ///< The same on Hopper, with TMA.
  sm90a,     ///< With wgmma, for more.
};

/// For an op with dense weights that `can_fuse`.
DenseLinearKernel select_dense_kernel(const FusedLinear& op, const Target& target);

/// How Hopper's kernel divides the work. A cluster has one tile, and its blocks split K.
struct DecodeTiling {
  int tokens;  ///< Of a tile: 8, 16, 32 or 64.
  int groups;  ///< Warpgroups, each for 64 rows of the tile's weights: one or two.
  int splits;  ///< A power of two, and more than one with an addend.
};

constexpr int kMaxDecodeRows = 64;  // With more, cuBLASLt and small kernels around it are faster.
constexpr int kMaxDecodeSplits = 8;
constexpr int kMaxDecodeRanks = 64;

DecodeTiling select_tiling(const FusedLinear& op, const Target& target);

/// For a pass of a `FusedLinear` with quantised weights over so many rows, at most `kQuantizedPassRows`.
QuantizedKernel select_quantized_kernel(int64_t rows, DType dtype, const Target& target, KernelBuild build = {});

// GEMMs on FP8 weights.

enum class Fp8Kernel : uint8_t {
  widening,    ///< Decoding where the input is not rounded to FP8: `mma` on codes that are widened to 16 bits.
  mma,         ///< `mma` in FP8.
  split,       ///< wgmma, for few tiles, whose K a cluster splits.
  persistent,  ///< wgmma, for many.
};

/// Whether a model's GEMMs round their inputs to FP8 on this target. Where its fastest FP8 instructions are none that
/// these kernels have, dequantising for cuBLASLt is faster.
bool multiplies_in_fp8(const Target& target, DType dtype);

/// For a `FusedLinear`.
Fp8Kernel select_fp8_kernel(DType dtype, const Target& target, KernelBuild build = {});
Fp8Kernel select_kernel(const Fp8MatMul& op, const Target& target, KernelBuild build = {});
bool fuses_epilogue(const Fp8MatMul& op, const Target& target, KernelBuild build = {});

// Attention.

enum class AttentionKernel : uint8_t {
  generic,  ///< A warp for each query: any dtype and head size, and far slower.
  flash,    ///< On tensor cores, for every card.
  sm90a,    ///< With wgmma, for heads of 64, 128 and 256 in bf16.
};

/// Whether attention has a kernel on tensor cores, in training, prefill and decoding alike.
bool has_flash_attention(DType dtype, const Heads& heads);

AttentionKernel select_kernel(const Attention& op, const Target& target, KernelBuild build = {});
AttentionKernel select_kernel(const AttentionBackward& op, const Target& target, KernelBuild build = {});
AttentionKernel select_kernel(const PagedPrefill& op, const Target& target, KernelBuild build = {});
AttentionKernel select_kernel(const PagedAttention& op);

// Gated DeltaNet.

enum class DeltaNetKernel : uint8_t {
  generic,  ///< Token by token: any dtype and head size, and far slower. The CPU has only this.
  chunked,  ///< On tensor cores, for training and prefill.
  step,     ///< One launch, for decoding.
};

/// Whether a GPU has the last two for such a layer.
bool has_fast_delta_net(DType dtype, const DeltaHeads& heads);

/// The backward pass takes the kernel of its forward op.
DeltaNetKernel select_kernel(const GatedDeltaNet& op, const Target& target);

// Log-probabilities.

enum class LogprobKernel : uint8_t {
  block,    ///< A block for each row, which it reads again for the gradient.
  cluster,  ///< A cluster for each row, which it reads once, into shared memory.
};

/// The blocks of such a cluster: the most that is portable.
constexpr int kLogprobCluster = 8;

inline int64_t logits_per_block(const ScoreLogits& op) {
  return round_up(ceil_div(op.logits.cols, kLogprobCluster), 64);
}

LogprobKernel select_kernel(const ScoreLogits& op, const Target& target, KernelBuild build = {});

}  // namespace onefit
