#include "ops/experts_workspace.h"

#include <algorithm>

namespace onefit {
namespace {

/// The most rows of an average expert for the decoding kernel. The other kernels dequantise more slowly.
constexpr int64_t kGemvRowsPerExpert = 8;
constexpr int64_t kQuantizedGemvRowsPerExpert = 32;

/// From this many on, the faster GEMM gains more than it costs to write and read a panel.
constexpr int64_t kPanelRowsPerExpert = 96;

constexpr int64_t kExpertPanelBytes = 384 * kMiB;

bool is_quantized(const Experts& op) {
  return op.gate_up.weight.format != ExpertFormat::dense || op.down.weight.format != ExpertFormat::dense;
}

bool repays_panels(const Experts& op, int64_t tokens) {
  return tokens * op.choices.cols >= kPanelRowsPerExpert * op.experts();
}

/// Whether each aligned 16 bytes of its values lie in one row and share a scale.
bool is_in_pieces(const ExpertLinear& linear) {
  const ExpertMatrices& weight = linear.weight;
  const auto is_aligned = [](const Tensor& t) {
    return reinterpret_cast<uintptr_t>(t.data) % 16 == 0 && t.stride * size_of(t.dtype) % 16 == 0;
  };
  const bool in_blocks = weight.format == ExpertFormat::dense || (weight.cols % 32 == 0 && weight.block_cols % 32 == 0);
  return in_blocks && is_aligned(weight.values) && is_aligned(weight.cached.values) &&
         in_packs(weight.cols, linear.bias, linear.lora.a, linear.lora.b);
}

}  // namespace

ExpertKernel select_kernel(const Experts& op, const Target& target, KernelBuild build) {
  if (!is_half_precision(op.in.dtype) || !in_packs(op.in.cols, op.in, op.saved) || !is_in_pieces(op.gate_up) ||
      !is_in_pieces(op.down)) {
    return ExpertKernel::generic;
  }
  const bool has_wgmma = has_sm90a(target, build) && op.in.dtype == DType::bf16 &&
                         (is_quantized(op) ? repays_panels(op, op.in.rows) : !op.cache_slots);
  const int64_t few = is_quantized(op) ? kQuantizedGemvRowsPerExpert : kGemvRowsPerExpert;
  if (!op.saved && op.choices.count() <= few * op.experts()) return ExpertKernel::gemv;
  return has_wgmma ? ExpertKernel::sm90a : ExpertKernel::mma;
}

ExpertsWorkspace::ExpertsWorkspace(const Experts& op, const Target& target, bool backward,
                                   std::span<std::byte> memory) {
  const DType dtype = op.in.dtype;
  const auto take = [&](DType type, int64_t rows, int64_t cols) {
    const Tensor taken{memory.empty() ? nullptr : memory.data() + bytes, type, rows, cols, cols};
    bytes += round_up(taken.bytes(), 256);
    return taken;
  };
  const int64_t tokens = std::max(op.capacity, op.in.rows);
  const int64_t count = tokens * op.choices.cols;
  const int64_t rows = target.is_gpu() ? count : std::min(tokens, kCpuRows);
  const int64_t width = op.width();
  const int64_t largest = 2 * width * op.in.cols;
  const int64_t rank = std::max(op.gate_up.rank(), op.down.rank());
  offsets = take(DType::i32, 1, op.experts() + 1);
  pairs = take(DType::i32, 1, count);
  places = take(DType::i32, 1, count);
  ranks = take(dtype, 1, rows * rank);
  if (backward) d_ranks = take(dtype, 1, rows * rank);
  if (!target.is_gpu()) {
    hidden = take(dtype, rows, width);
    gate_up = take(dtype, rows, 2 * width);
    outputs = take(dtype, rows, op.in.cols);
    inputs = take(dtype, rows, op.in.cols);
    if (backward) d_outputs = take(dtype, rows, op.in.cols);
    sums = take(dtype, tokens, op.in.cols);
    if (is_quantized(op)) panel = take(dtype, 1, largest);
    const bool widens =
        is_half_precision(op.gate_up.weight.values.dtype) || is_half_precision(op.down.weight.values.dtype);
    gemm = take(DType::f32, 1, widens ? target.processors * kCpuPanelCols * kCpuPanelK : 0);
    return;
  }
  row_weights = take(DType::f32, 1, count);
  if (!backward) hidden = take(dtype, rows, width);
  const Tensor shared = take(dtype, rows, std::max(op.in.cols, backward ? width : 2 * width));
  (backward ? hidden : gate_up) = shared.view(0, rows, backward ? width : 2 * width);
  outputs = shared.view(0, rows, op.in.cols);
  if (has_sm90a(target, {}) && dtype == DType::bf16 && is_quantized(op) && repays_panels(op, tokens))
    panel =
        take(dtype, 1, largest * std::clamp<int64_t>(kExpertPanelBytes / (largest * size_of(dtype)), 1, op.experts()));
}

}  // namespace onefit
