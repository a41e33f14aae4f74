#include "nn/panels.h"

#include <algorithm>

#include "ops/ops.h"

namespace onefit {
namespace {

/// A GPU's GEMMs want many rows; a CPU's want the panel to stay in the cache.
int64_t panel_bytes(const Target& target) { return target.is_gpu() ? 256 * kMiB : 4 * kMiB; }

/// Rows and margins come in these steps, so that every view stays aligned.
constexpr int64_t kStep = 64;

}  // namespace

void for_panels(Device& device, const Module& module, DType dtype, Margin margin, int64_t from,
                const std::function<void(int64_t, const Tensor&)>& body) {
  const int64_t rows = module.weight.matrix().rows;
  const int64_t cols = module.weight.matrix().cols;
  if (from == rows) return;
  const int64_t panels = ceil_div((rows - from) * cols * size_of(dtype), panel_bytes(device.target()));
  const int64_t each = std::min(rows - from, round_up(ceil_div(rows - from, panels), kStep));
  const int64_t beside = margin == Margin::b ? module.lora->ranks() : 0;
  const int64_t below = margin == Margin::a ? module.lora->ranks() : 0;

  const Arena::Scope scope(device.arena());
  const Tensor buffer = device.arena().take(Purpose::workspace, dtype, each + below, cols, round_up(beside, kStep));
  for (int64_t first = from; first < rows; first += each) {
    const Tensor weights = buffer.head(std::min(each, rows - first));
    const int64_t more_rows = first + each >= rows ? below : 0;
    module.weight.dequantize(device, weights, first);
    if (beside > 0) device.run(Copy{weights.col_range(cols, beside), module.lora->b.row_range(first, weights.rows)});
    if (more_rows > 0) device.run(Copy{buffer.row_range(weights.rows, more_rows), module.lora->a});
    body(first, buffer.head(weights.rows + more_rows).col_range(0, cols + beside));
  }
}

}  // namespace onefit
