// A roofline model. An op states its bytes and FLOPs, and this file says how near its kernels get to a card's speeds,
// as measured on an H100.
#include "backends/dry/timing.h"

#include <algorithm>

#include "ops/experts_workspace.h"
#include "ops/kernel_selection.h"
#include "ops/ops.h"

namespace onefit {
namespace {

struct Efficiency {
  double launches = 1;  ///< A kernel that merges its blocks' results counts for more than one.
  double of_flops = 1;
  double of_bytes = 1;
};

template <class AnyOp>
Efficiency efficiency_of(const AnyOp& /*op*/, const Target& /*target*/) {
  return {};
}

double dense_launches(const FusedLinear& op, const Target& target) {
  if (select_dense_kernel(op, target) != DenseLinearKernel::gemv) return op.in.rows <= kFusedRows ? 0.85 : 1.4;
  // Its weights load during the kernels before it. More rows take a second pass of its epilogue, and LoRA a wait.
  return 0.25 + (2 * op.in.rows > kFusedRows ? 0.4 : 0) + (op.lora_a ? 0.7 : 0);
}

Efficiency efficiency_of(const FusedLinear& op, const Target& target) {
  if (op.quantized.empty()) return {.launches = dense_launches(op, target)};
  if (!fp8_slices(op).empty()) return {.launches = 1.6};
  if (op.in.rows <= kGemvRows) return {.launches = 1.4, .of_flops = 0.8, .of_bytes = 0.85};
  const double filled = static_cast<double>(op.in.rows) / static_cast<double>(round_up(op.in.rows, kQuantizedPassRows));
  return {.launches = 2.8, .of_flops = 0.8 * filled, .of_bytes = 0.85};
}

/// Its sums move from the tensor cores to fp32 after each group of columns.
Efficiency efficiency_of(const Fp8MatMul& /*op*/, const Target& /*target*/) { return {.launches = 2, .of_flops = 0.7}; }

/// On Hopper `mma` has about two thirds of wgmma's speed.
Efficiency efficiency_of(const Attention& op, const Target& target) {
  return {.of_flops = target.sm == 90 && select_kernel(op, target) == AttentionKernel::flash ? 0.65 : 1};
}

Efficiency efficiency_of(const GatedDeltaNet& op, const Target& /*target*/) {
  return op.sequences.starts ? Efficiency{} : Efficiency{.launches = 2, .of_bytes = 0.85};
}

Efficiency efficiency_of(const PagedAttention& /*op*/, const Target& /*target*/) { return {.launches = 2}; }

Efficiency efficiency_of(const FusedRouter& /*op*/, const Target& /*target*/) { return {.launches = 2}; }

/// On Hopper the portable kernel lacks wgmma and dequantises in its main loop. The other one waits for its panels.
double grouped_share(const Experts& op, const Target& target) {
  if (target.sm == 90 && select_kernel(op, target) != ExpertKernel::sm90a) return 0.25;
  return op.down.weight.format == ExpertFormat::dense ? 0.8 : 0.64;
}

Efficiency efficiency_of(const Experts& op, const Target& target) {
  if (select_kernel(op, target) != ExpertKernel::gemv) return {.launches = 4, .of_flops = grouped_share(op, target)};
  const ExpertMatrices& weight = op.down.weight;
  if (weight.format == ExpertFormat::dense) return {.launches = 3};
  // Instructions bound these, and a look-up in a codebook takes most.
  return {.launches = 3,
          .of_bytes = weight.format == ExpertFormat::fp8 ? 0.9
                      : weight.codebooks.codebook        ? 0.55
                                                         : 0.75};
}

Efficiency efficiency_of(const ExpertsBackward& op, const Target& target) {
  return {.launches = 6, .of_flops = grouped_share(op.forward, target)};
}

}  // namespace

double op_seconds(const Op& op, const Target& target, const Speeds& speeds, double launch_seconds) {
  const Cost cost = info_of(op, target).cost;
  const double computing = cost.flops / (is_half_precision(cost.dtype) ? speeds.tensor_flops : speeds.f32_flops);
  const double moving = static_cast<double>(cost.bytes) / speeds.bytes;
  // BLAS packs its operands first. A GPU hides most of the shorter time behind the longer.
  if (!target.is_gpu()) return launch_seconds + computing + moving;
  const Efficiency share = std::visit([&target](const auto& own) { return efficiency_of(own, target); }, op);
  const auto [shorter, longer] = std::minmax({computing / share.of_flops, moving / share.of_bytes});
  return share.launches * launch_seconds + longer + 0.3 * shorter;
}

}  // namespace onefit
