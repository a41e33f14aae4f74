#include "nn/lora.h"

#include <cmath>
#include <numbers>

#include "base/random.h"
#include "ops/ops.h"

namespace onefit {
namespace {

Tensor ranks_beside(const Tensor& t, const LoraSlice& slice) {
  return t.col_range(t.cols + slice.first_rank, slice.a.value.rows);
}

Tensor a_of(const Lora& lora, const LoraSlice& slice) { return lora.a.row_range(slice.first_rank, slice.a.value.rows); }

/// As in PEFT, each slice has a dropout mask of its own.
uint64_t mask_key(const Lora& lora, const LoraSlice& slice) { return derive_key(lora.key, slice.whole_first_row); }

/// Runs a GEMM of all the module's ranks with their masks inside it, if the target has a kernel for that.
bool run_masked(Device& device, const Module& module, const LoraRows& rows, const MatMul& gemm, bool add = false) {
  const Lora& lora = *module.lora;
  DropoutMatMul op{gemm.out, gemm.a, gemm.b, gemm.form, {}, rows.dropout_keys, rows.dropout, 0, add};
  for (const LoraSlice& slice : lora.slices) op.runs.push_back({slice.a.value.rows, mask_key(lora, slice)});
  if (!can_fuse(device.target(), op)) return false;
  device.for_shards([&](int shard) {
    op.first_col = module.spec->first_col(shard);
    device.run(op);
  });
  return true;
}

/// Otherwise: calls `body(slice, scratch, mask)` for each slice.
template <class Body>
void for_masks(Device& device, const Module& module, const Tensor& x, const LoraRows& rows, const Body& body) {
  const Lora& lora = *module.lora;
  const Arena::Scope scope(device.arena());
  const Tensor scratch = device.arena().take(Purpose::activations, x.dtype, rows.capacity, x.cols).head(x.rows);
  for (const LoraSlice& slice : lora.slices) {
    body(slice, scratch, [&](const Tensor& out, const Tensor& in, bool add) {
      device.for_shards([&](int shard) {
        device.run(Dropout{out, in, rows.dropout_keys, mask_key(lora, slice), rows.dropout, add,
                           module.spec->first_col(shard)});
      });
    });
  }
}

void add_outer_product(Device& device, const Tensor& grad, const Tensor& left, const Tensor& right, float scale = 1) {
  device.run(MatMul{.out = grad, .a = left, .b = right, .form = Form::tn, .addend = grad, .scale = scale});
}

/// Computes the ranks beside `dy`, and adds to the gradients of B.
void expand_backward(Device& device, const Lora& lora, const Tensor& dy, const Tensor& x, const LoraRows& rows) {
  LoraExpandBackward op{{}, dy, ranks_beside(x, lora), lora.b, {}};
  for (const LoraSlice& slice : lora.slices)
    op.blocks.push_back({slice.b.grad, slice.first_row, slice.first_rank, slice.shape.scale});
  if (can_fuse(device.target(), op)) {
    const Arena::Scope scope(device.arena());
    op.d_ranks = device.arena().take(Purpose::activations, DType::f32, rows.capacity, lora.ranks()).head(dy.rows);
    device.run(Fill{op.d_ranks});
    device.run(op);
    return device.run(Copy{ranks_beside(dy, lora), op.d_ranks});
  }
  device.run(MatMul{ranks_beside(dy, lora), dy, lora.b, Form::nn});
  for (const LoraSlice& slice : lora.slices) {
    add_outer_product(device, slice.b.grad, dy.col_range(slice.first_row, slice.b.grad.rows), ranks_beside(x, slice),
                      slice.shape.scale);
  }
}

/// Those columns of a new A, row by row.
std::vector<float> gaussian_a(uint64_t key, int64_t rank, int64_t first_col, int64_t cols) {
  std::vector<float> a;
  a.reserve(rank * cols);
  for (int64_t row = 0; row < rank; ++row) {
    const uint64_t row_key = derive_key(key, row);
    for (auto col = static_cast<uint32_t>(first_col); col < first_col + cols; ++col) {
      // The Box-Muller transform.
      const float radius = std::sqrt(-2 * std::log(random_unit(row_key, 2 * col)));
      const float angle = 2 * std::numbers::pi_v<float> * random_unit(row_key, 2 * col + 1);
      a.push_back(radius * std::cos(angle) / static_cast<float>(rank));
    }
  }
  return a;
}

void init_expert_lora(Device& device, const Module& module, uint64_t key, bool gaussian) {
  const ModuleSpec& spec = *module.spec;
  const LoraSlice& slice = module.lora->slices[0];
  const Tensor a = expert_ranks(spec, slice.a.value, 0, slice.shape.rank);
  device.for_shards([&](int shard) {
    const int64_t first = spec.first_row(shard) / spec.expert_rows;
    if (!gaussian) return device.run(FillRandom{a, key, 0, 1 / std::sqrt(static_cast<float>(spec.cols)), first});
    for (int64_t expert = 0; expert < a.rows; ++expert)
      device.upload(a.row_range(expert, 1),
                    gaussian_a(derive_key(key, first + expert), slice.shape.rank, 0, spec.cols));
  });
}

/// Adds to the rows from `first` on, which may be those of several experts.
void add_expert_deltas(Device& device, const Tensor& out, const LoraSlice& lora, int64_t first) {
  const int64_t ranks = lora.shape.padded_rank();
  const int64_t each = lora.b.value.cols;
  for (int64_t done = 0; done < out.rows;) {
    const int64_t expert = (first + done) / each;
    const int64_t row = (first + done) % each;
    const Tensor part = out.row_range(done, std::min(out.rows - done, each - row));
    device.run(MatMul{part,
                      lora.b.value.row_range(expert * ranks, ranks).col_range(row, part.rows),
                      lora.a.value.row_range(expert * ranks, ranks),
                      Form::tn,
                      part,
                      {},
                      lora.shape.scale});
    done += part.rows;
  }
}

}  // namespace

void compute_ranks(Device& device, const Module& module, const Tensor& x, const LoraRows& rows) {
  if (!module.lora) return;
  const Lora& lora = *module.lora;
  if (!rows.dropout_keys) {
    device.run(MatMul{.out = ranks_beside(x, lora),
                      .a = x,
                      .b = lora.a,
                      .b_is_ready = true,
                      .batch_invariant = rows.batch_invariant});
    if (rows.adapters) device.run(KeepRanks{ranks_beside(x, lora), {rows.adapters, lora.slot_ranks}});
    return;
  }
  if (run_masked(device, module, rows, {ranks_beside(x, lora), x, lora.a})) return;
  for_masks(device, module, x, rows, [&](const LoraSlice& slice, const Tensor& dropped, const auto& mask) {
    mask(dropped, x, false);
    device.run(MatMul{ranks_beside(x, slice), dropped, a_of(lora, slice)});
  });
}

void add_lora_gradients(Device& device, const Module& module, const Tensor& dy, const Tensor& x, const LoraRows& rows) {
  const Lora& lora = *module.lora;
  expand_backward(device, lora, dy, x, rows);
  if (!rows.dropout_keys) return add_outer_product(device, lora.stacked_a.grad, ranks_beside(dy, lora), x);
  if (run_masked(device, module, rows, {lora.stacked_a.grad, ranks_beside(dy, lora), x, Form::tn})) return;
  for_masks(device, module, x, rows, [&](const LoraSlice& slice, const Tensor& dropped, const auto& mask) {
    mask(dropped, x, false);
    add_outer_product(device, slice.a.grad, ranks_beside(dy, slice), dropped);
  });
}

void lora_input_gradient(Device& device, const Module& module, const GradientOut& dx, const Tensor& dy,
                         const LoraRows& rows) {
  const Lora& lora = *module.lora;
  const MatMul gemm{dx.tensor, ranks_beside(dy, lora), lora.a, Form::nn, dx.add ? dx.tensor : Tensor{}};
  if (!rows.dropout_keys) return device.run(gemm);
  if (run_masked(device, module, rows, gemm, dx.add)) return;
  for_masks(device, module, dx.tensor, rows, [&](const LoraSlice& slice, const Tensor& d_dropped, const auto& mask) {
    device.run(MatMul{d_dropped, ranks_beside(dy, slice), a_of(lora, slice), Form::nn});
    mask(dx.tensor, d_dropped, dx.add || &slice != lora.slices.data());
  });
}

void refresh_lora(Device& device, const Lora& lora) {
  device.run(Copy{lora.a, lora.stacked_a.value});
  for (const LoraSlice& slice : lora.slices) {
    const Tensor& b = slice.b.value;
    device.run(
        Copy{lora.b.row_range(slice.first_row, b.rows).col_range(slice.first_rank, b.cols), b, slice.shape.scale});
  }
}

void init_lora(Device& device, const Module& module, uint64_t seed, bool gaussian) {
  for (const LoraSlice& slice : module.lora->slices) {
    const Tensor a = slice.a.value.head(slice.shape.rank);
    const uint64_t key = derive_key(derive_key(seed, Stream::adapter), module.lora->key + slice.whole_first_row);
    if (slice.experts > 0) return init_expert_lora(device, module, key, gaussian);
    const float radius = 1 / std::sqrt(static_cast<float>(whole_extent(module.spec->col_sharding, a.cols)));
    device.for_shards([&](int shard) {
      const int64_t first_col = module.spec->first_col(shard);
      gaussian ? device.upload(a, gaussian_a(key, a.rows, first_col, a.cols))
               : device.run(FillRandom{a, key, 0, radius, 0, first_col});
    });
  }
}

const LoraSlice* lora_of(const Module& module, const NamedTensor& weight) {
  if (!module.lora) return nullptr;
  for (const LoraSlice& slice : module.lora->slices) {
    if (weight.name == module.spec->weight_name({slice.name})) return &slice;
  }
  return nullptr;
}

void merge_rows(Device& device, const Tensor& out, const NamedTensor& weight, const LoraSlice* lora, int64_t first) {
  read_rows(device, out, weight, first);
  if (lora == nullptr) return;
  if (lora->experts > 0) return add_expert_deltas(device, out, *lora, first);
  device.run(
      MatMul{out, lora->b.value.row_range(first, out.rows), lora->a.value, Form::nn, out, {}, lora->shape.scale});
}

}  // namespace onefit
