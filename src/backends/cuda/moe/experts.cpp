// The experts' two passes, as a sequence of kernels.
//
// The hidden values carry the routing weights, so `down` is an ordinary linear module and combining is a plain sum. The
// weights' gradient then comes from that of the hidden values, and the backward pass needs no expert's output.
#include "backends/cuda/moe/moe.h"

namespace onefit::cuda {
namespace {

/// With so few tokens, sorting costs more than it does to read an expert twice.
constexpr int64_t kUnsortedTokens = 2;

class ExpertPass {
 public:
  ExpertPass(const Context& context, const Experts& op, ExpertKernel kernel, bool backward)
      : context_(context),
        op_(op),
        kernel_(kernel),
        memory_(op, context.target, backward, context.workspace),
        rows_(op.choices.count()),
        order_{.choices = op.choices.row<int32_t>(),
               .weights = op.weights.row<float>(),
               .offsets = memory_.offsets.row<int32_t>(),
               .pairs = memory_.pairs.row<int32_t>(),
               .places = memory_.places.row<int32_t>(),
               .row_weights = memory_.row_weights.row<float>(),
               .count = static_cast<int>(rows_),
               .top_k = static_cast<int>(op.choices.cols),
               .experts = static_cast<int>(op.experts()),
               .first_expert = op.first_expert} {
    if (kernel == ExpertKernel::gemv && op.in.rows <= kUnsortedTokens) {
      order_.offsets = nullptr;
    } else {
      sort_rows(context, order_);
    }
  }

  void forward() const {
    const Tensor hidden = memory_.hidden.head(rows_);
    const Tensor ranks = op_.saved ? saved_ranks() : memory_.ranks.view(0, rows_, op_.gate_up.rank());
    GroupedGemm up = with_ranks(op_.gate_up, Form::nt, {op_.in, true}, ranks);
    up.out = op_.saved ? saved_gate_up() : memory_.gate_up.head(rows_);
    up.bias = op_.gate_up.bias;
    if (!op_.out) return multiply(up);

    const GroupedGlu glu{hidden, op_.saved ? up.out : Tensor{}, GluFormula(op_)};
    if (kernel_ == ExpertKernel::gemv) {
      run_gemv(context_, up, &glu);
    } else if (kernel_ == ExpertKernel::sm90a) {
      run_sm90a(context_, up, memory_.panel, glu);
    } else {
      multiply(up);
      run_glu(context_, order_, GroupedGlu{hidden, up.out, glu.formula});
    }
    GroupedGemm down = with_ranks(op_.down, Form::nt, {hidden}, memory_.ranks.view(0, rows_, op_.down.rank()));
    down.out = memory_.outputs.head(rows_);
    down.order_is_ready = true;
    multiply(down);
    combine_rows(context_, order_, op_.out, down.out, op_.addend, op_.down.bias);
  }

  void backward(const ExpertsBackward& op) const {
    down_backward(op);
    const Rows d_gate_up{saved_gate_up()};
    GroupedGemm gemm = with_ranks(op_.gate_up, Form::nn, d_gate_up, memory_.d_ranks.view(0, rows_, op_.gate_up.rank()));
    add_gradients(op.gate_up, d_gate_up, {op_.in, true}, gemm.ranks, saved_ranks());
    if (!op.d_in) return;
    gemm.out = memory_.outputs.head(rows_);
    multiply(gemm);
    combine_rows(context_, order_, op.d_in, gemm.out, op.adds_to_d_in ? op.d_in : Tensor{}, {});
  }

 private:
  Tensor saved_gate_up() const { return op_.saved.view(0, rows_, 2 * op_.width()); }
  Tensor saved_ranks() const { return op_.saved.view(rows_ * 2 * op_.width(), rows_, op_.gate_up.rank()); }

  void multiply(const GroupedGemm& gemm) const {
    switch (kernel_) {
      case ExpertKernel::generic:
        return run_generic(context_, gemm);
      case ExpertKernel::gemv:
        return run_gemv(context_, gemm);
      case ExpertKernel::mma:
        return run_mma(context_, gemm);
      case ExpertKernel::sm90a:
        return run_sm90a(context_, gemm, memory_.panel);
    }
  }

  /// ranks = in · loraᵀ.
  void compute_ranks(const Tensor& ranks, const Rows& in, const Tensor& lora) const {
    const Tensor by_expert = lora.view(0, op_.experts(), ranks.cols * lora.cols);
    const GroupedGemm gemm{.order = order_, .out = ranks, .a = in, .b = {ranks.cols, lora.cols, by_expert}};
    if (kernel_ == ExpertKernel::generic || kernel_ == ExpertKernel::gemv) {
      multiply(gemm);
    } else {
      run_narrow(context_, gemm);
    }
    if (op_.adapters) keep_own_ranks(context_, order_, ranks, {op_.adapters, ranks.cols / op_.adapter_slots});
  }

  /// The module's GEMM, forward or for its input's gradient, but for the output. It computes LoRA's ranks for it.
  GroupedGemm with_ranks(const ExpertLinear& linear, Form form, const Rows& in, const Tensor& ranks) const {
    GroupedGemm gemm{.order = order_, .a = in, .b = linear.weight, .form = form, .cache_slots = op_.cache_slots};
    if (!linear.lora.a) return gemm;
    compute_ranks(ranks, in, form == Form::nt ? linear.lora.a : linear.lora.b);
    gemm.ranks = ranks;
    gemm.lora = form == Form::nt ? linear.lora.b : linear.lora.a;
    return gemm;
  }

  void add_gradients(const ExpertGradients& gradients, const Rows& dy, const Rows& x, const Tensor& d_ranks,
                     const Tensor& ranks) const {
    const auto add = [this](const GroupedOuterProduct& product) {
      if (product.out) kernel_ == ExpertKernel::generic ? run_generic(context_, product) : run_mma(context_, product);
    };
    add({.order = order_, .out = gradients.weight, .left = dy, .right = x, .add = !gradients.overwrites_weight});
    add({.order = order_, .out = gradients.lora.a, .left = {d_ranks}, .right = x});
    add({.order = order_, .out = gradients.lora.b, .left = {ranks}, .right = dy, .scale = gradients.lora_scale});
    if (gradients.bias) sum_by_expert(context_, order_, gradients.bias, dy);
  }

  /// Leaves their gradient in the place of the saved gates and ups.
  void down_backward(const ExpertsBackward& op) const {
    const Rows d_out{op.d_out, true};
    const Tensor hidden = memory_.hidden.head(rows_);
    const bool needs_hidden = op.down.weight || op.down.lora.a;
    const GroupedGluBackward glu{{needs_hidden ? hidden : Tensor{}, saved_gate_up(), GluFormula(op_)},
                                 op.d_weights.row<float>()};
    start_weight_gradients(context_, order_, glu.d_weights, op.d_out, op_.down.bias);
    GroupedGemm gemm = with_ranks(op_.down, Form::nn, d_out, memory_.d_ranks.view(0, rows_, op_.down.rank()));
    if (kernel_ == ExpertKernel::sm90a) {
      run_sm90a(context_, gemm, memory_.panel, glu);
    } else {
      gemm.out = hidden;
      multiply(gemm);
      run_glu(context_, order_, glu, hidden);
    }
    const Tensor ranks = memory_.ranks.view(0, rows_, op_.down.rank());
    if (op.down.lora.a) compute_ranks(ranks, {hidden}, op_.down.lora.a);
    add_gradients(op.down, d_out, {hidden}, gemm.ranks, ranks);
  }

  const Context& context_;
  const Experts& op_;
  ExpertKernel kernel_;
  ExpertsWorkspace memory_;
  int64_t rows_;
  Permutation order_;
};

}  // namespace

void run(const Context& context, const Experts& op) {
  ExpertPass(context, op, select_kernel(op, context.target, context.build), false).forward();
}

void run(const Context& context, const ExpertsBackward& op) {
  const bool is_aligned = in_packs(op.d_out.cols, op.d_out);
  const ExpertKernel kernel =
      is_aligned ? select_kernel(op.forward, context.target, context.build) : ExpertKernel::generic;
  ExpertPass(context, op.forward, kernel, true).backward(op);
}

}  // namespace onefit::cuda
