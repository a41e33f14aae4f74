#include "nn/embedding.h"

#include <cmath>

#include "nn/token_adapters.h"
#include "ops/ops.h"

namespace onefit {

Value& embed_tokens(const NnContext& context, const Module& table, const EmbeddingSpec& spec, const Tensor& tokens,
                    std::span<const Noise> noises) {
  Device& device = context.device;
  Value& out = context.tape.make(context.tape.take(tokens.rows, table.spec->cols), table.is_trained());
  const bool is_sharded = table.spec->is_column_parallel();
  const bool is_noisy = !noises.empty();
  if (is_sharded || is_noisy) device.run(Fill{with_spare_cols(out.data)});
  // The embeddings are added onto the noise, which so needs no memory. It is counted once, and is not to be scaled.
  const float unit = 1 / (std::sqrt(static_cast<float>(out.data.cols)) * spec.scale);
  device.for_shards([&](int shard) {
    for (const auto& [first_row, rows, key, size] : noises) {
      device.run(FillRandom{out.data.row_range(first_row, rows), key, 0, is_sharded && shard > 0 ? 0 : size * unit});
    }
    device.run(GatherRows{out.data, table.weight.matrix(), tokens, is_noisy, table.spec->first_row(shard)});
  });
  if (is_sharded) device.sum_over_shards(out.data);
  add_embedding_lora(device, table, out.data, tokens);
  const auto scale = [&device, factor = spec.scale * spec.stream_scale * spec.multiplier](const Tensor& t) {
    if (factor != 1) device.run(Copy{t, t, factor});
  };
  scale(out.data);
  context.tape.record(out, {}, [=, &device, &table, &out] {
    scale(out.grad);
    add_embedding_gradients(device, table, out.grad, tokens, spec.padding_token);
    if (!table.weight_grad) return;
    table.weight_grad.clear_stale(device);
    device.for_shards([&](int shard) {
      device.run(ScatterRows{table.weight_grad, out.grad, tokens, spec.padding_token, table.spec->first_row(shard)});
    });
  });
  return out;
}

void add_positions(const NnContext& context, const Module& table, int64_t offset, const Tensor& positions, Value& x) {
  const auto from_offset = [offset](const Tensor& t) { return t.row_range(offset, t.rows - offset); };
  context.device.run(GatherRows{x.data, from_offset(table.weight.matrix()), positions, true});
  if (!table.is_trained()) return;
  x.wants_grad = context.tape.is_recording();
  context.tape.record(x, {}, [=, &context, &table, &x] {
    context.device.run(ScatterRows{from_offset(table.weight_grad), x.grad, positions});
  });
}

Value& select_rows(const NnContext& context, Value& x, const Tensor& indices) {
  Value& out = context.tape.make(context.tape.take(indices.rows, x.data.cols), x.wants_grad);
  context.device.run(GatherRows{out.data, x.data, indices});
  context.tape.record(out, {&x}, [=, &context, &x, &out] {
    const auto [dx, add] = context.tape.gradient_of(x);
    if (!add) context.device.run(Fill{with_spare_cols(dx)});
    context.device.run(ScatterRows{dx, out.grad, indices});
  });
  return out;
}

}  // namespace onefit
