#include "ops/gemm.h"

#include <algorithm>

#include "ops/fp8_gemm.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_adapters(const RowAdapters& adapters, int64_t rows, int64_t ranks) {
  return indexes(adapters.slots, rows) && adapters.width > 0 && ranks % adapters.width == 0;
}

bool is_valid(const FusedLinear& op) {
  const auto absent_or = [&op](const Tensor& t, int64_t rows, int64_t cols) {
    return !t || is(t, op.in.dtype, rows, cols);
  };
  int64_t quantized_rows = 0;
  for (const auto& slice : op.quantized) {
    if (!std::visit([&op](const auto& own) { return own.is_valid() && own.cols == op.in.cols; }, slice)) return false;
    quantized_rows += rows_of(slice);
  }
  return (op.weight || quantized_rows == op.weight.rows) &&
         is(op.weight, op.quantized.empty() ? op.in.dtype : op.weight.dtype, op.out.cols * (op.gated() ? 2 : 1),
            op.in.cols) &&
         absent_or(op.out, op.in.rows, op.out.cols) && absent_or(op.bias, 1, op.weight.rows) &&
         absent_or(op.addend, op.out.rows, op.weight.rows) && absent_or(op.lora_a, op.lora_b.cols, op.in.cols) &&
         absent_or(op.lora_b, op.weight.rows, op.lora_a.rows) && absent_or(op.norm_weight, 1, op.in.cols) &&
         (!op.unrounded || (is(op.unrounded, DType::f32, op.out.rows, op.weight.rows) && !op.addend && !op.gated())) &&
         has_fused_glu(op.function) && (op.gain_offset == 0 || op.gain_offset == 1) &&
         (!op.adapters.slots || valid_adapters(op.adapters, op.in.rows, op.lora_a.rows));
}

int64_t workspace_of(const FusedLinear& op, const Target& target) {
  // A row of weights for each thread, and then what the threads have in common.
  if (!target.is_gpu())
    return (target.processors * op.in.cols + kFusedRows * (op.in.cols + op.lora_a.rows + op.weight.rows)) * kFloat;
  if (!fp8_slices(op).empty()) return Fp8Workspace::bytes(op, target);
  if (op.quantized.empty()) {
    const int64_t normed = op.in.dtype == DType::f16 ? op.in.cols : 0;
    return std::min(op.in.rows, kFusedRows) * (normed + kRankSplits * op.lora_a.rows) * size_of(op.in.dtype);
  }
  const int64_t partials = target.processors + ceil_div(op.weight.rows, kQuantizedBand);
  const int64_t prepared = kQuantizedPassRows * round_up(op.in.cols, kQuantizedStepK);
  return (prepared + kFusedQuantizedRows * (op.lora_a.rows + op.in.cols)) * size_of(op.in.dtype) +
         partials * kQuantizedPassRows * kQuantizedBand * kFloat;
}

}  // namespace

OpInfo op_info(const MatMul& op, const Target& target) {
  const bool b_transposed = op.form == Form::nt;
  const bool valid = op.out.rows == (op.form == Form::tn ? op.a.cols : op.a.rows) &&
                     op.out.cols == (b_transposed ? op.b.rows : op.b.cols) &&
                     op.k() == (b_transposed ? op.b.cols : op.b.rows) && (!op.addend || alike(op.addend, op.out)) &&
                     (!op.bias || is(op.bias, op.out.dtype, 1, op.out.cols));
  const int64_t cublas = (target.sm >= 90 ? 32 : 4) * kMiB;
  const int64_t panels = op.b.dtype == DType::f32 ? 0 : target.processors * kCpuPanelCols * kCpuPanelK * kFloat;
  return {valid,
          target.is_gpu() ? cublas : panels,
          {.bytes = op.out.bytes() + op.a.bytes() + op.b.bytes() + op.addend.bytes(),
           .flops = 2 * static_cast<double>(op.out.count()) * static_cast<double>(op.k()),
           .dtype = op.a.dtype}};
}

OpInfo op_info(const KeepRanks& op, const Target& /*target*/) {
  return {valid_adapters(op.adapters, op.ranks.rows, op.ranks.cols), kNoWorkspace, kLaunchOnly};
}

OpInfo op_info(const FusedLinear& op, const Target& target) {
  // Four bits have about a quarter of a bit for the scales.
  const int64_t quantized = fp8_slices(op).empty() ? op.weight.count() * 17 / 32 : op.weight.count();
  const int64_t weights = op.weight ? op.weight.bytes() : quantized;
  const int64_t adapter = op.lora_a.count() + op.lora_b.count();
  return {is_valid(op),
          workspace_of(op, target),
          {.bytes = weights + adapter * size_of(op.in.dtype) + op.in.bytes() + op.out.bytes(),
           .flops = 2 * static_cast<double>(op.in.rows) * static_cast<double>(op.weight.count() + adapter),
           .dtype = op.in.dtype}};
}

}  // namespace onefit
