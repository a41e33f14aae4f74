#include "model/ffn/experts.h"

#include "model/branch.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// GEMMs want multiples of this many outputs, which a router or a gate may not have.
constexpr int64_t kRowStep = 8;

/// The router's work on some rows.
struct Routed {
  Value& normed;  ///< What the router has read.
  Value& logits;
  Route op;
  Tensor segments{};  ///< See `CountRouting`.
};

Tensor take(const NnContext& context, DType dtype, int64_t rows, int64_t cols) {
  return context.device.arena().take(Purpose::activations, dtype, context.tape.capacity(), cols).head(rows);
}

/// All of the op but its logits.
Route route_of(const ExpertBlock& block, const Branch& branch) {
  const NnContext& context = branch.context;
  const Routing& routing = branch.batch.routing;
  const int64_t rows = branch.stream.data.rows;
  const int64_t top_k = branch.model.spec().mixture.top_k;
  const int64_t first = block.index * branch.batch.tokens.rows + context.tape.first_row();
  const Tensor choices =
      routing.choices ? routing.choices.row_range(first, rows) : take(context, DType::i32, rows, top_k);
  return {.choices = choices,
          .weights = take(context, DType::f32, rows, top_k),
          .logits = {},
          .renormalize = block.renormalize,
          .expert_scales = block.dense ? branch.model[block.dense->expert_scales].weight.matrix() : Tensor{},
          .replayed = routing.replays ? choices : Tensor{}};
}

bool fuses_router(const NnContext& context, const Module& router, const Module& norm, int64_t rows) {
  return context.rows.may_fuse && rows <= FusedRouter::kMaxTokens && router.weight.is_dense() && !router.lora &&
         router.weight.matrix().dtype == norm.weight.matrix().dtype && norm.spec->norm.output_scale == 1;
}

Routed route(const ExpertBlock& block, const Branch& branch, const Module& input_norm) {
  const NnContext& context = branch.context;
  Tape& tape = context.tape;
  const Module& router = branch.model[block.router];
  const Tensor& in = branch.stream.data;
  const int64_t experts = router.spec->rows();
  Route op = route_of(block, branch);
  if (fuses_router(context, router, input_norm, in.rows)) {
    Value& normed = tape.make(tape.take(in.rows, in.cols), false);
    Value& logits = tape.make(tape.take(in.rows, router.spec->padded_rows()), false);
    op.logits = logits.data.col_range(0, experts);
    const Tensor& bias = router.bias.value;
    context.device.run(FusedRouter{op, normed.data, in, router.weight.matrix().head(experts),
                                   input_norm.weight.matrix(), bias ? bias.col_range(0, experts) : bias,
                                   input_norm.spec->norm.scaled_epsilon(), input_norm.spec->norm.gain_offset});
    return {normed, logits, op};
  }
  Value& normed = norm(context, input_norm, branch.stream);
  Value& logits = linear(context, router, {normed});
  op.logits = logits.data.col_range(0, experts);
  context.device.run(op);
  const Routing& routing = branch.batch.routing;
  const Tensor segments = routing.segments.row_range(tape.first_row(), in.rows);
  if (routing.stats && !tape.is_recomputing())
    context.device.run(CountRouting{routing.stats_of(block.index, experts), op.logits, op.choices, segments});
  return {normed, logits, op, segments};
}

ExpertLinear linear_of(const Module& module) {
  const int64_t experts = module.spec->own_experts();
  return {.weight = module.weight.as_experts(experts),
          .bias = module.bias.value ? by_expert(module.bias.value, experts) : Tensor{},
          .lora = module.lora ? ExpertLora{module.lora->a, module.lora->b} : ExpertLora{}};
}

/// Call it once for each backward pass.
ExpertGradients gradients_of(const Module& module) {
  ExpertGradients gradients{.weight = module.weight_grad, .overwrites_weight = module.weight_grad.take_stale()};
  if (module.bias.grad) gradients.bias = by_expert(module.bias.grad, module.spec->own_experts());
  if (!module.lora || module.lora->slices.empty()) return gradients;
  const LoraSlice& lora = module.lora->slices[0];
  gradients.lora = {lora.a.grad, lora.b.grad};
  gradients.lora_scale = lora.shape.scale;
  return gradients;
}

/// Each shard has some of the experts, and so a part of each of the `results`.
void for_own_experts(Device& device, const ModuleSpec& spec, std::initializer_list<Tensor> results,
                     const std::function<void(int64_t)>& body) {
  if (!spec.is_column_parallel()) return body(0);
  device.for_shards([&](int shard) { body(spec.first_row(shard) / spec.expert_rows); });
  for (const Tensor& result : results) {
    if (result) device.sum_over_shards(result);
  }
}

/// The backward pass of the experts, and then of the choice among them.
struct Backward {
  const ExpertBlock& block;
  const NnContext& context;
  const Model& model;
  ExpertStream& stream;
  const Routing& routing;
  Routed routed;
  Experts forward;

  void run(Value& x, const Tensor& d_out) const {
    Device& device = context.device;
    const GradientOut dx = context.tape.gradient_of(x);
    const Arena::Scope scope(device.arena());
    ExpertsBackward op{.d_in = dx.tensor,
                       .d_weights = take(context, DType::f32, d_out.rows, forward.weights.cols),
                       .d_out = d_out,
                       .forward = forward,
                       .gate_up = gradients_of(model[block.gate_up]),
                       .down = gradients_of(model[block.down])};
    stream.bring(block.index, op.forward, ExpertStream::Direction::backward);
    for_own_experts(device, *model[block.down].spec, {op.d_in, op.d_weights}, [&](int64_t first) {
      op.forward.first_expert = static_cast<int>(first);
      op.adds_to_d_in = dx.add && first == 0;
      device.run(op);
    });
    const Tensor d_scales = block.dense ? Tensor(model[block.dense->expert_scales].weight_grad) : Tensor{};
    if (!routed.logits.wants_grad && !d_scales) return;
    Tape::gradient_over(routed.logits);
    device.run(RouteBackward{routed.op.logits, op.d_weights, routed.op, d_scales, routing.d_probabilities,
                             routing.d_probabilities ? routed.segments : Tensor{}});
  }
};

/// Gives the op the block's weights, from wherever they lie.
void find_weights(const ExpertBlock& block, const Branch& branch, Experts& op) {
  const std::optional<CacheAccess>& cache = branch.batch.cache;
  ExpertStream& stream = *branch.shared.expert_stream;
  // A few rows choose only some of the experts, and a CUDA graph can hold no transfer.
  if (cache && (op.in.rows == cache->decoding_rows() || op.choices.count() < branch.model.spec().mixture.experts)) {
    return for_own_experts(branch.context.device, *branch.model[block.down].spec, {}, [&](int64_t first) {
      op.first_expert = static_cast<int>(first);
      stream.bring_chosen(block.index, op);
    });
  }
  const bool goes_back = branch.context.tape.is_recomputing();
  stream.bring(block.index, op, goes_back ? ExpertStream::Direction::backward : ExpertStream::Direction::forward);
}

void run_forward(const ExpertBlock& block, const Branch& branch, Experts op, const Tensor& addend) {
  Device& device = branch.context.device;
  find_weights(block, branch, op);
  for_own_experts(device, *branch.model[block.down].spec, {op.out}, [&](int64_t first) {
    op.first_expert = static_cast<int>(first);
    op.addend = first == 0 ? addend : Tensor{};
    device.run(op);
  });
}

/// The experts' weighted sum for `x`, plus `residual` if there is one. If it `ends_block`, a recomputation has no use
/// for that.
Value& apply_experts(const ExpertBlock& block, const Branch& branch, const Routed& routed, Value& x, Value* residual,
                     bool ends_block) {
  const NnContext& context = branch.context;
  Tape& tape = context.tape;
  const Model& model = branch.model;
  const bool is_trained = model[block.gate_up].is_trained() || model[block.down].is_trained() ||
                          (block.dense && model[block.dense->expert_scales].is_trained());
  const bool wants_grad = is_trained || x.wants_grad || routed.logits.wants_grad;
  const bool in_place = residual != nullptr && !tape.is_recording();
  Value& out = tape.make(in_place ? residual->data : tape.take(x.data.rows, x.data.cols),
                         wants_grad || (residual != nullptr && residual->wants_grad));
  Experts op{.out = tape.is_recomputing() && ends_block ? Tensor{} : out.data,
             .in = x.data,
             .choices = routed.op.choices,
             .weights = routed.op.weights,
             .gate_up = linear_of(model[block.gate_up]),
             .down = linear_of(model[block.down]),
             .glu = {block.activation}};
  op.capacity = tape.capacity();
  if (model[block.gate_up].lora && model.config().slots.count > 0) {
    op.adapters = context.rows_of(x).adapters;
    op.adapter_slots = model.config().slots.count;
  }
  if (wants_grad && tape.is_recording()) op.saved = take(context, x.data.dtype, x.data.rows, op.saved_cols());

  if (op.out || op.saved) run_forward(block, branch, op, residual != nullptr && op.out ? residual->data : Tensor{});
  if (!out.wants_grad) return out;
  if (residual != nullptr)
    tape.record(out, {residual}, [&tape, residual, &out] { tape.accumulate(*residual, out.grad); });
  const Backward backward{block, context, model, *branch.shared.expert_stream, branch.batch.routing, routed, op};
  if (wants_grad) tape.record(out, {&x, &routed.logits}, [backward, &x, &out] { backward.run(x, out.grad); });
  return out;
}

/// The stream plus the shared expert's output. Its gate multiplies the narrow product, which comes to the same.
Value& add_shared(const ExpertBlock::SharedExpert& shared, const Branch& branch, Value& x) {
  const NnContext& context = branch.context;
  Tape& tape = context.tape;
  Value& gate = linear(context, branch.model[shared.gate], {x});
  Value& product = linear_activate(context, branch.model[shared.mlp.in], {x}, shared.mlp.activation, true);
  Value& gated = tape.make(tape.is_recording() ? tape.take(x.data.rows, product.data.cols) : product.data,
                           gate.wants_grad || product.wants_grad);
  const Glu op{gated.data, product.data, gate.data.col_range(0, 1)};
  context.device.run(op);
  const bool is_sharded = branch.model[shared.mlp.in].spec->is_column_parallel();
  tape.record(gated, {&gate, &product}, [op, is_sharded, &context, &gate, &product, &gated] {
    Tape::gradient_over(gate);
    context.device.run(GluBackward{Tape::gradient_in(product, gated.grad).tensor, gated.grad, op});
    if (is_sharded) context.device.sum_over_shards(gate.grad);
  });
  return add_linear(context, branch.stream, branch.model[shared.mlp.out], gated, branch.ends_block);
}

Value& beside_dense(const ExpertBlock& block, const Branch& branch) {
  const NnContext& context = branch.context;
  const Model& model = branch.model;
  const auto& [mlp, mlp_out_norm, router_norm, in_norm, out_norm, expert_scales] = *block.dense;
  Value& product = linear_activate(context, model[mlp.in], branch.input(), mlp.activation, true, mlp.product_scale);
  Value& dense = norm(context, model[mlp_out_norm], linear(context, model[mlp.out], {product}), true);
  const Routed routed = route(block, branch, model[router_norm]);
  Value& sparse = apply_experts(block, branch, routed, norm(context, model[in_norm], branch.stream), nullptr, false);
  return branch.add_normed(add_normed(context, dense, model[out_norm], sparse));
}

}  // namespace

ExpertBlock ExpertBlock::add(const TableWriter& writer, MixtureSpec& mixture, const Options& options) {
  const auto add_stack = [&](const char* name, int64_t rows, int64_t cols) {
    return writer.add({.kind = ModuleKind::experts,
                       .slices = {{options.experts + name, mixture.experts * rows}},
                       .cols = cols,
                       .bias = options.bias,
                       .is_transposed = options.is_transposed,
                       .is_bare = true,
                       .experts = mixture.experts,
                       .expert_rows = rows});
  };
  ExpertBlock block{.index = mixture.layers++,
                    .router = writer.add_linear({{options.router, mixture.experts}}, writer.hidden_size, options.bias),
                    .gate_up = add_stack(".gate_up_proj", 2 * options.width, writer.hidden_size),
                    .down = add_stack(".down_proj", writer.hidden_size, options.width),
                    .activation = options.activation,
                    .renormalize = options.renormalize};
  block.out = block.down;
  writer.table[block.router].row_multiple = kRowStep;
  writer.table[block.router].is_bare = !options.router_is_linear;
  return block;
}

void ExpertBlock::add_shared_expert(const TableWriter& writer, const Mlp::Options& mlp, const std::string& gate) {
  shared = {Mlp::add(writer, mlp), writer.add_linear({{gate, 1}}, writer.hidden_size)};
  writer.table[shared->gate].row_multiple = kRowStep;
  out = shared->mlp.out;
}

void ExpertBlock::shard(ModuleTable& table, int shards) const {
  for (const ModuleId id : {gate_up, down}) {
    ModuleSpec& stack = table[id];
    stack.make_column_parallel(
        {{stack.rows(), split_evenly(stack.experts, shards, "experts").share * stack.expert_rows}});
  }
  if (shared) shared->mlp.shard(table, shards);
  if (dense) dense->mlp.shard(table, shards);
}

void ExpertBlock::set_headroom(ModuleTable& table, Headroom headroom) {
  if (!dense) return;
  for (const ModuleId id : {dense->router_norm, dense->in_norm}) table[id].norm.input_scale = 1 / headroom.stream;
  table[dense->mlp_out_norm].norm.input_scale = dense->mlp.product_scale = 1 / headroom.mlp;
}

Value& ExpertBlock::forward(const Branch& branch) const {
  if (dense) return beside_dense(*this, branch);
  const Routed routed = route(*this, branch, *branch.input().norm);
  Value& residual = shared ? add_shared(*shared, branch, routed.normed) : branch.stream;
  return apply_experts(*this, branch, routed, routed.normed, &residual, branch.ends_block);
}

}  // namespace onefit
