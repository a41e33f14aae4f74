// The experts, one after another: each gathers its tokens, and runs them through ordinary GEMMs.
#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "ops/expert_formulas.h"
#include "ops/experts_workspace.h"

namespace onefit::cpu {
namespace {

float logistic(float x) { return 1 / (1 + exponential(-x)); }

template <class T>
void dequantize_row(T* out, const ExpertView& view, const ExpertBytes& expert, int row) {
  if (view.format == ExpertFormat::dense) {
    for (int col = 0; col < view.cols; ++col) store(out[col], view.value(expert, row, col));
    return;
  }
  const ExpertView::RowBlocks own = view.blocks_of(row);
  for (int col = 0; col < view.cols;) {
    const int block = own.first + (own.skipped + col) / view.block_cols;
    const int end = std::min(view.cols, col + view.block_cols - (own.skipped + col) % view.block_cols);
    const uint32_t stored = view.stored_scale(expert, block);
    const float scale = view.scale(view.format, stored, expert, block);
    for (; col < end; ++col) store(out[col], view.unscaled(expert, row * view.cols + col, stored) * scale);
  }
}

/// Some rows of one expert.
struct RowGroup {
  int expert;
  int64_t first, count;
};

/// What the two passes share. The hidden values carry the routing weights, so that `down` is an ordinary linear module.
class ExpertPass {
 public:
  ExpertPass(const Context& context, const Experts& op, bool backward)
      : op_(op),
        glu_(op),
        memory_(op, {.processors = context.pool.size()}, backward, context.workspace),
        context_{context.pool, {memory_.gemm.data, static_cast<size_t>(memory_.gemm.bytes())}},
        sums_(memory_.sums.head(op.in.rows)) {
    run(context_, Fill{sums_});
  }

  void forward() {
    for_groups([this](const RowGroup& group) {
      const Tensor gate_up = op_.saved ? saved_gate_up(group) : memory_.gate_up.head(group.count);
      const Tensor ranks = op_.saved ? saved_ranks(group) : memory_.ranks.view(0, group.count, op_.gate_up.rank());
      apply(group, op_.gate_up, gate_up, gather(group, memory_.inputs, op_.in), ranks, row_of(op_.gate_up.bias, group));
      if (!op_.out) return;
      const Tensor hidden = memory_.hidden.head(group.count);
      const Tensor outputs = memory_.outputs.head(group.count);
      context_.for_rows(hidden,
                        [&](int64_t i) { activate(hidden.row<float>(i), gate_up.row<float>(i), weight(group, i)); });
      apply(group, op_.down, outputs, hidden, memory_.ranks.view(0, group.count, op_.down.rank()), {});
      for (int64_t i = 0; op_.down.bias && i < group.count; ++i)
        convert(outputs.row<float>(i), op_.down.bias.row<float>(group.expert), outputs.cols, weight(group, i), true);
      scatter(group, outputs);
    });
    if (!op_.out) return;
    if (op_.addend) run(context_, Copy{.out = sums_, .in = op_.addend, .add = true});
    run(context_, Copy{op_.out, sums_});
  }

  void backward(const ExpertsBackward& op) {
    run(context_, Fill{op.d_weights});
    for (const ExpertGradients& each : {op.gate_up, op.down}) {
      if (each.weight && each.overwrites_weight) run(context_, Fill{each.weight});
    }
    for_groups([&](const RowGroup& group) {
      down_backward(op, group);
      const Tensor d_gate_up = saved_gate_up(group);
      const Tensor outputs = op.d_in ? memory_.outputs.head(group.count) : Tensor{};
      const Tensor d_ranks = apply_backward(group, op_.gate_up, outputs, d_gate_up);
      add_gradients(group, op.gate_up, d_gate_up, gather(group, memory_.inputs, op_.in), d_ranks, saved_ranks(group));
      if (op.gate_up.bias) run(context_, SumRows{row_of(op.gate_up.bias, group), d_gate_up});
      if (op.d_in) scatter(group, outputs);
    });
    if (op.d_in) run(context_, Copy{.out = op.d_in, .in = sums_, .add = op.adds_to_d_in});
  }

 private:
  /// A stable counting sort, and then `body(group)` for all rows.
  template <class Body>
  void for_groups(const Body& body) {
    auto* ends = memory_.offsets.row<int32_t>();
    const auto for_own_pairs = [this](const auto& visit) {
      for (int pair = 0; pair < op_.choices.count(); ++pair) {
        const int expert = op_.choices.row<int32_t>()[pair] - op_.first_expert;
        if (expert >= 0 && expert < op_.experts()) visit(pair, expert);
      }
    };
    std::fill_n(ends, op_.experts() + 1, 0);
    for_own_pairs([ends](int /*pair*/, int expert) { ++ends[expert + 1]; });
    for (int expert = 0; expert < op_.experts(); ++expert) ends[expert + 1] += ends[expert];
    for_own_pairs([&](int pair, int expert) { memory_.pairs.row<int32_t>()[ends[expert]++] = pair; });
    for (int expert = 0; expert < op_.experts(); ++expert) {
      for (int64_t first = expert == 0 ? 0 : ends[expert - 1]; first < ends[expert]; first += memory_.inputs.rows)
        body(RowGroup{expert, first, std::min(memory_.inputs.rows, ends[expert] - first)});
    }
  }

  int pair(const RowGroup& group, int64_t i) const { return memory_.pairs.row<int32_t>()[group.first + i]; }
  int64_t token(const RowGroup& group, int64_t i) const { return pair(group, i) / op_.choices.cols; }
  float weight(const RowGroup& group, int64_t i) const { return op_.weights.row<float>()[pair(group, i)]; }

  static Tensor row_of(const Tensor& t, const RowGroup& group) { return t.row_range(group.expert, 1); }

  Tensor part_of(const Tensor& stacked, const RowGroup& group) const {
    const int64_t rows = stacked.rows / op_.experts();
    return stacked.row_range(group.expert * rows, rows);
  }

  Tensor saved_gate_up(const RowGroup& group) const {
    return op_.saved.view(group.first * 2 * op_.width(), group.count, 2 * op_.width());
  }

  Tensor saved_ranks(const RowGroup& group) const {
    const int64_t rank = op_.gate_up.rank();
    return op_.saved.view(op_.choices.count() * 2 * op_.width() + group.first * rank, group.count, rank);
  }

  Tensor gather(const RowGroup& group, const Tensor& to, const Tensor& from) const {
    for (int64_t i = 0; i < group.count; ++i) std::copy_n(from.row<float>(token(group, i)), to.cols, to.row<float>(i));
    return to.head(group.count);
  }

  void scatter(const RowGroup& group, const Tensor& from) const {
    for (int64_t i = 0; i < group.count; ++i)
      convert(sums_.row<float>(token(group, i)), from.row<float>(i), from.cols, 1, true);
  }

  Tensor matrix_of(const ExpertMatrices& matrices, const RowGroup& group) const {
    const ExpertView view(matrices, op_.cache_slots);
    const ExpertBytes expert = view.find(group.expert);
    if (matrices.format == ExpertFormat::dense)
      return {const_cast<std::byte*>(expert.values), view.dtype, view.rows, view.cols, view.cols};
    const Tensor panel = memory_.panel.view(0, view.rows, view.cols);
    context_.for_rows(panel,
                      [&](int64_t row) { dequantize_row(panel.row<float>(row), view, expert, static_cast<int>(row)); });
    return panel;
  }

  void activate(float* hidden, const float* gate_up, float weight) const {
    for (int col = 0; col < glu_.width; ++col)
      hidden[col] = weight * glu_.value(gate_up[glu_.gate_col(col)], gate_up[glu_.up_col(col)], logistic);
  }

  void apply(const RowGroup& group, const ExpertLinear& linear, const Tensor& y, const Tensor& x, const Tensor& ranks,
             const Tensor& bias) const {
    run(context_, MatMul{.out = y, .a = x, .b = matrix_of(linear.weight, group), .bias = bias});
    if (!linear.lora.a) return;
    run(context_, MatMul{ranks, x, part_of(linear.lora.a, group)});
    const int64_t width = ranks.cols / op_.adapter_slots;
    for (int64_t i = 0; op_.adapters && i < ranks.count(); ++i) {
      if (i % ranks.cols / width != *op_.adapters.row<int32_t>(token(group, i / ranks.cols))) ranks.row<float>()[i] = 0;
    }
    run(context_, MatMul{y, ranks, part_of(linear.lora.b, group), Form::nn, y});
  }

  /// Sets `dx`, if there is one, and returns the gradient of the ranks.
  Tensor apply_backward(const RowGroup& group, const ExpertLinear& linear, const Tensor& dx, const Tensor& dy) const {
    if (dx) run(context_, MatMul{dx, dy, matrix_of(linear.weight, group), Form::nn});
    if (!linear.lora.a) return {};
    const Tensor d_ranks = memory_.d_ranks.view(0, group.count, linear.rank());
    run(context_, MatMul{d_ranks, dy, part_of(linear.lora.b, group)});
    if (dx) run(context_, MatMul{dx, d_ranks, part_of(linear.lora.a, group), Form::nn, dx});
    return d_ranks;
  }

  void add_gradients(const RowGroup& group, const ExpertGradients& gradients, const Tensor& dy, const Tensor& x,
                     const Tensor& d_ranks, const Tensor& ranks) const {
    const auto add = [&](const Tensor& stacked, const Tensor& left, const Tensor& right, float scale) {
      if (!stacked) return;
      const Tensor own = part_of(stacked, group);
      run(context_, MatMul{.out = own, .a = left, .b = right, .form = Form::tn, .addend = own, .scale = scale});
    };
    add(gradients.weight, dy, x, 1);
    add(gradients.lora.a, d_ranks, x, 1);
    add(gradients.lora.b, ranks, dy, gradients.lora_scale);
  }

  /// Leaves their gradient in the place of the saved gates and ups.
  void down_backward(const ExpertsBackward& op, const RowGroup& group) const {
    const Tensor d_outputs = gather(group, memory_.d_outputs, op.d_out);
    const Tensor hidden = memory_.hidden.head(group.count);  // first its gradient
    const Tensor d_ranks = apply_backward(group, op_.down, hidden, d_outputs);
    const Tensor gate_up = saved_gate_up(group);
    context_.for_rows(hidden, [&](int64_t i) {
      float* own = gate_up.row<float>(i);
      float* values = hidden.row<float>(i);
      const float share = weight(group, i);
      float sum =
          op_.down.bias ? dot(d_outputs.row<float>(i), op_.down.bias.row<float>(group.expert), d_outputs.cols) : 0;
      for (int col = 0; col < glu_.width; ++col) {
        const float value =
            glu_.backward(own[glu_.gate_col(col)], own[glu_.up_col(col)], share * values[col], logistic);
        sum += value * values[col];
        values[col] = share * value;
      }
      op.d_weights.row<float>()[pair(group, i)] = sum;
    });
    const Tensor ranks = memory_.ranks.view(0, group.count, op_.down.rank());
    if (op.down.lora.a) run(context_, MatMul{ranks, hidden, part_of(op_.down.lora.a, group)});
    add_gradients(group, op.down, d_outputs, hidden, d_ranks, ranks);
    for (int64_t i = 0; op.down.bias && i < group.count; ++i)
      convert(op.down.bias.row<float>(group.expert), d_outputs.row<float>(i), d_outputs.cols, weight(group, i), true);
  }

  const Experts& op_;
  GluFormula glu_;
  ExpertsWorkspace memory_;
  Context context_;
  Tensor sums_;
};

}  // namespace

void run(const Context& context, const Experts& op) { ExpertPass(context, op, false).forward(); }
void run(const Context& context, const ExpertsBackward& op) { ExpertPass(context, op.forward, true).backward(op); }

void run(const Context& context, const CacheExperts& op) {
  auto* incoming = reinterpret_cast<int32_t*>(context.workspace.data());
  ExpertCachePolicy(op).assign(incoming);
  const auto fill = [&](const Tensor& cached, const Tensor& all) {
    for (int64_t slot = 0; all && slot < op.owners.rows; ++slot) {
      if (incoming[slot] >= 0)
        std::memcpy(cached.row<std::byte>(slot), all.row<std::byte>(incoming[slot]), all.head(1).bytes());
    }
  };
  for (const ExpertMatrices& each : {op.gate_up, op.down}) {
    fill(each.cached.values, each.values);
    fill(each.cached.scales, each.scales);
  }
}

void run(const Context& context, const DequantizeExperts& op) {
  const ExpertView view(op.in);
  with_element(op.out.dtype, [&]<class T>(T) {
    context.for_rows(op.out, [&](int64_t i) {
      const auto row = static_cast<int>(op.first_row + i);
      dequantize_row(op.out.row<T>(i), view, view.find(row / view.rows), row % view.rows);
    });
  });
}

}  // namespace onefit::cpu
