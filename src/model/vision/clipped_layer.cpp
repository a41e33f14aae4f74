#include "model/vision/clipped_layer.h"

#include "model/branch.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {
namespace {

Value& clamped(const NnContext& context, const Module& low, const Module& high, Value& x) {
  Value& out = context.tape.make(context.tape.take(x.data.rows, x.data.cols), x.wants_grad);
  const Clamp op{out.data, x.data, low.weight.matrix(), high.weight.matrix()};
  context.device.run(op);
  context.tape.record(out, {&x}, [op, &context, &x, &out] {
    context.device.run(ClampBackward{out.grad, op});
    context.tape.accumulate(x, out.grad);
  });
  return out;
}

/// [q, k, v] after their norms and RoPE.
Value& project_heads(const ClippedLayer& layer, const NnContext& context, const Model& model, const Batch& patches,
                     Value& x) {
  Device& device = context.device;
  Tape& tape = context.tape;
  const Heads& heads = layer.options.heads;
  Value& q = layer.qkv[0].forward(context, model, x);
  Value& k = layer.qkv[1].forward(context, model, x);
  Value& v = layer.qkv[2].forward(context, model, x);
  const Module& query_norm = model[layer.query_norm];
  const Module& key_norm = model[layer.key_norm];
  const int64_t rotated = heads.query_cols() + heads.kv_cols();
  Value& out =
      tape.make(tape.take(x.data.rows, rotated + heads.kv_cols()),
                q.wants_grad || k.wants_grad || v.wants_grad || query_norm.is_trained() || key_norm.is_trained());
  const NormRope norms{.rope = {out.data, q.data, k.data, v.data, patches.rope_positions, {}, heads},
                       .query_weight = query_norm.weight.matrix(),
                       .key_weight = key_norm.weight.matrix(),
                       .epsilon = query_norm.spec->norm.epsilon,
                       .norms_values = true};
  // Each turns the first half of what it takes for a head. The second starts half a head later, and ends within v.
  const auto rotate = [=, &device, &layer, &model](const Tensor& qkv, bool inverse) {
    for (int half = 0; half < 2; ++half) {
      Rope like = norms.rope;
      like.frequencies = model.frequencies(layer.options.rope_tables[half], like.positions.cols);
      const Tensor part = qkv.col_range(half * like.heads.dim / 2, rotated);
      device.run(rope_alone(like, part, part, inverse));
    }
  };
  device.run(norms);
  rotate(out.data, false);
  tape.record(out, {&q, &k, &v}, [=, &device, &query_norm, &key_norm, &q, &k, &v, &out] {
    rotate(out.grad, true);
    for (Value* each : {&q, &k, &v}) Tape::gradient_over(*each);
    device.run(NormRopeBackward{query_norm.weight_grad, key_norm.weight_grad, out.grad, norms});
  });
  return out;
}

Value& attend_patches(const NnContext& context, const Batch& patches, const Heads& heads, Value& qkv) {
  const int64_t rows = qkv.data.rows;
  Value& out = context.tape.make(context.tape.take(rows, heads.query_cols()), qkv.wants_grad);
  const Attention op{
      .out = out.data,
      .lse = context.device.arena().take(Purpose::activations, DType::f32, patches.capacity, heads.query).head(rows),
      .q = qkv.data.col_range(0, heads.query_cols()),
      .k = qkv.data.col_range(heads.query_cols(), heads.kv_cols()),
      .v = qkv.data.col_range(heads.query_cols() + heads.kv_cols(), heads.kv_cols()),
      .sequences = patches.sequences,
      .heads = heads,
      .lookahead = patches.lookahead};
  context.device.run(op);
  out.is_saved = true;
  context.tape.record(out, {&qkv}, [op, &context, &qkv, &out] {
    Tape::gradient_over(qkv);
    context.device.run(AttentionBackward{op.q, op.k, op.v, out.grad, op});
  });
  return out;
}

Value& gated(const NnContext& context, Activation activation, Value& gate, Value& up) {
  Value& out = context.tape.make(context.tape.take(up.data.rows, up.data.cols), gate.wants_grad || up.wants_grad);
  const Glu op{out.data, up.data, gate.data, 0, activation};
  context.device.run(op);
  context.tape.record(out, {&gate, &up}, [op, &context, &gate, &up, &out] {
    Tape::gradient_over(gate);
    context.device.run(GluBackward{Tape::gradient_over(up), out.grad, op});
  });
  return out;
}

}  // namespace

ClippedLinear ClippedLinear::add(const TableWriter& writer, const std::string& name, int64_t outputs, int64_t inputs,
                                 bool clips) {
  ClippedLinear own{writer.add_linear({{name + ".linear", outputs}}, inputs)};
  if (!clips) return own;
  const auto add_bound = [&](const char* ending, float dummy) {
    const ModuleId id = writer.add_buffer(name + ending, 1);
    writer.table[id].stored_shape.emplace();
    writer.table[id].norm.dummy_gain = dummy;
    return id;
  };
  constexpr float kWide = 1e4;
  own.bounds = {add_bound(".input_min", -kWide), add_bound(".input_max", kWide), add_bound(".output_min", -kWide),
                add_bound(".output_max", kWide)};
  return own;
}

Value& ClippedLinear::forward(const NnContext& context, const Model& model, Value& x) const {
  if (!bounds) return linear(context, model[module], {x});
  const auto [input_min, input_max, output_min, output_max] = *bounds;
  Value& product = linear(context, model[module], {clamped(context, model[input_min], model[input_max], x)});
  return clamped(context, model[output_min], model[output_max], product);
}

ClippedLayer ClippedLayer::add(const TableWriter& writer, const Options& options) {
  const Heads& heads = options.heads;
  const int64_t hidden = writer.hidden_size;
  const auto add_linear = [&](const char* name, int64_t outputs, int64_t inputs) {
    return ClippedLinear::add(writer, name, outputs, inputs, options.clips);
  };
  return {.options = options,
          .qkv = {add_linear("self_attn.q_proj", heads.query_cols(), hidden),
                  add_linear("self_attn.k_proj", heads.kv_cols(), hidden),
                  add_linear("self_attn.v_proj", heads.kv_cols(), hidden)},
          .out = add_linear("self_attn.o_proj", hidden, heads.query_cols()),
          .gate = add_linear("mlp.gate_proj", options.width, hidden),
          .up = add_linear("mlp.up_proj", options.width, hidden),
          .down = add_linear("mlp.down_proj", hidden, options.width),
          .query_norm = writer.add_norm("self_attn.q_norm", heads.dim),
          .key_norm = writer.add_norm("self_attn.k_norm", heads.dim),
          .norms = {writer.add_norm("input_layernorm"), writer.add_norm("post_attention_layernorm"),
                    writer.add_norm("pre_feedforward_layernorm"), writer.add_norm("post_feedforward_layernorm")}};
}

Value& ClippedLayer::forward(const NnContext& context, const Model& model, const Batch& patches, Value& stream) const {
  Value& mixed = context.tape.block(stream, [&](Value& x) -> Value& {
    Value& heads = project_heads(*this, context, model, patches, norm(context, model[norms[0]], x));
    Value& attended = attend_patches(context, patches, options.heads, heads);
    return add_normed(context, x, model[norms[1]], out.forward(context, model, attended));
  });
  return context.tape.block(mixed, [&](Value& x) -> Value& {
    Value& normed = norm(context, model[norms[2]], x);
    Value& gates = gate.forward(context, model, normed);
    Value& product = gated(context, options.activation, gates, up.forward(context, model, normed));
    return add_normed(context, x, model[norms[3]], down.forward(context, model, product));
  });
}

}  // namespace onefit
