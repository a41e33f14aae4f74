#include "model/mixers/attention.h"

#include "model/branch.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// With fewer KV heads than shards, each lies on several.
ShardSpec shard_keys(const Heads& heads, int shards) {
  if (shards % heads.kv == 0) return {heads.kv_cols(), heads.dim, shards / heads.kv};
  return {heads.kv_cols(), split_evenly(heads.kv, shards, "KV heads, or be a multiple of them").share * heads.dim};
}

Rope rope_of(const SelfAttention& attention, const Branch& branch, const Tensor& qkv) {
  const Heads& heads = attention.heads;
  const Tensor q = qkv.col_range(0, heads.query_cols());
  const Tensor k = qkv.col_range(q.cols, heads.kv_cols());
  Rope rope{qkv, q, k, qkv.col_range(q.cols + k.cols, k.cols), branch.batch.positions, {}, heads};
  if (const auto& table = attention.rope_table) {
    rope.frequencies = branch.model.frequencies(*table);
    rope.amplitude = branch.model.spec().rope_tables[*table].amplitude;
  }
  return rope;
}

Rope rows_of(Rope rope, int64_t first, int64_t count) {
  for (Tensor* t : {&rope.out, &rope.q, &rope.k, &rope.v, &rope.positions, &rope.slots})
    *t = t->row_range(first, count);
  return rope;
}

/// Over packed segments, in training and scoring.
void attend(const Branch& branch, Value& out, Value& qkv, const Rope& rope, bool is_rotated) {
  Device& device = branch.context.device;
  const Batch& batch = branch.batch;
  const Tensor lse = device.arena().take(Purpose::activations, DType::f32, batch.capacity, rope.heads.query);
  const Attention attention{out.data, lse.head(out.data.rows), rope.q, rope.k, rope.v, batch.sequences, rope.heads};
  if (rope.frequencies && !is_rotated) device.run(rope);
  device.run(attention);
  out.is_saved = true;
  branch.context.tape.record(out, {&qkv}, [=, &device, &qkv, &out] {
    Tape::gradient_over(qkv);
    AttentionBackward backward{rope.q, rope.k, rope.v, out.grad, attention};
    if (rope.frequencies) backward.rope = rope;
    device.run(backward);
  });
}

/// Through the KV cache, in prefill and decoding.
void attend_cached(const Branch& branch, const Tensor& out, Rope rope) {
  Device& device = branch.context.device;
  const CacheAccess& cache = *branch.batch.cache;
  const Heads& heads = rope.heads;
  const KvAccess kv = cache.kv(branch.sublayer.index, heads);
  rope.cache = kv.cache;
  rope.slots = kv.slots;

  const int64_t decoding = cache.decoding_rows();
  const int64_t prefill = out.rows - decoding;
  // First, since a decoding row may share pages that a prompt of this step fills.
  if (prefill > 0) device.run(rows_of(rope, decoding, prefill));
  if (decoding > 0) {
    const Rope own = rows_of(rope, 0, decoding);
    device.run(PagedAttention{out.head(decoding), own.q, kv.cache, own.positions, kv.decode_starts, kv.pages, heads,
                              cache.max_length, own, kv.shared});
  }
  if (prefill == 0) return;
  const Rope own = rows_of(rope, decoding, prefill);
  device.run(PagedPrefill{out.row_range(decoding, prefill), own.q, kv.cache, own.positions, kv.prefill_starts, kv.pages,
                          branch.batch.sequences, heads});
}

}  // namespace

SelfAttention SelfAttention::add(const TableWriter& writer, const Heads& heads, const Options& options) {
  const std::vector<std::string>& names = options.qkv;
  std::vector<Slice> slices{{names[0], heads.query_cols() + 2 * heads.kv_cols()}};
  if (names.size() > 1)
    slices = {{names[0], heads.query_cols()}, {names[1], heads.kv_cols()}, {names[2], heads.kv_cols()}};
  return {heads, writer.add_linear(slices, writer.hidden_size, options.qkv_bias),
          writer.add_linear({{options.out, writer.hidden_size}}, heads.query_cols(), options.out_bias)};
}

void SelfAttention::add_qk_norm(const TableWriter& writer, const std::string& query_name, const std::string& key_name) {
  query_norm = writer.add_norm(query_name, heads.dim);
  key_norm = writer.add_norm(key_name, heads.dim);
}

void SelfAttention::shard(ModuleTable& table, int shards) {
  const ShardSpec queries{heads.query_cols(), split_evenly(heads.query, shards, "attention heads").share * heads.dim};
  const ShardSpec keys = shard_keys(heads, shards);
  table[qkv].make_column_parallel({queries, keys, keys});
  table[out].make_row_parallel(shards);
  if (query_norm) table[*query_norm].has_partial_gradient = table[*key_norm].has_partial_gradient = true;
  heads.query /= shards;
  heads.kv = static_cast<int>(keys.share / heads.dim);
}

Value& SelfAttention::forward(const Branch& branch) const {
  const NnContext& context = branch.context;
  const Model& model = branch.model;
  // With a cache, RoPE is fused into the op that writes it.
  const bool rope_is_epilogue = rope_table && !query_norm && !branch.batch.cache;
  Value* x = &linear(context, model[qkv], branch.input(), [&](const Tensor& product) {
    return rope_is_epilogue ? Epilogue{rope_of(*this, branch, product)} : Epilogue{};
  });
  if (query_norm)
    x = &norm_heads(context, model[*query_norm], model[*key_norm], *x, heads.query_cols(), heads.kv_cols());
  const Rope rope = rope_of(*this, branch, x->data);
  Value& mixed = context.tape.make(context.tape.take(rope.q.rows, rope.q.cols), x->wants_grad);
  branch.batch.cache ? attend_cached(branch, mixed.data, rope) : attend(branch, mixed, *x, rope, rope_is_epilogue);
  return branch.output(out, mixed);
}

}  // namespace onefit
