#include "model/vision/pass.h"

#include <algorithm>
#include <cmath>

#include "nn/norm.h"
#include "ops/ops.h"

namespace onefit {
namespace {

bool any_is_trained(const Model& model, ModuleId first, ModuleId end) {
  return std::any_of(model.modules().begin() + first, model.modules().begin() + end, std::mem_fn(&Module::is_trained));
}

/// One patch of each token.
Tensor every_nth_row(const Tensor& t, int64_t first, int64_t step) {
  return {t.row<std::byte>(first), t.dtype, t.rows / step, t.cols, t.stride * step};
}

/// x += weights * table[indices], in place.
void add_weighted_positions(const NnContext& context, const Module& table, const PositionTap& tap, Value& x) {
  Device& device = context.device;
  const auto take_like = [&context](const Tensor& t) { return context.tape.take(t.rows, t.cols); };
  const Arena::Scope scope(device.arena());
  const Tensor rows = take_like(x.data);
  device.run(GatherRows{rows, table.weight.matrix(), tap.indices});
  device.run(Multiply{x.data, rows, tap.weights, x.data});
  if (!table.is_trained()) return;
  x.wants_grad = context.tape.is_recording();
  context.tape.record(x, {}, [=, &device, &table, &x] {
    const Arena::Scope own(device.arena());
    const Tensor weighted = take_like(x.grad);
    device.run(Multiply{weighted, x.grad, tap.weights});
    device.run(ScatterRows{table.weight_grad, weighted, tap.indices});
  });
}

}  // namespace

int64_t feature_cols(const ModelSpec& spec) { return std::ssize(spec.vision->projectors) * spec.hidden_size; }

TowerPass::TowerPass(const Model& model, std::span<const TowerInput> inputs, const Tensor& out, const Options& options)
    : model_(model),
      tower_(*model.spec().vision),
      patches_(model.device(),
               {out.dtype, options.limits.load.tokens * tower_.format.patches_per_token(), model.spare_cols()},
               options.learns && any_is_trained(model, tower_.patch_embedding, tower_.first_of_projectors)),
      tokens_(model.device(), {out.dtype, options.limits.load.tokens, model.spare_cols()},
              options.learns && any_is_trained(model, tower_.patch_embedding, model.modules().size() - 1)),
      of_patches_{model.device(), patches_, {}},
      of_tokens_{model.device(), tokens_, {}} {
  if (!wants_gradient()) scope_.emplace(model.device().arena());
  const PatchBatch& staged = batch_.emplace(model, inputs, options.limits, options.drops);
  const float dropout = options.drops ? static_cast<float>(model.config().adapter->options.lora_dropout) : 0;
  of_patches_.rows = {staged.batch.dropout_keys, dropout, staged.batch.adapters, patches_.capacity()};
  of_tokens_.rows = {staged.token_dropout_keys, dropout, staged.token_adapters, tokens_.capacity()};

  const int64_t hidden = model.spec().hidden_size;
  const double recomputed = std::ceil(options.recomputed_share * static_cast<double>(tower_.layers.size()));
  Value* h = &embed(inputs, staged.batch.lookahead.rows);
  for (int done = 0; const TowerLayer& layer : tower_.layers) {
    const auto body = [this, &layer](Value& x) -> Value& { return run_layer(layer, x); };
    h = done++ < recomputed ? &patches_.recomputed(*h, nullptr, body) : &patches_.block(*h, body);
    for (int64_t index = 1; index < std::ssize(tower_.projectors); ++index) {
      const Projector& projector = tower_.projectors[index];
      if (projector.after_layers == done) project(projector, *h, out.col_range(index * hidden, hidden));
    }
  }
  if (tower_.final_norm) h = &norm(of_patches_, model[*tower_.final_norm], *h, true);
  project(tower_.projectors.front(), *h, out.col_range(0, hidden));
  scope_.reset();
}

void TowerPass::backward() {
  tokens_.backward();
  patches_.backward();
}

Value& TowerPass::embed(std::span<const TowerInput> inputs, int64_t rows) {
  const Module& embedding = model_[tower_.patch_embedding];
  const Module& table = model_[tower_.position_table];
  Value& pixels = patches_.make(patches_.take(rows, embedding.spec->cols), false);
  upload_pixels(model_.device(), tower_, inputs, pixels.data, patches_.capacity());
  Value& x = linear(of_patches_, embedding, {pixels});
  for (const PositionTap& tap : batch_->taps)
    tap.weights ? add_weighted_positions(of_patches_, table, tap, x)
                : add_positions(of_patches_, table, 0, tap.indices, x);
  return x;
}

Value& TowerPass::run_layer(const TowerLayer& layer, Value& stream) {
  if (const auto* clipped = std::get_if<ClippedLayer>(&layer))
    return clipped->forward(of_patches_, model_, batch_->batch, stream);
  const auto& sublayers = std::get<Layer>(layer);
  Value* h = &stream;
  for (const Sublayer& sublayer : sublayers) {
    h = &patches_.block(*h, [&](Value& x) -> Value& {
      const Branch branch{of_patches_, model_, batch_->batch, shared_, sublayer, x, &sublayer == &sublayers.back()};
      return std::visit([&branch](const auto& kind) -> Value& { return kind.forward(branch); }, sublayer.kind);
    });
  }
  return *h;
}

void TowerPass::project(const Projector& projector, Value& stream, const Tensor& out) {
  Device& device = model_.device();
  std::optional<Arena::Scope> scope;
  if (!wants_gradient()) scope.emplace(device.arena());
  const Module* own_norm = projector.norm ? &model_[*projector.norm] : nullptr;
  if (projector.plain_norm) {
    const Tensor zeros = device.arena().take(Purpose::activations, out.dtype, 1, projector.plain_norm->cols);
    device.run(Fill{zeros});
    own_norm = &(plain_norm_ = {&*projector.plain_norm, Weight(zeros)});
  }
  const NormedInput joined{join(projector, stream), own_norm};
  const Module& last = model_[projector.out];
  Value& y = projector.inner
                 ? linear(of_tokens_, last,
                          {linear_activate(of_tokens_, model_[*projector.inner], joined, Activation::gelu, false)})
                 : linear(of_tokens_, last, joined);
  const float scale = model_.spec().lookup.stream_scale;
  device.run(Copy{out, y.data, scale});
  tokens_.record(y, {}, [=, &device, &y] { device.run(Copy{Tape::gradient_over(y), out, scale}); });
}

/// The step between the two tapes.
Value& TowerPass::join(const Projector& projector, Value& stream) {
  Device& device = model_.device();
  const int64_t count = tower_.format.patches_per_token();
  const int64_t width = stream.data.cols;
  const bool pools = projector.pool_scale != 0;
  Value& out = tokens_.make(tokens_.take(stream.data.rows / count, pools ? width : count * width), stream.wants_grad);
  if (pools) pool(projector, out.data, stream.data);
  for (int64_t patch = 0; !pools && patch < count; ++patch)
    device.run(Copy{out.data.col_range(patch * width, width), every_nth_row(stream.data, patch, count)});
  patches_.record(out, {&stream}, [=, this, &device, &projector, &stream, &out] {
    const auto [d_stream, add] = patches_.gradient_of(stream);
    if (projector.gain) device.run(Multiply{out.grad, out.grad, model_[*projector.gain].weight.matrix()});
    const float scale = pools ? projector.pool_scale / static_cast<float>(count) : 1;
    for (int64_t patch = 0; patch < count; ++patch) {
      device.run(Copy{every_nth_row(d_stream, patch, count), out.grad.col_range(pools ? 0 : patch * width, width),
                      scale, add});
    }
  });
  return out;
}

void TowerPass::pool(const Projector& projector, const Tensor& out, const Tensor& patches) const {
  Device& device = model_.device();
  const int64_t count = tower_.format.patches_per_token();
  const Arena::Scope scope(device.arena());
  const Tensor sum = device.arena().take(Purpose::activations, DType::f32, tokens_.capacity(), out.cols).head(out.rows);
  for (int64_t patch = 0; patch < count; ++patch)
    device.run(
        Copy{sum, every_nth_row(patches, patch, count), projector.pool_scale / static_cast<float>(count), patch > 0});
  if (projector.mean) {
    device.run(Copy{sum, {model_[*projector.mean].weight.matrix().data, DType::f32, sum.rows, sum.cols, 0}, -1, true});
    device.run(Multiply{sum, sum, model_[*projector.gain].weight.matrix()});
  }
  device.run(Copy{out, sum});
}

}  // namespace onefit
