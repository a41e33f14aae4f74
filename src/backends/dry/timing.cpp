// An op states its bytes and FLOPs. This file says how near its kernels get to a card's speeds, as measured on an H100.
#include "backends/dry/timing.h"

#include <algorithm>

#include "ops/experts_workspace.h"
#include "ops/kernel_selection.h"
#include "ops/ops.h"

namespace onefit {
namespace {

double knob(const char* n, double v) {
  const char* e = getenv(n);
  return e ? atof(e) : v;
}
struct Efficiency {
  double launches = 1;  ///< A kernel that merges its blocks' results counts for more than one.
  double of_flops = 1;
  double of_bytes = 1;
};

template <class AnyOp>
Efficiency efficiency_of(const AnyOp& /*op*/, const Target& /*target*/) {
  return {};
}

Efficiency efficiency_of(const FusedLinear& op, const Target& /*target*/) {
  if (op.quantized.empty()) return {.launches = op.in.rows <= kFusedRows ? knob("K1", 1) : knob("K2", 1.4)};
  if (!fp8_slices(op).empty()) return {.launches = knob("K3", 1.6)};
  return {.launches = op.in.rows <= kGemvRows ? knob("K4", 1.4) : knob("K5", 2.8),
          .of_flops = knob("K6", 0.8),
          .of_bytes = knob("K7", 0.85)};
}

/// Its sums move from the tensor cores to fp32 after each group of columns.
Efficiency efficiency_of(const Fp8MatMul& /*op*/, const Target& /*target*/) {
  return {.launches = 2, .of_flops = knob("K8", 0.7)};
}

Efficiency efficiency_of(const PagedAttention& /*op*/, const Target& /*target*/) { return {.launches = knob("K9", 2)}; }

Efficiency efficiency_of(const FusedRouter& /*op*/, const Target& /*target*/) { return {.launches = 2}; }

Efficiency efficiency_of(const Experts& op, const Target& target) {
  if (select_kernel(op, target) != ExpertKernel::gemv) return {.launches = 4, .of_flops = knob("KA", 0.8)};
  return {.launches = knob("KB", 3), .of_bytes = op.down.weight.format == ExpertFormat::dense ? 1 : knob("KC", 0.85)};
}

Efficiency efficiency_of(const ExpertsBackward& /*op*/, const Target& /*target*/) {
  return {.launches = 6, .of_flops = knob("KD", 0.8)};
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
