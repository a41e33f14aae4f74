// A matrix with four bits, as products take it: unpacked for the time of one product, some rows at a time.
#pragma once

#include <functional>

#include "model/model.h"

namespace onefit {

/// Where a panel has LoRA's matrices, which then ride in its product as `Lora` shows.
enum class Margin : uint8_t {
  none,
  up,    ///< Each panel is [W, up].
  down,  ///< The last panel is [W; down].
};

/// Calls `body(first row, panel)` for all the rows of the module's matrix.
void for_panels(Device& device, const Module& module, DType dtype, Margin margin,
                const std::function<void(int64_t, const Tensor&)>& body);

}  // namespace onefit
