// The GPU's ops. Activations are bf16, fp16 or fp32, and accumulation is in fp32.
#pragma once

#include <span>
#include <vector>

#include "backends/cuda/runtime/driver.h"
#include "ops/kernel_selection.h"
#include "ops/ops.h"

namespace onefit::cuda {

class Collectives;
class CublasLt;

/// Arrival counters, by which the last block of a split reduction knows that it is the last.
constexpr int64_t kCounters = 16384;

struct Context {
  cudaStream_t stream;
  cudaStream_t side_stream;  ///< For transfers and reductions that overlap the other ops.
  const Target& target;
  KernelBuild build;
  std::span<std::byte> workspace;
  unsigned* counters;  ///< Zero between ops.
  CublasLt& cublas;
  const Collectives& collectives;

  template <class T>
  T* scratch() const {
    return reinterpret_cast<T*>(workspace.data());
  }
};

/// The compute capability, times ten, that the current device's kernels were compiled for; zero if it has none.
int compiled_capability();

/// All the capabilities that the plug-in was compiled for. It needs no context.
std::vector<int> compiled_capabilities();

/// Whether the current device's kernels were compiled for sm_90a.
bool compiled_for_sm90a();

/// Either side may be pinned host memory.
void copy_words(cudaStream_t stream, std::byte* to, const std::byte* from, int64_t count);

void run(const Context& context, const Fill& op);
void run(const Context& context, const FillRandom& op);
void run(const Context& context, const Copy& op);
void run(const Context& context, const FlagOverflow& op);
void run(const Context& context, const Transfer& op);
void run(const Context& context, const AwaitTransfers& op);
void run(const Context& context, const Collective& op);
void run(const Context& context, const Bnb4Quantize& op);
void run(const Context& context, const Bnb4QuantizeScales& op);
void run(const Context& context, const Bnb4DequantizeScales& op);
void run(const Context& context, const Bnb4Dequantize& op);
void run(const Context& context, const Int4PackCodes& op);
void run(const Context& context, const Int4PackScales& op);
void run(const Context& context, const Int4PackZeros& op);
void run(const Context& context, const Int4Quantize& op);
void run(const Context& context, const Int4Dequantize& op);
void run(const Context& context, const GatherRows& op);
void run(const Context& context, const ScatterRows& op);
void run(const Context& context, const SumRows& op);
void run(const Context& context, const SquareRows& op);
void run(const Context& context, const Power& op);
void run(const Context& context, const Multiply& op);
void run(const Context& context, const Dropout& op);
void run(const Context& context, const DropoutMatMul& op);
void run(const Context& context, const LoraExpandBackward& op);
void run(const Context& context, const Clamp& op);
void run(const Context& context, const ClampBackward& op);
void run(const Context& context, const MatMul& op);
void run(const Context& context, const KeepRanks& op);
void run(const Context& context, const FusedLinear& op);
void run(const Context& context, const Fp8Quantize& op);
void run(const Context& context, const Fp8Dequantize& op);
void run(const Context& context, const Fp8MatMul& op);
void run(const Context& context, const Norm& op);
void run(const Context& context, const NormBackward& op);
void run(const Context& context, const Activate& op);
void run(const Context& context, const ActivateBackward& op);
void run(const Context& context, const GemmEpilogue<Activate>& op);
void run(const Context& context, const GemmEpilogue<ActivateBackward>& op);
void run(const Context& context, const GemmEpilogue<Rope>& op);
void run(const Context& context, const GemmEpilogue<NormRope>& op);
void run(const Context& context, const Glu& op);
void run(const Context& context, const GluBackward& op);
void run(const Context& context, const Rope& op);
void run(const Context& context, const NormRope& op);
void run(const Context& context, const NormRopeBackward& op);
void run(const Context& context, const Attention& op);
void run(const Context& context, const AttentionBackward& op);
void run(const Context& context, const PagedPrefill& op);
void run(const Context& context, const PagedAttention& op);
void run(const Context& context, const ShortConv& op);
void run(const Context& context, const ShortConvBackward& op);
void run(const Context& context, const GatedDeltaNet& op);
void run(const Context& context, const GatedDeltaNetBackward& op);
void run(const Context& context, const Route& op);
void run(const Context& context, const CountRouting& op);
void run(const Context& context, const BalancingLoss& op);
void run(const Context& context, const RouteBackward& op);
void run(const Context& context, const FusedRouter& op);
void run(const Context& context, const Experts& op);
void run(const Context& context, const ExpertsBackward& op);
void run(const Context& context, const CacheExperts& op);
void run(const Context& context, const DequantizeExperts& op);
void run(const Context& context, const SoftCap& op);
void run(const Context& context, const ScoreLogits& op);
void run(const Context& context, const ScoreDivergence& op);
void run(const Context& context, const SummarizeShard& shard);
void run(const Context& context, const ScoreShard& op);
void run(const Context& context, const TopLogits& op);
void run(const Context& context, const EditLogits& op);
void run(const Context& context, const MaskLogits& op);
void run(const Context& context, const Sample& op);
void run(const Context& context, const SumSquares& op);
void run(const Context& context, const AdamW& op);

}  // namespace onefit::cuda
