// The CPU's ops. Each output element has one writer and a fixed order of summation, so results repeat bit for bit.
#pragma once

#include <map>
#include <span>

#include "backends/cpu/communicator.h"
#include "backends/cpu/thread_pool.h"
#include "ops/ops.h"

namespace onefit::cpu {

using ProcessGroups = std::map<ProcessGroup, std::unique_ptr<Communicator>>;

struct Context {
  ThreadPool& pool;
  std::span<std::byte> workspace;
  const ProcessGroups* process_groups = nullptr;

  /// A thread's equal share of the workspace.
  float* scratch(int thread) const {
    return reinterpret_cast<float*>(workspace.data() + workspace.size() / pool.size() * thread);
  }

  /// Calls `body(row)` for each row, in parallel.
  template <class Body>
  void for_rows(const Tensor& tensor, const Body& body) const {
    pool.split(tensor.rows, tensor.cols, [&body](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row);
    });
  }
};

/// Keeps BLAS on the calling thread: the pool is the only source of parallelism.
void make_blas_serial();

/// out = alpha * a · b + beta * out in fp32, on the calling thread.
void sgemm(const Tensor& out, const Tensor& a, const Tensor& b, Form form, float alpha, float beta);

/// Dequantises a row of a matrix. Threads may share it.
using RowReader = std::function<void(float* out, int64_t row)>;
RowReader row_reader(const Bnb4Matrix& matrix);
RowReader row_reader(const Fp8Matrix& matrix);
RowReader row_reader(const Int4Matrix& matrix);

void run(const Context& context, const Fill& op);
void run(const Context& context, const FillRandom& op);
void run(const Context& context, const Copy& op);
void run(const Context& context, const FlagOverflow& op);
void run(const Context& context, const Transfer& op);
inline void run(const Context& /*context*/, const AwaitTransfers& /*op*/) {}
inline void run(const Context& context, const Collective& op) { context.process_groups->at(op.process_group)->run(op); }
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

template <class Next>
void run(const Context& context, const GemmEpilogue<Next>& op) {
  run(context, op.gemm);
  run(context, op.epilogue);
}

}  // namespace onefit::cpu
