#include "nn/projection.h"

#include <algorithm>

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
  EpilogueFuser(Device& device, const Epilogue& epilogue, const LoraRows& rows)
      : device_(device), epilogue_(epilogue), rows_(rows) {}

  void run(MatMul gemm, bool finishes = true) {
    gemm.batch_invariant = rows_.batch_invariant && gemm.form == Form::nt;  // The backward pass may use split-K.
    if (!epilogue_.op || !finishes) return device_.run(gemm);
    std::visit(
        [&]<class Next>(const Next& next) {
          device_.run(GemmEpilogue<Next>{gemm, next, epilogue_.keeps_output});
        },
        *epilogue_.op);
    epilogue_.op.reset();
  }

  void run_fp8(Fp8MatMul gemm, bool finishes) {
    const auto take = [&](const auto& next) {
      if constexpr (std::is_constructible_v<decltype(Fp8MatMul::epilogue), decltype(next)>) gemm.epilogue = next;
    };
    if (epilogue_.op && finishes) std::visit(take, *epilogue_.op);
    gemm.keeps_output = epilogue_.keeps_output;
    // Its workspace grows with the rows, but a plan is measured with any number of them, and must hold for the most.
    Fp8MatMul largest = gemm;
    largest.gemm.a.rows = std::max(rows_.capacity, gemm.gemm.a.rows);
    const Target& target = device_.target();
    const Arena::Scope scope(device_.arena());
    device_.arena().take(Purpose::workspace, DType::u8, 1,
                         Fp8Workspace::bytes(largest, target) - Fp8Workspace::bytes(gemm, target));
    device_.run(gemm);
    if (gemm.epilogue) epilogue_.op.reset();
  }

  void finish() { epilogue_.run(device_); }

 private:
  Device& device_;
  Epilogue epilogue_;
  const LoraRows& rows_;
};

/// The GEMM with the module's first slices, as many as the device multiplies in FP8. Its `b` may have no rows.
Fp8MatMul in_fp8(const Device& device, const Module& module, MatMul gemm) {
  const bool suits = multiplies_in_fp8(device.target(), gemm.a.dtype) && gemm.out.dtype == gemm.a.dtype &&
                     in_packs(8, gemm.out, gemm.a, gemm.addend, gemm.bias);
  Fp8MatMul op{gemm, suits ? module.weight.leading_fp8_slices() : std::vector<Fp8Matrix>()};
  op.gemm.b.rows = 0;
  for (const Fp8Matrix& slice : op.weights) op.gemm.b.rows += slice.rows;
  return op;
}

void multiply_quantized(EpilogueFuser& fuser, Device& device, const Module& module, const MatMul& whole) {
  const std::optional<Lora>& lora = module.lora;
  const auto part = [&whole](int64_t first, const Tensor& a, const Tensor& b) {
    const auto cols = [&](const Tensor& t) { return t ? t.col_range(first, b.rows) : t; };
    return MatMul{cols(whole.out), a, b, Form::nt, cols(whole.addend), cols(whole.bias)};
  };
  Fp8MatMul fp8 = in_fp8(device, module, whole);
  const int64_t done = fp8.gemm.b.rows;
  if (done > 0) {
    fp8.gemm = part(0, whole.a, fp8.gemm.b);
    if (lora) {
      fp8.ranks = ranks_beside(whole.a, *lora);
      fp8.lora = lora->b.head(done);
    }
    fuser.run_fp8(fp8, done == whole.out.cols);
  }
  for_panels(device, module, whole.a.dtype, lora ? Margin::b : Margin::none, done,
             [&](int64_t first, const Tensor& panel) {
               fuser.run(part(first, whole.a.col_range(0, panel.cols), panel), panel.rows == whole.out.cols);
             });
}

/// dx = dy · W + addend, and LoRA's part if it `rides`.
void input_gradient_quantized(EpilogueFuser& fuser, Device& device, const Module& module, const MatMul& whole,
                              bool rides) {
  const Tensor& dx = whole.out;
  const Tensor& dy = whole.a;
  Fp8MatMul fp8 = in_fp8(device, module, whole);
  const int64_t done = fp8.gemm.b.rows;
  if (done > 0) {
    fp8.gemm.a = dy.col_range(0, done);
    if (rides && done == dy.cols) {
      fp8.ranks = ranks_beside(dy, *module.lora);
      fp8.lora = module.lora->a;
    }
    fuser.run_fp8(fp8, done == dy.cols);
  }
  for_panels(device, module, dx.dtype, rides ? Margin::a : Margin::none, done, [&](int64_t first, const Tensor& panel) {
    fuser.run({dx, dy.col_range(first, panel.rows), panel, Form::nn, first == 0 ? whole.addend : dx},
              first + panel.rows >= dy.cols);
  });
}

/// out = x · (W + B · A)ᵀ + addend + bias, given the ranks beside `x`.
void multiply(Device& device, const Module& module, const Tensor& out, const Tensor& x, const LoraRows& rows,
              const Tensor& addend = {}, const Tensor& bias = {}, const Epilogue& epilogue = {}) {
  const std::optional<Lora>& lora = module.lora;
  EpilogueFuser fuser(device, epilogue, rows);
  if (!module.weight.is_dense()) {
    multiply_quantized(fuser, device, module, {out, x, module.weight.matrix(), Form::nt, addend, bias});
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

/// cuBLASLt rounds differently when it adds in place, which a pass that records never does.
Tensor addend_as_in_training(Device& device, const Tensor& addend, const Tensor& out, const LoraRows& rows) {
  if (!rows.batch_invariant || addend.data != out.data || !is_half_precision(out.dtype)) return addend;
  const Tensor copy = take_like(device, addend, rows);
  device.run(Copy{copy, addend});
  return copy;
}

/// One shard's part.
void project_own(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
                 const Tensor& bias, const LoraRows& rows) {
  const Arena::Scope scope(device.arena());
  if (!module.gains()) {
    compute_ranks(device, module, x, rows);
    return multiply(device, module, out, x, rows, addend_as_in_training(device, addend, out, rows), bias);
  }
  FusedLinear plain = as_fused(module, addend.data == out.data ? take_like(device, out, rows) : out, x, {}, {});
  plain.bias = {};
  if (rows.may_fuse && can_fuse(device.target(), plain)) {
    device.run(plain);
  } else {
    compute_ranks(device, module, x, rows);
    multiply(device, module, plain.out, x, rows);
  }
  device.run(Multiply{out, plain.out, module.gains(), addend, bias});
}

/// The gradient of the GEMM's output before DoRA's gains, in memory that it takes. That output is recomputed.
Tensor before_gains(Device& device, const Module& module, const Tensor& dy, const Tensor& x, const LoraRows& rows) {
  const Tensor product = take_like(device, dy, rows);
  const Tensor d_gains = device.arena().take(Purpose::activations, DType::f32, 1, dy.cols);
  multiply(device, module, product, x, rows);
  gains_backward(device, *module.lora, product, dy, d_gains);
  return product;
}

void input_gradient(Device& device, const Module& module, const Tensor& dx, bool add, const Tensor& dy,
                    const LoraRows& rows, const Epilogue& epilogue) {
  const std::optional<Lora>& lora = module.lora;
  const bool rides = lora && !rows.dropout_keys && (lora->tall || !module.weight.is_dense());
  if (lora && !rides) lora_input_gradient(device, module, {dx, std::exchange(add, true)}, dy, rows);
  const Tensor addend = add ? dx : Tensor{};
  EpilogueFuser fuser(device, epilogue, rows);
  if (!module.weight.is_dense()) {
    input_gradient_quantized(fuser, device, module, {dx, dy, module.weight.matrix(), Form::nn, addend}, rides);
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
                 .adapters = lora ? RowAdapters{adapters, lora->slot_ranks} : RowAdapters{}};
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
  if (!module.lora && module.weight.is_dense() && out.dtype == x.dtype && (x.rows <= kFusedRows || rows.may_fuse)) {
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
  multiply(device, module, out, x, rows, {}, module.bias.value, epilogue);
}

void project_backward(Device& device, const Module& module, const GradientOut& dx, const Tensor& dy, const Tensor& x,
                      const LoraRows& rows, const Epilogue& epilogue) {
  const Arena::Scope scope(device.arena());
  const Tensor d_product = module.gains() ? before_gains(device, module, dy, x, rows) : dy;
  if (const Tensor& grad = module.weight_grad)
    device.run(MatMul{grad, d_product, x, Form::tn, module.weight_grad.take_stale() ? Tensor{} : grad});
  if (module.bias.grad) device.run(SumRows{module.bias.grad, dy});
  if (module.lora) add_lora_gradients(device, module, d_product, x, rows);
  if (!dx.tensor) return;
  all_reduced(device, module.spec->is_column_parallel(), dx.tensor, [&](bool is_first) {
    input_gradient(device, module, dx.tensor, dx.add && is_first, d_product, rows, epilogue);
  });
}

}  // namespace onefit
