#include "train/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>

#include "model/adapter.h"
#include "ops/codebooks.h"
#include "ops/ops.h"
#include "train/optimizer/gradients.h"

namespace onefit {
namespace {

/// As with transformers' 8-bit AdamW, smaller tensors and embeddings keep their moments in 32 bits.
constexpr int64_t kLeastCompact = 4096;

constexpr int64_t kScratchFloats = 256 * kKiB;

void append_or_join(std::vector<GradientPiece>& runs, const GradientPiece& piece) {
  if (runs.empty() || runs.back().copies != piece.copies ||
      runs.back().grad.data + runs.back().grad.bytes() != piece.grad.data)
    return runs.push_back(piece);
  Tensor& run = runs.back().grad;
  const int64_t count = run.count() + piece.grad.count();
  run = {run.data, run.dtype, 1, count, count};
}

}  // namespace

Optimizer::Optimizer(Device& device, Model& model, int replica)
    : device_(device),
      model_(model),
      replica_(replica),
      sum_squares_(device.arena().take(Purpose::optimizer, DType::f32, 1, 1)) {
  const bool compact = model.config().compact_moments;
  if (compact) codebooks_ = device.arena().take(Purpose::optimizer, DType::f32, 2, 256);
  for (Trainable& trained : trainables(model)) {
    const Tensor value = trained.parameter.value;
    const auto shape = [](DType dtype, int64_t rows, int64_t cols) { return Tensor{nullptr, dtype, rows, cols, cols}; };
    const bool in_bytes = compact && value.count() >= kLeastCompact && !trained.is_embedding;
    const int64_t runs = ceil_div(value.count(), kNestedBlock);
    const Tensor moment = in_bytes ? shape(DType::u8, runs, kNestedBlock) : shape(DType::f32, value.rows, value.cols);
    const Tensor scales = in_bytes ? shape(DType::f32, runs, 1) : Tensor{};
    const Tensor low = is_half_precision(value.dtype) ? shape(DType::i16, value.rows, value.cols) : Tensor{};
    for (const GradientPiece& piece : pieces_of(trained, model.spec().shards)) {
      if (!scratch_ && needs_scratch(piece, model.spec().shards))
        scratch_ = device.arena().take(Purpose::optimizer, DType::f32, 1, kScratchFloats);
    }
    groups_.push_back({std::move(trained), moment, moment, low, scales, scales});
  }
  place_state(choose_owners());
  if (model.config().replicas == 1) return;
  for (const Group& group : groups_) {
    for (const auto& [layer, grad] : group.trained.buckets) buckets_.push_back({layer, grad, &group});
  }
  std::ranges::stable_sort(buckets_, std::greater(), &Bucket::layer);
}

/// The largest first, each to the replica that has least. Returns the bytes of the largest share.
int64_t Optimizer::choose_owners() {
  std::vector<Group*> by_size(groups_.size());
  std::ranges::transform(groups_, by_size.begin(), [](Group& group) { return &group; });
  std::ranges::stable_sort(by_size, std::greater(), [](const Group* group) { return group->mean.bytes(); });
  std::vector<int64_t> shares(model_.config().replicas);
  for (Group* group : by_size) {
    group->owner = static_cast<int>(std::ranges::min_element(shares) - shares.begin());
    for (const Tensor* tensor : group->state()) shares[group->owner] += round_up(tensor->bytes(), Arena::kAlignment);
  }
  for (Group& group : groups_) {
    if (group.owner == replica_) own_.push_back(&group);
  }
  return std::ranges::max(shares);
}

/// Puts memory behind the shapes of this replica's groups. All replicas take the same, so that one plan serves them.
void Optimizer::place_state(int64_t bytes) {
  if (model_.config().offload == Offload::optimizer) offloaded_ = device_.offload(bytes);
  Arena place(offloaded_ ? offloaded_.get() : device_.arena().take(Purpose::optimizer, DType::u8, 1, bytes).data,
              bytes);
  for (Group* group : own_) {
    for (Tensor* t : group->state()) {
      if (t->count() > 0) *t = place.take(Purpose::optimizer, t->dtype, t->rows, t->cols);
    }
  }
}

void Optimizer::send_gradients(int layer) {
  for (; sent_ < buckets_.size() && buckets_[sent_].layer >= layer; ++sent_) {
    const Bucket& bucket = buckets_[sent_];
    bucket.group->trained.parameter.grad.clear_stale(device_);
    device_.run(Collective{CollectiveKind::reduce, ProcessGroup::data_parallel, bucket.grad, bucket.group->owner});
  }
}

void Optimizer::finish_sending() {
  if (buckets_.empty()) return;
  send_gradients(kNoLayer);
  sent_ = 0;
  device_.run(AwaitTransfers{});
  for (const Group& group : groups_) {
    if (group.owner != replica_) device_.run(Fill{group.trained.parameter.grad});
  }
}

/// Of the whole gradient, in which what several shards hold counts once.
void Optimizer::sum_squares() {
  const int shards = model_.spec().shards;
  device_.run(Fill{sum_squares_});
  std::vector<GradientPiece> runs;  // of pieces that lie end to end
  for (const Group* group : own_) {
    group->trained.parameter.grad.clear_stale(device_);
    for (const GradientPiece& piece : pieces_of(group->trained, shards)) {
      agree_on(device_, piece, shards, scratch_);
      append_or_join(runs, piece);
    }
  }
  for (const GradientPiece& piece : runs) {
    device_.for_shards([&](int shard) {
      if (shard % piece.copies == 0) device_.run(SumSquares{sum_squares_, piece.grad});
    });
  }
  if (shards > 1) device_.sum_over_shards(sum_squares_);
  if (!buckets_.empty()) device_.run(Collective{CollectiveKind::all_reduce, ProcessGroup::data_parallel, sum_squares_});
}

double Optimizer::update(const TrainOptions& options, double learning_rate, int64_t step, double loss_scale) {
  const auto correction = [step](double beta) { return 1 - std::pow(beta, static_cast<double>(step)); };
  AdamSettings settings{.step_size = static_cast<float>(learning_rate / correction(options.adam_beta1)),
                        .variance_correction = static_cast<float>(1 / std::sqrt(correction(options.adam_beta2))),
                        .decay = 0,
                        .mean_rate = static_cast<float>(1 - options.adam_beta1),
                        .variance_rate = static_cast<float>(1 - options.adam_beta2),
                        .epsilon = static_cast<float>(options.adam_epsilon),
                        .max_norm = static_cast<float>(options.max_grad_norm),
                        .unscale = static_cast<float>(1 / loss_scale)};
  sum_squares();
  // Asked for before the update, so that the host goes on while that runs.
  Download<float> total = device_.download<float>(sum_squares_);
  for (const Group* own : own_) {
    const Group& group = *own;
    const Parameter& parameter = group.trained.parameter;
    settings.decay = group.trained.decays ? static_cast<float>(learning_rate * options.weight_decay) : 0;
    const auto moment = [&parameter](const Tensor& t) { return t.view(0, parameter.value.rows, parameter.value.cols); };
    const auto scales = [](const Tensor& t) { return t ? t.view(0, 1, t.rows) : t; };
    device_.run(AdamW{parameter.value, group.low, parameter.grad, moment(group.mean), moment(group.variance),
                      sum_squares_, settings, scales(group.mean_scales), scales(group.variance_scales),
                      group.mean_scales ? codebooks_ : Tensor{}, parameter.grad.is_stale != nullptr});
    if (parameter.grad.is_stale) *parameter.grad.is_stale = true;
  }
  if (!buckets_.empty()) {
    for (const Group& group : groups_) {
      device_.run(Collective{CollectiveKind::broadcast, ProcessGroup::data_parallel, group.trained.parameter.value,
                             group.owner});
    }
  }
  refresh_adapter(model_);
  return std::sqrt(total.get()[0]) / loss_scale;
}

void Optimizer::restart() {
  for (Group& group : groups_) {
    device_.run(Fill{group.trained.parameter.grad});
    for (const Tensor* state : group.state()) {
      if (*state && state != &group.low) device_.run(Fill{*state});
    }
  }
  if (codebooks_) device_.upload(codebooks_, std::array{dynamic_codebook(true), dynamic_codebook(false)});
}

void Optimizer::reset() {
  restart();
  for (const Group* group : own_) {
    if (group->low) device_.run(Fill{group->low});
  }
}

MasterWeights Optimizer::masters() const {
  MasterWeights masters;
  for (const Group& group : groups_) {
    const Tensor& value = group.trained.parameter.value;
    if (!is_half_precision(value.dtype)) continue;
    for (const NamedTensor& part : group.trained.parts)
      masters.push_back({&device_, part, group.low ? same_place(group.low, value, part.tensor) : Tensor{}});
  }
  return masters;
}

std::vector<NamedTensor> Optimizer::state_tensors(bool with_low_bits) const {
  std::vector<NamedTensor> tensors;
  for (const Group& group : groups_) {
    const char* low_bits = group.trained.parameter.value.dtype == DType::f16 ? kFp16LowBits : kLowBits;
    for (const auto& [suffix, state] : {std::pair{".exp_avg", group.mean},
                                        {".exp_avg_sq", group.variance},
                                        {low_bits, with_low_bits ? group.low : Tensor{}}}) {
      if (!state) continue;
      if (state.dtype == DType::u8) {
        const std::string name = group.trained.parts[0].name + suffix;
        tensors.push_back({name + "_codes", state});
        tensors.push_back(
            {name + "_scales", state.data == group.mean.data ? group.mean_scales : group.variance_scales});
        continue;
      }
      for (NamedTensor part : group.trained.parts) {
        part.name += suffix;
        part.tensor = same_place(state, group.trained.parameter.value, part.tensor);
        part.scale = 1;
        tensors.push_back(std::move(part));
      }
    }
  }
  return tensors;
}

}  // namespace onefit
