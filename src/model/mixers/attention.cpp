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

/// In place, on [q, k, v] of the heads that the sublayer projects itself.
Rope rope_of(const SelfAttention& attention, const Branch& branch, const Tensor& qkv) {
  Heads heads = attention.heads;
  if (attention.kv_source) heads.kv = 0;
  const Tensor q = qkv.col_range(0, heads.query_cols());
  const Tensor k = qkv.col_range(q.cols, heads.kv_cols());
  const Tensor& positions = branch.batch.rope_positions ? branch.batch.rope_positions : branch.batch.positions;
  Rope rope{qkv, q, k, qkv.col_range(q.cols + k.cols, k.cols), positions, {}, heads};
  if (const auto& table = attention.rope_table) {
    rope.frequencies = branch.model.frequencies(*table, positions.cols);
    rope.amplitude = branch.model.spec().rope_tables[*table].amplitude;
  }
  return rope;
}

KvAccess kv_of(const SelfAttention& attention, const Branch& branch) {
  return branch.batch.cache->kv(attention.kv_source.value_or(branch.sublayer.index), attention.heads);
}

Tensor sinks_of(const SelfAttention& attention, const Branch& branch) {
  return attention.sinks ? branch.model[*attention.sinks].weight.matrix() : Tensor{};
}

/// Otherwise RoPE is all that lies between the projection and attention, and is fused into one of the two.
bool needs_norm_rope(const SelfAttention& attention) {
  return (attention.query_norm && !attention.norms_across_heads) || attention.is_gated || attention.values_are_keys ||
         attention.norms_values || attention.exports_kv || attention.kv_source || attention.temperature.beta != 0;
}

/// From the projection to [q, k, v] as attention reads them.
NormRope norm_rope_of(const SelfAttention& attention, const Branch& branch, const Tensor& projection) {
  Tape& tape = branch.context.tape;
  const Heads& heads = attention.heads;
  const int64_t cols = heads.query_cols() + (attention.kv_source ? 0 : 2 * heads.kv_cols());
  const bool in_place = !tape.is_recording() && !attention.is_gated && !attention.values_are_keys;
  NormRope op{.rope = rope_of(attention, branch, in_place ? projection : tape.take(projection.rows, cols)),
              .norms_values = attention.norms_values,
              .temperature = attention.temperature};
  Rope& rope = op.rope;
  rope.q = projection.col_range(0, (attention.is_gated ? 2 : 1) * heads.query_cols());
  rope.k = projection.col_range(rope.q.cols, rope.k.cols);
  rope.v = projection.col_range(projection.cols - rope.k.cols, rope.k.cols);
  const auto use_norm = [&](const std::optional<ModuleId>& id, Tensor& weight) {
    if (!id || attention.norms_across_heads) return;
    const Module& module = branch.model[*id];
    weight = module.weight.matrix();
    op.epsilon = module.spec->norm.epsilon;
    op.gain_offset = module.spec->norm.gain_offset;
  };
  use_norm(attention.query_norm, op.query_weight);
  use_norm(attention.key_norm, op.key_weight);
  return op;
}

/// What the projection's GEMM may take over. With a cache, RoPE is fused into the op that writes that.
Epilogue epilogue_of(const SelfAttention& attention, const Branch& branch, const Tensor& projection) {
  if (branch.batch.cache || attention.norms_across_heads || !attention.rope_table) return {};
  if (!needs_norm_rope(attention)) return {rope_of(attention, branch, projection)};
  const NormRope op = norm_rope_of(attention, branch, projection);
  return {op, op.rope.out.data != projection.data};
}

/// Runs the op, unless that was done as the GEMM's `epilogue`, and returns its backward pass, which works in place.
NormRopeBackward norm_and_rotate(const SelfAttention& attention, const Branch& branch, const Tensor& projection,
                                 const Epilogue& epilogue) {
  const NormRope* done = epilogue.op ? std::get_if<NormRope>(&*epilogue.op) : nullptr;
  const NormRope op = done != nullptr ? *done : norm_rope_of(attention, branch, projection);
  if (done == nullptr) branch.context.device.run(op);
  return {op.query_weight ? Tensor(branch.model[*attention.query_norm].weight_grad) : Tensor{},
          op.key_weight ? Tensor(branch.model[*attention.key_norm].weight_grad) : Tensor{}, op.rope.out, op};
}

/// From the projection on, over packed segments, in training and scoring. The GEMM may have had an `epilogue`.
Value& attend(const SelfAttention& self, const Branch& branch, Value& projection, const Epilogue& epilogue) {
  Device& device = branch.context.device;
  Tape& tape = branch.context.tape;
  const Batch& batch = branch.batch;
  std::optional<NormRopeBackward> norm_rope;
  if (needs_norm_rope(self)) norm_rope = norm_and_rotate(self, branch, projection.data, epilogue);
  const Tensor qkv = norm_rope ? norm_rope->d_out : projection.data;
  const Rope rope = rope_of(self, branch, qkv);
  const bool has_own_rope = !norm_rope && rope.frequencies;
  const bool trains_norms = norm_rope && (norm_rope->d_query_weight || norm_rope->d_key_weight);
  const Tensor d_sinks = self.sinks ? Tensor(branch.model[*self.sinks].weight_grad) : Tensor{};
  Value& out = tape.make(tape.take(rope.q.rows, rope.q.cols), projection.wants_grad || trains_norms || d_sinks);
  if (has_own_rope && !epilogue.op) device.run(rope);
  const int64_t kv_cols = self.heads.kv_cols();
  const bool shares = self.kv_source || self.exports_kv;
  const Export shared = shares ? branch.shared.exports.at(self.kv_source.value_or(branch.sublayer.index)) : Export{};
  const Tensor kv = self.kv_source ? shared.data : qkv.col_range(rope.q.cols, 2 * kv_cols);
  if (self.exports_kv && !tape.is_recomputing()) device.run(Copy{shared.data, kv});
  const Tensor lse = device.arena().take(Purpose::activations, DType::f32, batch.capacity, self.heads.query);
  const Attention attention{out.data,
                            lse.head(out.data.rows),
                            rope.q,
                            kv.col_range(0, kv_cols),
                            kv.col_range(kv_cols, kv_cols),
                            batch.sequences,
                            self.heads,
                            sinks_of(self, branch),
                            self.looks_ahead ? batch.lookahead : Tensor{}};
  device.run(attention);
  out.is_saved = true;
  tape.record(out, {&projection}, [=, &self, &device, &batch, &projection, &out] {
    Tape::gradient_over(projection);
    const Arena::Scope scope(device.arena());
    const Tensor d_kv = self.kv_source
                            ? device.arena().take(Purpose::activations, kv.dtype, batch.capacity, kv.cols).head(kv.rows)
                            : kv;
    AttentionBackward backward{rope.q, d_kv.col_range(0, kv_cols), d_kv.col_range(kv_cols, kv_cols), out.grad,
                               attention};
    if (has_own_rope) backward.rope = rope;
    backward.d_sinks = d_sinks;
    if (!shares) backward.norm_rope = norm_rope;
    device.run(backward);
    if (self.kv_source) device.run(Copy{.out = shared.grad, .in = d_kv, .add = true});
    if (self.exports_kv) device.run(Copy{.out = d_kv, .in = shared.grad, .add = true});
    if (shares) device.run(norm_rope.value());
  });
  return out;
}

/// From the projection on, through the KV cache. A step that only decodes is one op.
Value& attend_cached(const SelfAttention& self, const Branch& branch, const Tensor& projection) {
  Device& device = branch.context.device;
  Tape& tape = branch.context.tape;
  const CacheAccess& cache = *branch.batch.cache;
  const KvAccess kv = kv_of(self, branch);
  NormRope first = norm_rope_of(self, branch, projection);
  if (!self.kv_source) {
    first.rope.cache = kv.cache;
    first.rope.slots = kv.slots;
  }
  const Tensor q = first.rope.out.col_range(0, self.heads.query_cols());
  const Tensor& positions = branch.batch.positions;
  Value& out = tape.make(tape.take(q.rows, q.cols), false);

  const int64_t decoding = cache.decoding_rows();
  const int64_t prefill = q.rows - decoding;
  const bool is_fused = prefill == 0 && !cache.has_drafts;  // a draft reads the keys of the rows before it
  if (!is_fused) needs_norm_rope(self) ? device.run(first) : device.run(first.rope);
  if (decoding > 0) {
    device.run(PagedAttention{out.data.head(decoding), q.head(decoding), kv.cache, positions.head(decoding),
                              kv.decode_starts, kv.pages, self.heads, cache.max_length,
                              is_fused ? std::optional(first) : std::nullopt, kv.shared, sinks_of(self, branch)});
  }
  if (prefill > 0) {
    device.run(PagedPrefill{out.data.row_range(decoding, prefill), q.row_range(decoding, prefill), kv.cache,
                            positions.row_range(decoding, prefill), kv.prefill_starts, kv.pages, branch.batch.sequences,
                            self.heads, sinks_of(self, branch),
                            self.looks_ahead ? branch.batch.lookahead.row_range(decoding, prefill) : Tensor{}});
  }
  return out;
}

/// The gates lie in the projection, where their gradient replaces them. `attend` then fills in the rest of it.
Value& gate_heads(const NnContext& context, Value& mixed, const Tensor& projection, int head_dim) {
  Tape& tape = context.tape;
  Value& out =
      tape.make(tape.is_recording() ? tape.take(mixed.data.rows, mixed.data.cols) : mixed.data, mixed.wants_grad);
  const Glu op{out.data, mixed.data, projection.col_range(0, 2 * mixed.data.cols), head_dim};
  context.device.run(op);
  tape.record(out, {&mixed}, [op, &context, &mixed, &out] {
    context.device.run(GluBackward{Tape::gradient_in(mixed, out.grad).tensor, out.grad, op});
  });
  return out;
}

}  // namespace

SelfAttention SelfAttention::add(const TableWriter& writer, const Heads& heads, const Options& options) {
  const std::vector<std::string>& names = options.qkv;
  std::vector<Slice> slices{{names[0], (options.gated ? 2 : 1) * heads.query_cols()}};
  if (names.size() == 1) slices[0].rows += 2 * heads.kv_cols();
  for (size_t i = 1; i < names.size() && !options.kv_source; ++i) slices.push_back({names[i], heads.kv_cols()});
  return {.heads = heads,
          .qkv = writer.add_linear(slices, writer.hidden_size, options.qkv_bias),
          .out = writer.add_linear({{options.out, writer.hidden_size}}, heads.query_cols(), options.out_bias),
          .is_gated = options.gated,
          .values_are_keys = names.size() == 2,
          .kv_source = options.kv_source};
}

void SelfAttention::add_qk_norm(const TableWriter& writer, const std::string& query_name, const std::string& key_name,
                                bool across_heads) {
  norms_across_heads = across_heads;
  query_norm = writer.add_norm(query_name, across_heads ? heads.query_cols() : heads.dim);
  if (!kv_source) key_norm = writer.add_norm(key_name, across_heads ? heads.kv_cols() : heads.dim);
}

void SelfAttention::shard(ModuleTable& table, int shards) {
  const int64_t pitch = int64_t{is_gated ? 2 : 1} * heads.dim;
  const ShardSpec queries{heads.query * pitch, split_evenly(heads.query, shards, "attention heads").share * pitch};
  const ShardSpec keys = shard_keys(heads, shards);
  table[qkv].make_column_parallel({queries, keys, keys});
  table[out].make_row_parallel(shards);
  for (const std::optional<ModuleId>& id : {query_norm, key_norm}) {
    if (id) table[*id].has_partial_gradient = true;
  }
  if (sinks) table[*sinks].make_row_parallel(shards);
  heads.query /= shards;
  heads.kv = static_cast<int>(keys.share / heads.dim);
}

Value& SelfAttention::forward(const Branch& branch) const {
  const NnContext& context = branch.context;
  const Model& model = branch.model;
  Epilogue epilogue;
  Value& projection = linear(context, model[qkv], branch.input(),
                             [&](const Tensor& product) { return epilogue = epilogue_of(*this, branch, product); });
  Value* x = &projection;
  if (norms_across_heads) x = &norm_projections(context, model[*query_norm], model[*key_norm], *model[qkv].spec, *x);
  Value& mixed = branch.batch.cache ? attend_cached(*this, branch, x->data) : attend(*this, branch, *x, epilogue);
  return branch.output(out, is_gated ? gate_heads(context, mixed, projection.data, heads.dim) : mixed);
}

}  // namespace onefit
