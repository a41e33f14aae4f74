// Which kernels run the experts, and how they lay out their workspace.
#pragma once

#include <span>

#include "ops/experts.h"
#include "ops/kernel_selection.h"

namespace onefit {

enum class ExpertKernel : uint8_t {
  generic,  ///< Any dtype and width, and far slower.
  gemv,     ///< For the few rows that each expert has in decoding: weights go straight into registers.
  mma,      ///< On tensor cores, for every card. It dequantises as it loads.
  sm90a,    ///< Persistent, with wgmma, in bf16. It takes quantised experts as panels, a few experts at a time.
};

/// On a GPU. The backward pass takes the kernel of its forward op.
ExpertKernel select_kernel(const Experts& op, const Target& target, KernelBuild build = {});

/// A row is a pair of a token and one of its choices. A GPU takes all rows at once. The CPU takes one expert's at a
/// time, up to `kCpuRows`. What a target or a pass does not need has no rows.
struct ExpertsWorkspace {
  static constexpr int64_t kCpuRows = 256;

  /// With an empty `memory` it only counts `bytes`.
  ExpertsWorkspace(const Experts& op, const Target& target, bool backward, std::span<std::byte> memory = {});

  Tensor offsets;      ///< i32 [1, experts + 1]: each expert's first row
  Tensor pairs;        ///< i32 [1, rows]: each row's index in the choices
  Tensor places;       ///< i32 [1, rows]: the inverse
  Tensor row_weights;  ///< fp32 [1, rows]
  Tensor ranks;        ///< [1, rows x the larger rank]
  Tensor d_ranks;      ///< Likewise.
  Tensor hidden;       ///< [rows, width]
  Tensor gate_up;      ///< [rows, 2 x width]
  /// [rows, hidden]: what is summed for each token. On a GPU it lies over `gate_up`, or in the backward pass over
  /// `hidden`.
  Tensor outputs;
  Tensor panel;      ///< [1, numbers]: dequantised matrices
  Tensor inputs;     ///< The CPU's gathered [rows, hidden].
  Tensor d_outputs;  ///< Likewise.
  Tensor sums;       ///< The CPU's [tokens, hidden].
  Tensor gemm;       ///< What the CPU's GEMM needs.
  int64_t bytes = 0;
};

}  // namespace onefit
