#include "nn/projection.h"

#include "nn/dora.h"
#include "nn/lora.h"
#include "nn/panels.h"
#include "ops/kernel_selection.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// Where each shard has a part of `out`: `body(is_first)` makes it, and only the first adds what all of them have.
template <class Body>
void all_reduced(Device& device, bool is_sharded, const Tensor& out, const Body& body) {
  if (!is_sharded) return body(true);
  device.for_shards([&body](int shard) { body(shard == 0); });
  device.sum_over_shards(out);
}

/// Fuses the epilogue into the GEMM that finishes all of its input, if there is one.
class EpilogueFuser {
 public:
  EpilogueFuser(Device& device, const Epilogue& epilogue) : device_(device), epilogue_(epilogue) {}

  void run(const MatMul& gemm, bool finishes = true) {
    if (!epilogue_.op || !finishes) return device_.run(gemm);
    std::visit(
        [&]<class Next>(const Next& next) {
          device_.run(GemmEpilogue<Next>{gemm, next, epilogue_.keeps_output});
        },
        *epilogue_.op);
    epilogue_.op.reset();
  }

  void finish() { epilogue_.run(device_); }

 private:
  Device& device_;
  Epilogue epilogue_;
};

/// out = x · (W + B · A)ᵀ + addend + bias, given the ranks beside `x`.
void multiply(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend = {},
              const Tensor& bias = {}, const Epilogue& epilogue = {}) {
  const std::optional<Lora>& lora = module.lora;
  EpilogueFuser fuser(device, epilogue);
  if (!module.weight.is_dense()) {
    for_panels(device, module, x.dtype, lora ? Margin::b : Margin::none, [&](int64_t first, const Tensor& panel) {
      const auto part = [&](const Tensor& t) { return t ? t.col_range(first, panel.rows) : t; };
      fuser.run({part(out), x.col_range(0, panel.cols), panel, Form::nt, part(addend), part(bias)},
                panel.rows == out.cols);
    });
  } else if (lora && lora->wide) {
    fuser.run({out, with_ranks(x, *lora), lora->wide, Form::nt, addend, bias});
  } else {
    fuser.run({out, x, module.weight.matrix(), Form::nt, addend, bias}, !lora);
    if (lora) device.run(MatMul{out, ranks_beside(x, *lora), lora->b, Form::nt, out});
  }
  fuser.finish();
}

Tensor take_like(Device& device, const Tensor& t, const LoraRows& rows) {
  return device.arena().take(Purpose::activations, t.dtype, rows.capacity, t.cols, t.stride - t.cols).head(t.rows);
}

/// One shard's part.
void project_own(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
                 const Tensor& bias, const LoraRows& rows) {
  if (!module.gains()) {
    compute_ranks(device, module, x, rows);
    return multiply(device, module, out, x, addend, bias);
  }
  const Arena::Scope scope(device.arena());
  FusedLinear plain = as_fused(module, addend.data == out.data ? take_like(device, out, rows) : out, x, {}, {});
  plain.bias = {};
  if (rows.generating && can_fuse(device.target(), plain)) {
    device.run(plain);
  } else {
    compute_ranks(device, module, x, rows);
    multiply(device, module, plain.out, x);
  }
  device.run(Multiply{out, plain.out, module.gains(), addend, bias});
}

/// The gradient of the GEMM's output before DoRA's gains, in memory that it takes. That output is recomputed.
Tensor before_gains(Device& device, const Module& module, const Tensor& dy, const Tensor& x, const LoraRows& rows) {
  const Tensor product = take_like(device, dy, rows);
  const Tensor d_gains = device.arena().take(Purpose::activations, DType::f32, 1, dy.cols);
  multiply(device, module, product, x);
  gains_backward(device, *module.lora, product, dy, d_gains);
  return product;
}

void input_gradient(Device& device, const Module& module, const Tensor& dx, bool add, const Tensor& dy,
                    const LoraRows& rows, const Epilogue& epilogue) {
  const std::optional<Lora>& lora = module.lora;
  const bool rides = lora && !rows.dropout_keys && (lora->tall || !module.weight.is_dense());
  if (lora && !rides) lora_input_gradient(device, module, {dx, std::exchange(add, true)}, dy, rows);
  const Tensor addend = add ? dx : Tensor{};
  EpilogueFuser fuser(device, epilogue);
  if (!module.weight.is_dense()) {
    for_panels(device, module, dx.dtype, rides ? Margin::a : Margin::none, [&](int64_t first, const Tensor& panel) {
      fuser.run({dx, dy.col_range(first, panel.rows), panel, Form::nn, first == 0 ? addend : dx},
                first + panel.rows >= dy.cols);
    });
  } else {
    fuser.run({dx, rides ? with_ranks(dy, *lora) : dy, rides ? lora->tall : module.weight.matrix(), Form::nn, addend});
  }
  fuser.finish();
}

}  // namespace

void Epilogue::run(Device& device) const {
  if (op) std::visit([&device](const auto& next) { device.run(next); }, *op);
}

FusedLinear as_fused(const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
                     const Tensor& adapters) {
  const std::optional<Lora>& lora = module.lora;
  FusedLinear op{.out = out,
                 .in = x,
                 .bias = module.bias.value,
                 .addend = addend,
                 .lora_a = lora ? lora->a : Tensor{},
                 .lora_b = lora ? lora->b : Tensor{},
                 .adapters = lora ? RowAdapters{adapters, lora->slot_ranks} : RowAdapters{},
                 .upcoming = module.upcoming};
  module.weight.attach(op);
  return op;
}

void run_fused(Device& device, const Module& module, FusedLinear op) {
  all_reduced(device, module.spec->is_row_parallel(), op.out, [&](bool is_first) {
    if (!is_first) op.addend = op.bias = {};
    device.run(op);
  });
}

void project(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
             const LoraRows& rows) {
  if (!module.lora && module.weight.is_dense() && x.rows <= kFusedRows) {
    const FusedLinear fused = as_fused(module, out, x, addend, {});
    if (can_fuse(device.target(), fused)) return run_fused(device, module, fused);
  }
  all_reduced(device, module.spec->is_row_parallel(), out, [&](bool is_first) {
    project_own(device, module, out, x, is_first ? addend : Tensor{}, is_first ? module.bias.value : Tensor{}, rows);
  });
}

void project_then(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Epilogue& epilogue,
                  const LoraRows& rows) {
  if (!epilogue.op || module.gains() || module.spec->is_row_parallel() || x.rows <= kFusedRows) {
    project(device, module, out, x, {}, rows);
    return epilogue.run(device);
  }
  compute_ranks(device, module, x, rows);
  multiply(device, module, out, x, {}, module.bias.value, epilogue);
}

void project_backward(Device& device, const Module& module, const GradientOut& dx, const Tensor& dy, const Tensor& x,
                      const LoraRows& rows, const Epilogue& epilogue) {
  const Arena::Scope scope(device.arena());
  const Tensor d_product = module.gains() ? before_gains(device, module, dy, x, rows) : dy;
  if (const Tensor& grad = module.weight_grad)
    device.run(MatMul{grad, d_product, x, Form::tn, module.weight_grad.take_stale() ? Tensor{} : grad});
  if (module.bias.grad) device.run(SumRows{module.bias.grad, d_product});
  if (module.lora) add_lora_gradients(device, module, d_product, x, rows);
  if (!dx.tensor) return;
  all_reduced(device, module.spec->is_column_parallel(), dx.tensor, [&](bool is_first) {
    input_gradient(device, module, dx.tensor, dx.add && is_first, d_product, rows, epilogue);
  });
}

}  // namespace onefit
