#include "model/forward.h"

#include <algorithm>
#include <ranges>

#include "model/vision/features.h"
#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {
namespace {

LoraRows all_rows_of(const Model& model, const Batch& batch) {
  const std::optional<AdapterSpec>& adapter = model.config().adapter;
  const bool only_decodes = batch.cache && batch.cache->decoding_rows() == batch.tokens.rows;
  const bool batch_invariant = model.config().batch_invariant && !only_decodes;
  return {.dropout_keys = batch.dropout_keys,
          .dropout = adapter ? static_cast<float>(adapter->options.lora_dropout) : 0,
          .adapters = batch.adapters,
          .capacity = batch.capacity,
          .may_fuse = batch.cache && !batch_invariant,
          .batch_invariant = batch_invariant};
}

LoraRows wanted_rows_of(const Batch& batch, LoraRows rows) {
  if (!batch.wanted) return rows;
  rows.dropout_keys = batch.wanted_dropout_keys;
  rows.adapters = batch.wanted_adapters;
  rows.may_fuse = batch.cache.has_value();
  rows.batch_invariant = false;  // No other row reads them.
  return rows;
}

bool is_row_wise(const SublayerKind& kind) {
  return std::visit([]<class Kind>(const Kind&) { return Kind::kIsRowWise; }, kind);
}

int64_t exported_cols(const SublayerKind& kind) {
  const auto of = [](const auto& own) -> int64_t {
    if constexpr (requires { own.exported_cols(); }) return own.exported_cols();
    return 0;
  };
  return std::visit(of, kind);
}

/// Whether the stream is only read by norms, and only added to by plain GEMMs.
bool can_widen(const Model& model) {
  for (const Layer& layer : model.spec().layers) {
    for (const Sublayer& sublayer : layer) {
      const Module& out = model[std::visit([](const auto& kind) { return kind.out; }, sublayer.kind)];
      if (!sublayer.norm || !sublayer.norm_first || !out.weight.is_dense() || out.bias.value || out.gains())
        return false;
    }
  }
  return model.spec().final_norm.has_value();
}

bool has_out_norms(const ModelSpec& spec) {
  return std::ranges::any_of(spec.layers | std::views::join,
                             [](const Sublayer& each) { return each.out_norm.has_value(); });
}

/// The norm with which the next branch starts, if it does.
const Module* norm_after(const Model& model, const Layer& layer, size_t sublayer) {
  const bool is_last = sublayer + 1 == layer.size();
  if (is_last && &layer == &model.spec().layers.back()) return nullptr;
  const Sublayer& next = is_last ? std::next(&layer)->front() : layer[sublayer + 1];
  return next.norm && next.norm_first ? &model[*next.norm] : nullptr;
}

}  // namespace

int64_t offloaded_layer_bytes(const Model& model, int64_t capacity) {
  const int64_t cols = model.spec().hidden_size + model.spare_cols();
  return round_up(capacity * cols * size_of(model.config().compute_dtype), Arena::kAlignment);
}

ForwardPass::ForwardPass(const Model& model, const Batch& batch, bool recording, const RecomputePolicy& recompute,
                         std::byte* offload)
    : model_(model),
      batch_(batch),
      tape_(model.device(), {model.config().compute_dtype, batch.capacity, model.spare_cols()}, recording),
      all_{model.device(), tape_, all_rows_of(model, batch)},
      wanted_{model.device(), tape_, wanted_rows_of(batch, all_.rows)} {
  const ModelSpec& spec = model.spec();
  shared_.expert_stream = &expert_stream_;
  if (!batch.cache) take_exports();
  Value* h = batch.inputs ? &linear(all_, model[*spec.project_in], {tape_.make(batch.inputs, false)}) : &embed();
  const int first_stateless = batch.cache ? model.first_stateless_layer() : -1;
  int index = 0;
  for (const Layer& layer : spec.layers) {
    const int64_t place = index - recompute.recomputed_layers;
    const bool recomputes_mixer = place >= 0 && place < recompute.recomputed_mixers;
    const auto body = [this, &layer, tile = recompute.mlp_tile, recomputes_mixer](Value& x) -> Value& {
      return run_layer(layer, x, tile, recomputes_mixer);
    };
    mark_layer(index);
    if (index == first_stateless) h = &keep_wanted_rows(*h);
    std::byte* host =
        index < recompute.offloaded_layers ? offload + index * offloaded_layer_bytes(model, batch.capacity) : nullptr;
    h = index++ < recompute.recomputed_layers ? &tape_.recomputed(*h, host, body) : &tape_.block(*h, body);
    if (batch.images) add_deepstack(all_, *batch.images, index, *h);
  }
  mark_layer(index);
  if (batch.final_hidden) model.device().run(Copy{batch.final_hidden, norm(all_, model[*spec.final_norm], *h).data});
  if (batch.wanted && !wanted_batch_) h = &select_rows(all_, *h, batch.wanted);
  if (spec.final_norm) h = &norm(wanted_, model[*spec.final_norm], *h, true);
  if (spec.project_out) h = &linear(wanted_, model[*spec.project_out], {*h});
  hidden_ = h;
}

void ForwardPass::take_exports() {
  Device& device = model_.device();
  for (const Layer& layer : model_.spec().layers) {
    for (const Sublayer& sublayer : layer) {
      const int64_t cols = exported_cols(sublayer.kind);
      if (cols == 0) continue;
      const auto take = [&] {
        const DType dtype = model_.config().compute_dtype;
        return device.arena().take(Purpose::activations, dtype, batch_.capacity, cols).head(batch_.tokens.rows);
      };
      Export& own = shared_.exports[sublayer.index];
      own.data = take();
      if (!tape_.is_recording()) continue;
      own.grad = take();
      device.run(Fill{own.grad});
    }
  }
}

Value& ForwardPass::embed() {
  const ModelSpec& spec = model_.spec();
  Value* h = &embed_tokens(all_, model_.embedding(), spec.lookup, batch_.tokens, batch_.noises);
  if (batch_.images) merge_images(all_, *batch_.images, *h);
  if (spec.project_in) h = &linear(all_, model_[*spec.project_in], {*h});
  if (spec.positions) add_positions(all_, model_[*spec.positions], spec.position_offset, batch_.positions, *h);
  if (spec.per_layer) shared_.per_layer_inputs = &spec.per_layer->forward(all_, model_, batch_.tokens, *h);
  if (!batch_.cache) return *h;
  // Training has the same embeddings, and the first layer's rounding is the one that the others magnify most.
  h->has_unfused_norm = model_.config().batch_invariant;
  if (h->data.dtype != DType::f32 && can_widen(model_)) return widened(*h);
  if (has_out_norms(spec)) take_normed_stream(h->data);
  return *h;
}

bool ForwardPass::decodes_a_batch() const {
  const int64_t rows = batch_.tokens.rows;
  return !batch_.wanted && rows == batch_.cache->decoding_rows() && rows > kFusedRows;
}

/// Where the stream stays in 16 bits, a batch can at least round as training does. A norm that ends a branch has the
/// whole sum at hand, so the next branch's norm costs it little.
void ForwardPass::take_normed_stream(const Tensor& stream) {
  const Tensor normed = model_.device().arena().take(
      Purpose::activations, stream.dtype, batch_.sequences.limits.sequences, stream.cols, model_.spare_cols());
  if (decodes_a_batch()) all_.normed_stream = wanted_.normed_stream = normed;
}

/// The residual stream in fp32, for a step that only decodes more than a few rows. Half of bf16's error is the stream's
/// rounding, and for so few rows the wider one is free. A fused linear module that adds to it leaves a rounded copy
/// for the next.
Value& ForwardPass::widened(Value& stream) {
  Device& device = model_.device();
  // Taken in every step, so that the plan does not depend on the kind of step.
  const Tensor wide =
      device.arena().take(Purpose::activations, DType::f32, batch_.sequences.limits.sequences, stream.data.cols);
  const Tensor rounded = device.arena().take(Purpose::activations, stream.data.dtype, wide.rows, wide.cols);
  const int64_t rows = stream.data.rows;
  if (!decodes_a_batch()) return stream;
  all_.rounded_stream = wanted_.rounded_stream = rounded;
  device.run(Copy{wide.head(rows), stream.data});
  return tape_.make(wide.head(rows), false);
}

/// Goes on as a step in which the wanted rows decode, if the batch allows that.
Value& ForwardPass::keep_wanted_rows(Value& stream) {
  Device& device = model_.device();
  const DType dtype = model_.config().compute_dtype;
  const auto gather = [&](const Tensor& from, int64_t spare_cols) {
    // Taken in every step, so that the plan does not depend on the kind of step.
    const Tensor room =
        device.arena().take(Purpose::activations, dtype, batch_.sequences.limits.sequences, from.cols, spare_cols);
    if (!batch_.wanted_starts) return from;
    device.run(GatherRows{room.head(batch_.wanted.rows), from, batch_.wanted});
    return room.head(batch_.wanted.rows);
  };
  if (Value*& inputs = shared_.per_layer_inputs) inputs = &tape_.make(gather(inputs->data, 0), false);
  Value& kept = tape_.make(gather(stream.data, model_.spare_cols()), false);
  if (!batch_.wanted_starts) return stream;
  wanted_batch_ = batch_;
  wanted_batch_->positions = batch_.wanted_positions;
  for (int64_t first = 0; KvAccess & table : wanted_batch_->cache->tables) {
    table.decode_starts = batch_.wanted_starts.row_range(first, batch_.wanted.rows);
    table.shared = {};
    first += batch_.wanted.rows;
  }
  return kept;
}

/// The row-wise sublayers at its end go through the tiles together.
Value& ForwardPass::run_layer(const Layer& layer, Value& stream, int64_t tile, bool recomputes_mixer) {
  const auto sublayers = [this, &layer](size_t first, size_t end, bool ends_block) -> Tape::Block {
    return [=, this, &layer](Value& in) -> Value& {
      Value* h = &in;
      for (size_t i = first; i < end; ++i) {
        h = &tape_.block(*h, [&](Value& x) -> Value& {
          const Branch branch{wanted_batch_ ? wanted_ : all_,
                              model_,
                              wanted_batch_ ? *wanted_batch_ : batch_,
                              shared_,
                              layer[i],
                              x,
                              ends_block && i + 1 == end,
                              norm_after(model_, layer, i)};
          return std::visit([&branch](const auto& kind) -> Value& { return kind.forward(branch); }, layer[i].kind);
        });
      }
      return *h;
    };
  };
  size_t tail = layer.size();
  while (tail > 0 && is_row_wise(layer[tail - 1].kind)) --tail;
  const Tape::Block mixer = sublayers(0, tail, recomputes_mixer || tail == layer.size());
  Value& mixed = recomputes_mixer ? tape_.recomputed(stream, nullptr, mixer) : mixer(stream);
  return tail == layer.size() ? mixed : tape_.tiled(mixed, tile, sublayers(tail, layer.size(), true));
}

void ForwardPass::mark_layer(int layer) {
  if (batch_.on_gradients) tape_.add_hook([this, layer] { batch_.on_gradients(layer); });
}

}  // namespace onefit
