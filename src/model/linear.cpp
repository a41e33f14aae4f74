#include "model/linear.h"

#include "ops/workspace.h"

namespace onefit {
namespace {

Tensor ranks_beside(const Tensor& t, const Lora& lora) { return t.col_range(t.cols, lora.ranks()); }
Tensor ranks_beside(const Tensor& t, const LoraSlice& slice) {
  return t.col_range(t.cols + slice.first_rank, slice.a.value.rows);
}
Tensor with_ranks(const Tensor& t, const Lora& lora) { return t.col_range(0, t.cols + lora.ranks()); }
Tensor down_of(const Lora& lora, const LoraSlice& slice) {
  return lora.down.row_range(slice.first_rank, slice.a.value.rows);
}

/// Calls `body(slice, scratch, mask)` for each slice. As in PEFT, each has a mask of its own.
template <class Body>
void for_masks(Device& device, const Lora& lora, const Tensor& x, const InputDropout& dropout, const Body& body) {
  const Arena::Scope scope(device.arena());
  const Tensor scratch = device.arena().take(Purpose::activations, x.dtype, dropout.capacity, x.cols).head(x.rows);
  for (const LoraSlice& slice : lora.slices) {
    body(slice, scratch, [&](const Tensor& out, const Tensor& in, bool add) {
      device.run(Dropout{out, in, dropout.row_keys, derive_key(lora.key, slice.first_row), dropout.rate, add});
    });
  }
}

void add_outer_product(Device& device, const Tensor& grad, const Tensor& left, const Tensor& right, float scale = 1) {
  device.run(MatMul{.out = grad, .a = left, .b = right, .form = Form::tn, .addend = grad, .scale = scale});
}

void add_lora_gradients(Device& device, const Lora& lora, const Tensor& dy, const Tensor& x,
                        const InputDropout& dropout) {
  device.run(MatMul{ranks_beside(dy, lora), dy, lora.up, Form::nn});
  for (const LoraSlice& slice : lora.slices) {
    add_outer_product(device, slice.b.grad, dy.col_range(slice.first_row, slice.b.grad.rows), ranks_beside(x, slice),
                      lora.scale);
  }
  if (!dropout.row_keys) return add_outer_product(device, lora.stacked_a.grad, ranks_beside(dy, lora), x);
  for_masks(device, lora, x, dropout, [&](const LoraSlice& slice, const Tensor& dropped, const auto& mask) {
    mask(dropped, x, false);
    add_outer_product(device, slice.a.grad, ranks_beside(dy, slice), dropped);
  });
}

}  // namespace

bool is_trained(const Module& module) { return module.weight.grad || (module.lora && module.lora->stacked_a.grad); }

void project_ranks(Device& device, const Module& module, const Tensor& x, const InputDropout& dropout) {
  if (!module.lora) return;
  const Lora& lora = *module.lora;
  if (!dropout.row_keys) return device.run(MatMul{ranks_beside(x, lora), x, lora.down});
  for_masks(device, lora, x, dropout, [&](const LoraSlice& slice, const Tensor& dropped, const auto& mask) {
    mask(dropped, x, false);
    device.run(MatMul{ranks_beside(x, slice), dropped, down_of(lora, slice)});
  });
}

FusedLinear as_fused(const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend) {
  const std::optional<Lora>& lora = module.lora;
  return {
      out, x, module.weight.value, module.bias.value, addend, lora ? lora->down : Tensor{}, lora ? lora->up : Tensor{}};
}

void project(Device& device, const Module& module, const Tensor& out, const Tensor& x, const Tensor& addend,
             const InputDropout& dropout) {
  const std::optional<Lora>& lora = module.lora;
  if (const FusedLinear fused = as_fused(module, out, x, addend); !lora && can_fuse(device.target(), fused)) {
    return device.run(fused);
  }
  project_ranks(device, module, x, dropout);
  if (lora && lora->wide)
    return device.run(MatMul{out, with_ranks(x, *lora), lora->wide, Form::nt, addend, module.bias.value});
  device.run(MatMul{out, x, module.weight.value, Form::nt, addend, module.bias.value});
  if (lora) device.run(MatMul{out, ranks_beside(x, *lora), lora->up, Form::nt, out});
}

void project_backward(Device& device, const Module& module, const Tensor& dx, bool add, const Tensor& dy,
                      const Tensor& x, const InputDropout& dropout) {
  const std::optional<Lora>& lora = module.lora;
  if (module.weight.grad) add_outer_product(device, module.weight.grad, dy, x);
  if (module.bias.grad) device.run(SumRows{module.bias.grad, dy});
  if (lora) add_lora_gradients(device, *lora, dy, x, dropout);
  if (!dx) return;

  const Tensor addend = add ? dx : Tensor{};
  if (lora && lora->tall && !dropout.row_keys)
    return device.run(MatMul{dx, with_ranks(dy, *lora), lora->tall, Form::nn, addend});
  device.run(MatMul{dx, dy, module.weight.value, Form::nn, addend});
  if (!lora) return;
  if (!dropout.row_keys) return device.run(MatMul{dx, ranks_beside(dy, *lora), lora->down, Form::nn, dx});
  for_masks(device, *lora, x, dropout, [&](const LoraSlice& slice, const Tensor& d_dropped, const auto& mask) {
    device.run(MatMul{d_dropped, ranks_beside(dy, slice), down_of(*lora, slice), Form::nn});
    mask(dx, d_dropped, true);
  });
}

}  // namespace onefit
