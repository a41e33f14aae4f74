#include "ops/fp8_gemm.h"

#include <algorithm>

#include "ops/kernel_selection.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

/// Kernels find a slice for each panel of so many rows, and read as many columns at a time.
constexpr int64_t kPanel = 64;

/// The largest cluster that every card with clusters has.
constexpr int64_t kMaxSplits = 8;

bool has_valid_weights(const Fp8MatMul& op) {
  int64_t rows = 0;
  for (const Fp8Matrix& slice : op.weights) {
    if (!slice.is_valid() || slice.cols != op.gemm.b.cols || !suits_fp8_gemm(slice, op.weights[0])) return false;
    rows += slice.rows;
  }
  return rows == op.gemm.b.rows && op.weights.size() <= FusedLinear::kMaxSlices;
}

bool has_valid_lora(const Fp8MatMul& op) {
  const Tensor& out = op.gemm.out;
  const int64_t rank = op.ranks.cols;
  const bool is_nt = op.gemm.form == Form::nt;
  return !op.ranks || (rank % 8 == 0 && is(op.ranks, out.dtype, out.rows, rank) &&
                       is(op.lora, out.dtype, is_nt ? out.cols : rank, is_nt ? rank : out.cols));
}

}  // namespace

bool suits_fp8_gemm(const Fp8Matrix& slice, const Fp8Matrix& first) {
  if (slice.rows % kPanel != 0 || slice.cols % kPanel != 0) return false;
  if (first.has_row_scales()) return slice.has_row_scales();
  return slice.block_rows == kFp8Block && slice.block_cols == kFp8Block && slice.rows % kFp8Block == 0;
}

std::vector<Fp8Matrix> fp8_slices(const FusedLinear& op) {
  std::vector<Fp8Matrix> slices;
  for (const QuantizedMatrix& slice : op.quantized) {
    if (!std::holds_alternative<Fp8Matrix>(slice)) return {};
    slices.push_back(std::get<Fp8Matrix>(slice));
  }
  return slices;
}

int64_t fp8_splits(int64_t tiles, int64_t size_k, const Target& target) {
  const int64_t wanted = (target.processors + tiles / 2) / tiles;
  return std::max<int64_t>(1, std::min({wanted, size_k / kFp8Block / 2, kMaxSplits}));
}

Fp8Workspace::Fp8Workspace(const Tensor& in, int64_t outputs, const Target& target, Arena& arena) {
  const int64_t groups = ceil_div(in.cols, kFp8Block);
  codes = arena.take(Purpose::workspace, DType::e4m3, in.rows, groups * kFp8Block);
  scales = arena.take(Purpose::workspace, DType::f32, groups, round_up(in.rows, kSm90aClusterRows));
  // The size must not grow as the rows shrink, and tiles are split only until there are 1.5 for each SM.
  const int64_t blocks =
      std::min<int64_t>(2 * target.processors, kMaxSplits * ceil_div(outputs, kFp8Tile) * ceil_div(in.rows, kPanel));
  partials = arena.take(Purpose::workspace, DType::f32, blocks, kFp8Tile * kFp8Tile);
}

Fp8Workspace::Fp8Workspace(const Fp8MatMul& op, const Target& target, Arena& arena)
    : Fp8Workspace(op.gemm.a, op.gemm.out.cols, target, arena) {
  if (op.gemm.form == Form::nt) return;
  const int64_t rows = op.gemm.b.cols;
  const int64_t cols = op.gemm.b.rows;
  transposed = {rows, cols, kFp8Block, kFp8Block, arena.take(Purpose::workspace, DType::e4m3, rows, cols), {}};
  if (!op.weights[0].has_row_scales())
    transposed.scales = arena.take(Purpose::workspace, DType::f32, ceil_div(rows, kFp8Block), cols / kFp8Block);
  if (op.ranks) transposed_lora = arena.take(Purpose::workspace, op.lora.dtype, rows, op.ranks.cols);
}

Fp8Workspace::Fp8Workspace(const FusedLinear& op, const Target& target, Arena& arena)
    : Fp8Workspace(op.in, op.weight.rows, target, arena) {
  const int64_t splits = ceil_div(scales.rows, kFp8BlockGroups);
  if (op.lora_a) ranks = arena.take(Purpose::workspace, op.in.dtype, op.in.rows, splits * op.lora_a.rows);
  if (!op.norm_weight) return;
  normed = arena.take(Purpose::workspace, op.in.dtype, op.in.rows, op.in.cols);
  squares = arena.take(Purpose::workspace, DType::f32, op.in.rows, splits);
}

OpInfo op_info(const Fp8MatMul& op, const Target& target) {
  const MatMul& gemm = op.gemm;
  const auto with_epilogue = [&]<class Next>(const Next& next) {
    return op_info(GemmEpilogue<Next>{gemm, next, op.keeps_output}, target);
  };
  OpInfo info = op.epilogue ? std::visit(with_epilogue, *op.epilogue) : op_info(gemm, target);
  info.valid = info.valid && gemm.form != Form::tn && gemm.scale == 1 && gemm.a.dtype == gemm.out.dtype &&
               !op.weights.empty() && has_valid_weights(op) && has_valid_lora(op);
  if (!info.valid) return info;
  info.workspace = target.is_gpu() ? Fp8Workspace::bytes(op, target) : target.processors * 2 * gemm.k() * kFloat;
  // Tensor cores take half as long as in 16 bits. The input is quantised first, and in `nn` the weights are transposed.
  info.cost.flops /= 2;
  info.cost.bytes += 2 * gemm.a.count() - gemm.b.bytes() + (gemm.form == Form::nn ? 3 : 1) * gemm.b.count();
  return info;
}

}  // namespace onefit
