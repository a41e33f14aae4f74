#include "model/mixers/short_conv.h"

#include "model/branch.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// In prefill and decoding.
void convolve_cached(const Branch& branch, const ShortConv& whole) {
  const CacheAccess& cache = *branch.batch.cache;
  const auto run = [&](int64_t first, int64_t rows, const Tensor& starts, const StateTables& tables) {
    if (rows == 0) return;
    ShortConv op = whole;
    for (Tensor* t : {&op.out, &op.in, &op.positions}) *t = t->row_range(first, rows);
    op.starts = starts;
    op.state = {cache.pool, tables.read, tables.write, branch.state_offset()};
    branch.context.device.run(op);
  };
  const int64_t decoding = cache.decoding_rows();
  run(0, decoding, {}, cache.decode_states);
  run(decoding, whole.out.rows - decoding, whole.starts, cache.prefill_states);
}

}  // namespace

ShortConvMixer ShortConvMixer::add(const TableWriter& writer, const Options& options) {
  const int64_t hidden = writer.hidden_size;
  return {hidden, options.taps, writer.add_linear({{options.in, 3 * hidden}}, hidden, options.bias),
          writer.add({ModuleKind::filter, {{options.filter, hidden}}, options.taps, options.bias}),
          writer.add_linear({{options.out, hidden}}, hidden, options.bias)};
}

void ShortConvMixer::shard(ModuleTable& table, int shards) {
  const ShardSpec split = split_evenly(channels, shards, "convolution channels");
  table[in].make_column_parallel({split, split, split});
  table[filter].make_column_parallel({split});
  table[out].make_row_parallel(shards);
  channels = split.share;
}

Value& ShortConvMixer::forward(const Branch& branch) const {
  const NnContext& context = branch.context;
  const Batch& batch = branch.batch;
  const Module& conv = branch.model[filter];
  Value& bcx = linear(context, branch.model[in], branch.input());
  Value& mixed = context.tape.make(context.tape.take(bcx.data.rows, channels), bcx.wants_grad || conv.is_trained());
  const ShortConv op{mixed.data,
                     bcx.data,
                     conv.weight.matrix(),
                     conv.bias.value,
                     batch.positions,
                     batch.sequences.starts,
                     batch.sequences.parents};
  batch.cache ? convolve_cached(branch, op) : context.device.run(op);
  context.tape.record(mixed, {&bcx}, [op, &context, &conv, &bcx, &mixed] {
    const Tensor d_in = context.tape.gradient_of(bcx, /*spares_data=*/true).tensor;
    const Arena::Scope scope(context.device.arena());
    const Tensor d_weight = conv.weight_grad_beside_bias(context.device.arena());
    context.device.run(ShortConvBackward{d_in, d_weight, conv.bias.grad, mixed.grad, op});
  });
  return branch.output(out, mixed);
}

}  // namespace onefit
