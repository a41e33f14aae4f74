#include "nn/norm.h"

#include "ops/ops.h"

namespace onefit {
namespace {

/// Returns its backward pass, a function of where the input's gradient goes and of the output's.
auto normalise(const NnContext& context, const Module& module, const Tensor& out, const Tensor& in,
               const Tensor& addend = {}, const Tensor& factor = {}, const Tensor& next_out = {},
               const Tensor& next_weight = {}) {
  Device& device = context.device;
  const NormSpec& spec = module.spec->norm;
  const Tensor& weight = module.weight.matrix();
  Tensor stats;
  if (context.tape.is_recording()) {
    const int64_t cols = 2 * in.cols / weight.cols;
    stats = device.arena().take(Purpose::activations, DType::f32, context.tape.capacity(), cols).head(in.rows);
  }
  device.run(Norm{out, in, weight, module.bias.value, stats, spec.scaled_epsilon(), spec.layer_norm, spec.gain_offset,
                  spec.output_scale, addend, factor, next_out, next_weight});
  return [=, &device, &module](const GradientOut& d_in, const Tensor& d_out) {
    const Arena::Scope scope(device.arena());
    const Tensor d_weight = module.weight_grad_beside_bias(device.arena());
    device.run(NormBackward{d_in.tensor, d_weight, module.bias.grad, d_out, in, weight, stats, spec.layer_norm,
                            d_in.add, spec.gain_offset, spec.output_scale});
  };
}

/// For rows whose columns may be sharded: each shard gathers and normalises all of them, and keeps its own. Returns the
/// backward pass, which works in place.
std::function<void(const Tensor&)> normalise_shards(const NnContext& context, const Module& module,
                                                    const AxisSharding& cols, const Tensor& out, const Tensor& in) {
  if (cols.empty()) return [backward = normalise(context, module, out, in)](const Tensor& d) { backward({d}, d); };
  Device& device = context.device;
  const ShardSpec split = cols[0];
  const float share = 1 / static_cast<float>(split.copies);  // of each shard that holds the same columns
  const auto take = [=, &device, capacity = context.tape.capacity()] {
    return device.arena().take(Purpose::activations, in.dtype, capacity, split.size).head(in.rows);
  };
  const auto spread = [=, &device](const Tensor& own, float scale) {
    const Tensor whole = take();
    device.run(Fill{whole});
    device.for_shards([&](int shard) { device.run(Copy{whole.col_range(split.first(shard), own.cols), own, scale}); });
    return whole;
  };
  const auto select = [=, &device](const Tensor& own, const Tensor& whole, float scale) {
    device.for_shards([&](int shard) { device.run(Copy{own, whole.col_range(split.first(shard), own.cols), scale}); });
  };
  const Tensor whole = spread(in, share);
  device.sum_over_shards(whole);
  const Tensor normed = context.tape.is_recording() ? take() : whole;
  const auto backward = normalise(context, module, normed, whole);
  select(out, normed, 1);
  return [=, &device](const Tensor& d) {
    const Arena::Scope scope(device.arena());
    const Tensor d_whole = spread(d, 1);
    backward({d_whole}, d_whole);
    device.sum_over_shards(d_whole);
    select(d, d_whole, share);
  };
}

/// See `Norm::next`.
bool can_follow(const NormSpec& next, const NormSpec& first) {
  return !next.layer_norm && next.output_scale == 1 && next.scaled_epsilon() == first.scaled_epsilon() &&
         next.gain_offset == first.gain_offset;
}

}  // namespace

Value& norm(const NnContext& context, const Module& module, Value& x, bool is_last_use) {
  if (x.normed_by == &module) return *x.normed;
  Tape& tape = context.tape;
  const bool in_place = is_last_use && !tape.is_recording() && x.data.dtype == module.weight.matrix().dtype;
  Value& out = tape.make(in_place ? x.data : tape.take(x.data.rows, x.data.cols), x.wants_grad || module.is_trained());
  tape.record(out, {&x}, [&x, &out, backward = normalise(context, module, out.data, x.data)] {
    backward(Tape::gradient_in(x, out.grad), out.grad);
  });
  return out;
}

Value& add_normed(const NnContext& context, Value& residual, const Module& module, Value& x, const Tensor& factor,
                  const Module* next) {
  Tape& tape = context.tape;
  Value& out = tape.make(tape.is_recording() ? tape.take(x.data.rows, x.data.cols) : residual.data,
                         x.wants_grad || residual.wants_grad || module.is_trained());
  if (next != nullptr && context.normed_stream && can_follow(next->spec->norm, module.spec->norm)) {
    out.normed = &tape.make(context.normed_stream.head(x.data.rows), false);
    out.normed_by = next;
  }
  const auto backward = out.normed != nullptr ? normalise(context, module, out.data, x.data, residual.data, factor,
                                                          out.normed->data, next->weight.matrix())
                                              : normalise(context, module, out.data, x.data, residual.data, factor);
  tape.record(out, {&residual, &x}, [backward, factor, &context, &residual, &x, &out] {
    if (factor) context.device.run(Multiply{out.grad, out.grad, {factor.data, DType::f32, out.grad.rows, 1, 0}});
    backward({Tape::gradient_over(x)}, out.grad);
    context.tape.accumulate(residual, out.grad);
  });
  return out;
}

Value& norm_projections(const NnContext& context, const Module& query, const Module& key, const ModuleSpec& projection,
                        Value& qkv) {
  Tape& tape = context.tape;
  const Slice& queries = projection.slices[0];
  const Slice& keys = projection.slices[1];
  const auto q_of = [cols = queries.rows](const Tensor& t) { return t.col_range(0, cols); };
  const auto k_of = [first = queries.rows, cols = keys.rows](const Tensor& t) { return t.col_range(first, cols); };
  const auto v_of = [first = queries.rows + keys.rows](const Tensor& t) { return t.col_range(first, t.cols - first); };
  Value& out = tape.make(tape.is_recording() ? tape.take(qkv.data.rows, qkv.data.cols) : qkv.data,
                         qkv.wants_grad || query.is_trained() || key.is_trained());
  const auto q_backward = normalise_shards(context, query, queries.row_sharding, q_of(out.data), q_of(qkv.data));
  const auto k_backward = normalise_shards(context, key, keys.row_sharding, k_of(out.data), k_of(qkv.data));
  if (tape.is_recording()) context.device.run(Copy{v_of(out.data), v_of(qkv.data)});
  tape.record(out, {&qkv}, [=, &tape, &qkv, &out] {
    q_backward(q_of(out.grad));
    k_backward(k_of(out.grad));
    tape.accumulate(qkv, out.grad);
  });
  return out;
}

}  // namespace onefit
