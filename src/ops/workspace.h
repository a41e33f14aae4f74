// How much scratch memory each op needs: a pure function of shapes and a target, so a plan needs no device.
#pragma once

#include <cstdint>

#include "ops/ops.h"
#include "ops/target.h"

namespace onefit {

/// For a library's op this is our own bound; a library plan that wants more is not used.
int64_t workspace_bytes(const Op& op, const Target& target);

/// The floats in `Attention::stats`.
int64_t attention_stats_size(const Target& target, DType dtype, const Heads& heads, const SequenceLimits& limits);

/// Whether the op beats its parts on this target. A GPU runs no other `FusedLinear`.
bool can_fuse(const Target& target, const FusedLinear& op);

// The tilings that the sizes above and the back ends agree on.

/// A CPU thread converts this much of a 16-bit operand to fp32 at a time.
constexpr int64_t kCpuPanelCols = 512;
constexpr int64_t kCpuPanelDepth = 384;

/// The queries that a CPU thread scores at a time.
constexpr int64_t kCpuQueryBlock = 64;

/// The most rows of a `FusedLinear` on a GPU. With more, cuBLASLt and small kernels around it are faster.
constexpr int64_t kFusedRows = 8;

/// The same for 4-bit weights, which cuBLASLt could take only after they are unpacked.
constexpr int64_t kFusedPackedRows = 128;

/// Such a product goes this many input rows at a time, and a block sums for a band of this many weight rows.
constexpr int64_t kPackedPassRows = 64;
constexpr int64_t kPackedBand = 256;

/// The most blocks that share the depth of LoRA's ranks in decoding.
constexpr int64_t kRankSplits = 8;

/// The most blocks that share a row when a GPU samples.
constexpr int64_t kSampleSplits = 32;

/// The most blocks that share a sum of squares on a GPU.
constexpr int64_t kSumParts = 1024;

enum class CudnnLayout : uint8_t {
  none,    ///< cuDNN does not take this shape or card.
  packed,  ///< Its statistics and workspace go by tokens.
  padded,  ///< They go by sequences times the longest length, so sequences are run a few at a time.
};

CudnnLayout cudnn_layout(const Target& target, DType dtype, const Heads& heads);

/// Whether kernels of our own may take cuDNN's place in training.
bool has_own_attention(const Target& target, const Attention& op);

/// The backward one pads each sequence to whole runs of queries, and gives a block this many keys.
constexpr int kQueryRun = 8;
constexpr int kBlockKeys = 128;

/// How many sequences one backward call takes in the padded layout.
int64_t padded_group(const SequenceLimits& limits);

/// The most blocks that share one sequence and KV head in paged attention on a GPU.
int64_t paged_splits(const Target& target, const PagedAttention& op);

}  // namespace onefit
