// A CPU has no launches to save, so the parts run one after another.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

VECTORISED void multiply_row(const Tensor& out, const Tensor& in, const FusedLinear& op, int64_t col,
                             const float* weights) {
  const float bias = op.bias ? op.bias.row<float>()[col] : 0;
  for (int64_t row = 0; row < in.rows; ++row) {
    const float addend = op.addend ? op.addend.row<float>(row)[col] : 0;
    out.row<float>(row)[col] = dot(in.row<float>(row), weights, in.cols) + bias + addend;
  }
}

/// out = in · `op.quantized`ᵀ + `op.bias` + `op.addend`. Each thread dequantises a row at a time, at the workspace's
/// start.
void gemm_quantized(const Context& context, const Tensor& out, const Tensor& in, const FusedLinear& op) {
  constexpr int64_t kRows = 64;  // of a task
  int64_t first_col = 0;
  for (const QuantizedMatrix& slice : op.quantized) {
    const RowReader read = std::visit([](const auto& own) { return row_reader(own); }, slice);
    const int64_t rows = rows_of(slice);
    context.pool.run(ceil_div(rows, kRows), [&](int64_t task, int thread) {
      float* weights = context.scratch(0) + thread * in.cols;
      for (int64_t row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row) {
        read(weights, row);
        multiply_row(out, in, op, first_col + row, weights);
      }
    });
    first_col += rows;
  }
}

}  // namespace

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
  if (!op.unrounded) return;
  run(context, Copy{.out = op.unrounded, .in = y, .add = true});
  run(context, Copy{op.out, op.unrounded});
}

}  // namespace onefit::cpu
