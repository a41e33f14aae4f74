#include "nn/linear.h"

#include "nn/lora.h"
#include "nn/norm.h"
#include "ops/kernel_selection.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// With `unrounded`, whether it can also add to that.
bool fuses(const NnContext& context, const Module& module, const Tensor& x, const Tensor& unrounded = {}) {
  FusedLinear op = as_fused(module, {}, x, {}, {});
  op.unrounded = unrounded;
  return context.rows.may_fuse && !module.gains() && !(unrounded && module.spec->is_row_parallel()) &&
         can_fuse(context.device.target(), op);
}

const Tensor& in_compute_dtype(const Value& x) { return x.rounded ? x.rounded : x.data; }

void backward(const NnContext& context, const Module& module, Value& x, const Tensor& dy) {
  const LoraRows rows = context.rows_of(x);
  // Another module that reads `x` has put its own ranks there since.
  if (module.lora && std::exchange(x.spare_cols_owner, &module) != &module)
    compute_ranks(context.device, module, x.data, rows);
  const GradientOut dx = context.tape.gradient_of(x);
  Epilogue epilogue;
  if (x.pending_backward && dx.tensor && !dx.add && x.readers == 0 && !module.spec->is_column_parallel()) {
    x.pending_backward->d_out = dx.tensor;
    epilogue.op = *std::exchange(x.pending_backward, {});
  }
  project_backward(context.device, module, dx, dy, x.data, rows, epilogue);
}

void claim_spare_cols(const Module& module, Value& x) {
  if (module.lora) x.spare_cols_owner = &module;
}

/// One application of a linear module to a normed input, fused or not.
class Call {
 public:
  Call(const NnContext& context, const Module& module, NormedInput in)
      : context_(context),
        module_(module),
        norm_(in.norm),
        fuses_norm_(norm_ != nullptr && !norm_->spec->norm.layer_norm && !context.normed_stream &&
                    !in.x.has_unfused_norm && fuses(context, module, in_compute_dtype(in.x))),
        x_(norm_ == nullptr || fuses_norm_ ? in.x : norm(context, *norm_, in.x)),
        is_fused_(fuses(context, module, in_compute_dtype(x_))) {}

  bool is_fused() const { return is_fused_; }

  Value& make_output(int64_t cols) const {
    return context_.tape.make(context_.tape.take(x_.data.rows, cols), x_.wants_grad || module_.is_trained());
  }

  /// A fused call whose output has half the columns applies `function` to the gate.
  void run(Value& out, const Epilogue& epilogue, Activation function = Activation::silu) const {
    const LoraRows rows = context_.rows_of(x_);
    if (is_fused_) {
      FusedLinear op = as_fused(module_, out.data, in_compute_dtype(x_), {}, rows.adapters);
      op.function = function;
      if (fuses_norm_) {
        op.norm_weight = norm_->weight.matrix();
        op.epsilon = norm_->spec->norm.scaled_epsilon();
        op.gain_offset = norm_->spec->norm.gain_offset;
      }
      run_fused(context_.device, module_, op);
      return epilogue.run(context_.device);
    }
    project_then(context_.device, module_, out.data, x_.data, epilogue, rows);
    claim_spare_cols(module_, x_);
    context_.tape.record(out, {&x_}, [&context = context_, &module = module_, &x = x_, &out] {
      backward(context, module, x, out.grad);
    });
  }

 private:
  const NnContext& context_;
  const Module& module_;
  const Module* norm_;
  bool fuses_norm_;
  Value& x_;
  bool is_fused_;
};

}  // namespace

Value& linear(const NnContext& context, const Module& module, NormedInput in, const InPlaceEpilogue& epilogue) {
  const Call call(context, module, in);
  Value& out = call.make_output(module.spec->padded_rows());
  call.run(out, epilogue ? epilogue(out.data) : Epilogue{});
  return out;
}

Value& linear_activate(const NnContext& context, const Module& module, NormedInput in, Activation function, bool gated,
                       float scale) {
  const Call call(context, module, in);
  const int64_t cols = module.spec->rows();
  const bool fuses_glu = call.is_fused() && gated && has_fused_glu(function) && scale == 1;
  Value& product = call.make_output(fuses_glu ? cols / 2 : cols);
  if (fuses_glu) {
    call.run(product, {}, function);
    return product;
  }
  Value& out = call.make_output(gated ? cols / 2 : cols);
  call.run(product, {Activate{out.data, product.data, function, scale}, product.wants_grad});
  out.pending_backward = {product.data, {}, function, scale};
  context.tape.record(out, {&product}, [&context, &product, &out] {
    Tape::gradient_over(product);
    if (!out.pending_backward) return;
    out.pending_backward->d_out = out.grad;
    context.device.run(*out.pending_backward);
  });
  return out;
}

Value& add_linear(const NnContext& context, Value& residual, const Module& module, Value& x, bool ends_block) {
  expect(&residual != &x, "a branch between the residual stream and what is added to it");
  Tape& tape = context.tape;
  const LoraRows rows = context.rows_of(x);
  Value& out = tape.make(tape.is_recording() ? tape.take(x.data.rows, residual.data.cols) : residual.data,
                         x.wants_grad || residual.wants_grad || module.is_trained());
  const bool is_wide = out.data.dtype != x.data.dtype;
  if (tape.is_recomputing() && ends_block) {
    compute_ranks(context.device, module, x.data, rows);
  } else if (!is_wide && fuses(context, module, x.data)) {
    run_fused(context.device, module, as_fused(module, out.data, x.data, residual.data, rows.adapters));
  } else if (is_wide && fuses(context, module, x.data, out.data)) {
    out.rounded = context.rounded_stream.head(x.data.rows);
    FusedLinear op = as_fused(module, out.rounded, x.data, {}, rows.adapters);
    op.unrounded = out.data;
    run_fused(context.device, module, op);
  } else {
    project(context.device, module, out.data, x.data, residual.data, rows);
  }
  claim_spare_cols(module, x);
  tape.record(out, {&residual, &x}, [&context, &module, &residual, &x, &out] {
    backward(context, module, x, out.grad);
    context.tape.accumulate(residual, out.grad);
  });
  return out;
}

}  // namespace onefit
