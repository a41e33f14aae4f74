#include "model/mixers/delta_net.h"

#include "model/branch.h"
#include "ops/ops.h"

namespace onefit {
namespace {

static_assert(kStateRowBytes == kDeltaStateAlignment);

/// In prefill and decoding.
void recur_cached(const Branch& branch, const GatedDeltaNet& whole) {
  const CacheAccess& cache = *branch.batch.cache;
  const auto run = [&](int64_t first, int64_t rows, const Tensor& starts, const StateTables& tables) {
    if (rows == 0) return;
    GatedDeltaNet op = whole;
    op.positions = branch.batch.positions;
    for (Tensor* t : {&op.out, &op.readout, &op.in, &op.positions}) *t = t->row_range(first, rows);
    op.sequences.starts = starts;
    op.state = {cache.pool, tables.read, tables.write, branch.state_offset()};
    branch.context.device.run(op);
  };
  const int64_t decoding = cache.decoding_rows();
  run(0, decoding, {}, cache.decode_states);
  run(decoding, whole.out.rows - decoding, whole.sequences.starts, cache.prefill_states);
}

}  // namespace

DeltaNetMixer DeltaNetMixer::add(const TableWriter& writer, const DeltaHeads& heads, const std::string& prefix) {
  TableWriter own = writer;
  own.prefix += prefix;
  own.norm.gain_offset = 0;
  return {.heads = heads,
          .in = own.add_linear({{"in_proj_qkv", heads.channels()},
                                {"in_proj_z", heads.value_cols()},
                                {"in_proj_b", heads.value},
                                {"in_proj_a", heads.value}},
                               own.hidden_size),
          .filter = own.add({ModuleKind::filter, {{"conv1d", heads.channels()}}, heads.taps}),
          .a_log = own.add_parameter("A_log", heads.value),
          .dt_bias = own.add_parameter("dt_bias", heads.value),
          .norm = own.add_norm("norm", heads.value_dim),
          .out = own.add_linear({{"out_proj", own.hidden_size}}, heads.value_cols())};
}

void DeltaNetMixer::shard(ModuleTable& table, int shards) {
  const DeltaHeads whole = heads;
  heads.key = static_cast<int>(split_evenly(whole.key, shards, "key heads of linear attention").share);
  heads.value /= shards;
  const ShardSpec keys{whole.key_cols(), heads.key_cols()};
  const ShardSpec values{whole.value_cols(), heads.value_cols()};
  const ShardSpec gates{whole.value, heads.value};
  table[in].make_column_parallel({keys, keys, values, values, gates, gates});
  table[filter].make_column_parallel({keys, keys, values});
  for (const ModuleId id : {a_log, dt_bias, out}) table[id].make_row_parallel(shards);
  table[norm].has_partial_gradient = true;
}

Value& DeltaNetMixer::forward(const Branch& branch) const {
  const NnContext& context = branch.context;
  const Model& model = branch.model;
  Tape& tape = context.tape;
  const DeltaNetWeights weights{model[filter].weight.matrix(), model[a_log].weight.matrix(),
                                model[dt_bias].weight.matrix(), model[norm].weight.matrix()};
  const DeltaNetWeights grads{model[filter].weight_grad, model[a_log].weight_grad, model[dt_bias].weight_grad,
                              model[norm].weight_grad};
  Value& projected = linear(context, model[in], branch.input());
  const int64_t rows = projected.data.rows;
  Value& mixed = tape.make(tape.take(rows, heads.value_cols()),
                           projected.wants_grad || grads.filter || grads.a_log || grads.dt_bias || grads.norm);
  const GatedDeltaNet op{.out = mixed.data,
                         .readout = mixed.wants_grad ? tape.take(rows, heads.value_cols()) : mixed.data,
                         .in = projected.data,
                         .weights = weights,
                         .heads = heads,
                         .epsilon = model[norm].spec->norm.epsilon,
                         .sequences = branch.batch.sequences};
  branch.batch.cache ? recur_cached(branch, op) : context.device.run(op);
  tape.record(mixed, {&projected}, [op, grads, &context, &projected, &mixed] {
    const Tensor d_in = projected.wants_grad ? context.tape.gradient_of(projected, /*spares_data=*/true).tensor
                                             : context.tape.take(op.in.rows, op.in.cols);
    context.device.run(GatedDeltaNetBackward{d_in, grads, mixed.grad, op});
  });
  return branch.output(out, mixed);
}

}  // namespace onefit
