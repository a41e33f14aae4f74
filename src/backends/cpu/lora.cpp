// The model prefers the parts on a CPU, so these follow the formulas plainly.
#include <algorithm>

#include "backends/cpu/dropout.h"
#include "backends/cpu/kernels.h"

namespace onefit::cpu {

void run(const Context& /*context*/, const DropoutMatMul& op) {
  const bool clears = op.form != Form::tn && !op.add;
  const Tensor& wide = op.form == Form::nt ? op.a : op.form == Form::tn ? op.b : op.out;
  const Tensor& thin = op.form == Form::nt ? op.out : op.a;
  const Tensor& matrix = op.form == Form::tn ? op.out : op.b;
  for (int64_t row = 0; row < wide.rows; ++row) {
    if (clears) std::fill_n(op.out.row<float>(row), op.out.cols, 0);
    const uint32_t row_key = *op.row_keys.row<uint32_t>(row);
    for (int64_t rank = 0; const MaskedRanks& run : op.runs) {
      const uint64_t key = derive_key(run.key, row_key);
      for (const int64_t end = rank + run.ranks; rank < end; ++rank) {
        float& t = thin.row<float>(row)[rank];
        for (int64_t col = 0; col < wide.cols; ++col) {
          const float factor = mask_factor(key, op.first_col + col, op.rate);
          float& x = wide.row<float>(row)[col];
          float& weight = matrix.row<float>(rank)[col];
          if (op.form == Form::nt) t += factor * x * weight;
          if (op.form == Form::tn) weight += factor * t * x;
          if (op.form == Form::nn) x += factor * t * weight;
        }
      }
    }
  }
}

void run(const Context& context, const LoraExpandBackward& op) {
  run(context, MatMul{op.d_ranks, op.d_out, op.b, Form::nn, op.d_ranks});
  for (const auto& [d_b, first_output, first_rank, scale] : op.blocks) {
    const Tensor d_out = op.d_out.col_range(first_output, d_b.rows);
    run(context, MatMul{d_b, d_out, op.ranks.col_range(first_rank, d_b.cols), Form::tn, d_b, {}, scale});
  }
}

}  // namespace onefit::cpu
