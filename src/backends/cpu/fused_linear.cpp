// A CPU has no launches to save, so the parts run one after another.
#include <algorithm>

#include "backends/cpu/kernels.h"

namespace onefit::cpu {

void run(const Context& context, const KeepRanks& op) {
  context.for_rows(op.ranks, [&op](int64_t row) {
    const int32_t slot = *op.adapters.slots.row<int32_t>(row);
    for (int64_t first = 0; first < op.ranks.cols; first += op.adapters.width) {
      if (first / op.adapters.width != slot) std::fill_n(op.ranks.row<float>(row) + first, op.adapters.width, 0);
    }
  });
}

void run(const Context& context, const FusedLinear& op) {
  // The workspace starts with a row of weights for each thread.
  std::byte* next = context.workspace.data() + context.pool.size() * op.in.cols * sizeof(float);
  const auto take = [&](int64_t cols) {
    const Tensor taken{next, DType::f32, op.in.rows, cols, cols};
    next += taken.bytes();
    return taken;
  };
  const Tensor x = op.norm_weight ? take(op.in.cols) : op.in;
  const Tensor y = op.gated() ? take(op.weight.rows) : op.out;
  if (op.norm_weight) run(context, Norm{x, op.in, op.norm_weight, {}, {}, op.epsilon, false, op.gain_offset});
  if (op.quantized.empty()) {
    run(context, MatMul{y, x, op.weight, Form::nt, op.addend, op.bias});
  } else {
    gemm_quantized(context, y, x, op);
  }
  if (op.lora_a) {
    const Tensor ranks = take(op.lora_a.rows);
    run(context, MatMul{ranks, x, op.lora_a});
    if (op.adapters.slots) run(context, KeepRanks{ranks, op.adapters});
    run(context, MatMul{y, ranks, op.lora_b, Form::nt, y});
  }
  if (op.gated()) run(context, Activate{op.out, y, op.function});
}

}  // namespace onefit::cpu
