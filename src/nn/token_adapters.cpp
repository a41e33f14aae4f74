#include "nn/token_adapters.h"

#include <span>

#include "nn/lora.h"
#include "ops/ops.h"

namespace onefit {
namespace {

std::span<const TrainedRows::Run> runs_of(const Module& module) {
  return module.trained_rows ? module.trained_rows->runs : std::span<const TrainedRows::Run>();
}

Tensor place_of(const Module& module, const TrainedRows::Run& run) {
  return module.weight.matrix().row_range(run.first_token, run.rows.value.rows);
}

}  // namespace

void add_embedding_lora(Device& device, const Module& table, const Tensor& out, const Tensor& tokens) {
  if (!table.lora) return;
  const Tensor ranks = ranks_beside(out, *table.lora);
  device.run(GatherRows{ranks, table.lora->b, tokens});
  device.run(MatMul{out, ranks, table.lora->a, Form::nn, out});
}

void add_embedding_gradients(Device& device, const Module& table, const Tensor& dy, const Tensor& tokens,
                             int32_t padding_token) {
  for (const auto& [first_token, rows] : runs_of(table))
    device.run(ScatterRows{rows.grad, dy, tokens, padding_token, first_token});
  if (!table.lora) return;
  const Lora& lora = *table.lora;
  const LoraSlice& slice = lora.slices.front();
  const Tensor ranks = ranks_beside(dy, lora);
  device.run(GatherRows{ranks, lora.b, tokens});
  device.run(MatMul{slice.a.grad, ranks, dy, Form::tn, slice.a.grad});
  device.run(MatMul{.out = ranks, .a = dy, .b = lora.a, .scale = slice.shape.scale});
  device.run(ScatterRows{slice.b.grad, ranks, tokens, padding_token});
}

void add_head_row_gradients(Device& device, const Module& head, const Tensor& d_logits, const Tensor& hidden) {
  constexpr int64_t kAligned = 8;  // GEMMs want their operands to start and end at such columns
  for (const auto& [first_token, rows] : runs_of(head)) {
    const int64_t first = first_token / kAligned * kAligned;
    const int64_t count = round_up(first_token + rows.grad.rows, kAligned) - first;
    const Arena::Scope scope(device.arena());
    const Tensor wider = device.arena().take(Purpose::logits, DType::f32, count, hidden.cols);
    device.run(MatMul{wider, d_logits.col_range(first, count), hidden, Form::tn});
    device.run(Copy{.out = rows.grad, .in = wider.row_range(first_token - first, rows.grad.rows), .add = true});
  }
}

void read_trained_rows(Device& device, const Module& module) {
  for (const TrainedRows::Run& run : runs_of(module)) device.run(Copy{run.rows.value, place_of(module, run)});
}

void write_trained_rows(Device& device, const Module& module) {
  for (const TrainedRows::Run& run : runs_of(module)) device.run(Copy{place_of(module, run), run.rows.value});
}

TrainedRows make_trained_rows(const Parameter& masters, const std::vector<int32_t>& tokens) {
  TrainedRows trained{masters, {}};
  for (int64_t first = 0, end = 1; first < std::ssize(tokens); first = end++) {
    while (end < std::ssize(tokens) && tokens[end] == tokens[end - 1] + 1) ++end;
    trained.runs.push_back(
        {tokens[first], {masters.value.row_range(first, end - first), {masters.grad.row_range(first, end - first)}}});
  }
  return trained;
}

}  // namespace onefit
