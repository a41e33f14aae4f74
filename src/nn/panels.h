// A quantised matrix as GEMMs take it: dequantised for the time of one GEMM, a panel of rows at a time.
#pragma once

#include <functional>

#include "nn/module.h"

namespace onefit {

/// Where a panel has LoRA's matrices, which then ride in its GEMM as `Lora` shows.
enum class Margin : uint8_t {
  none,
  b,  ///< Each panel is [W, B].
  a,  ///< The last panel is [W; A].
};

/// Calls `body(first row, panel)` for the rows of the module's matrix from `from` on, if there are any.
void for_panels(Device& device, const Module& module, DType dtype, Margin margin, int64_t from,
                const std::function<void(int64_t, const Tensor&)>& body);

}  // namespace onefit
