#include "train/optimizer.h"

#include <cmath>

#include "ops/codes.h"

namespace onefit {
namespace {

/// As in bitsandbytes and transformers, smaller tensors and embeddings keep their moments in 32 bits.
constexpr int64_t kLeastCompact = 4096;

/// The elements of `state` that stand where `part` does in `whole`.
Tensor same_place(const Tensor& state, const Tensor& whole, Tensor part) {
  part.data = state.data + (part.data - whole.data) / size_of(whole.dtype) * size_of(state.dtype);
  part.dtype = state.dtype;
  return part;
}

}  // namespace

Optimizer::Optimizer(Device& device, Model& model)
    : device_(device), model_(model), sum_squares_(device.arena().take(Purpose::optimizer, DType::f32, 1, 1)) {
  const bool compact = model.blueprint().compact_moments;
  if (compact) books_ = device.arena().take(Purpose::optimizer, DType::f32, 2, 256);
  for (Trainable& trained : model.trainables()) {
    const Tensor value = trained.parameter.value;
    const auto shape = [](DType dtype, int64_t rows, int64_t cols) { return Tensor{nullptr, dtype, rows, cols, cols}; };
    const bool in_bytes = compact && value.count() >= kLeastCompact && !trained.is_embedding;
    const int64_t runs = ceil_div(value.count(), kNestedBlock);
    const Tensor moment = in_bytes ? shape(DType::u8, runs, kNestedBlock) : shape(DType::f32, value.rows, value.cols);
    const Tensor scales = in_bytes ? shape(DType::f32, runs, 1) : Tensor{};
    const Tensor low = value.dtype == DType::bf16 ? shape(DType::i16, value.rows, value.cols) : Tensor{};
    groups_.push_back({std::move(trained), moment, moment, low, scales, scales});
  }
  place_state();
}

/// Puts memory behind the groups' shapes.
void Optimizer::place_state() {
  std::vector<Tensor*> tensors;
  int64_t bytes = 0;
  for (Group& group : groups_) {
    for (Tensor* tensor : group.state()) {
      if (tensor->count() > 0) bytes += round_up(tensors.emplace_back(tensor)->bytes(), Arena::kAlignment);
    }
  }
  if (model_.blueprint().parking == Parking::optimizer) parked_ = device_.park(bytes);
  Arena host(parked_.get(), bytes);
  for (Tensor* t : tensors)
    *t = (parked_ ? host : device_.arena()).take(Purpose::optimizer, t->dtype, t->rows, t->cols);
}

double Optimizer::update(const TrainOptions& options, double learning_rate, int64_t step) {
  const auto correction = [step](double beta) { return 1 - std::pow(beta, static_cast<double>(step)); };
  AdamSettings settings{.step_size = static_cast<float>(learning_rate / correction(options.adam_beta1)),
                        .variance_correction = static_cast<float>(1 / std::sqrt(correction(options.adam_beta2))),
                        .decay = 0,
                        .mean_rate = static_cast<float>(1 - options.adam_beta1),
                        .variance_rate = static_cast<float>(1 - options.adam_beta2),
                        .epsilon = static_cast<float>(options.adam_epsilon),
                        .max_norm = static_cast<float>(options.max_grad_norm)};
  device_.run(Fill{sum_squares_});
  for (const Group& group : groups_) device_.run(SumSquares{sum_squares_, group.trained.parameter.grad});
  // Asked for before the update, so that the host goes on while that runs.
  Download<float> sum_squares = device_.download<float>(sum_squares_);
  for (const Group& group : groups_) {
    const Parameter& parameter = group.trained.parameter;
    settings.decay = group.trained.decays ? static_cast<float>(learning_rate * options.weight_decay) : 0;
    const auto moment = [&parameter](const Tensor& t) { return t.view(0, parameter.value.rows, parameter.value.cols); };
    const auto scales = [](const Tensor& t) { return t ? t.view(0, 1, t.rows) : t; };
    device_.run(AdamW{parameter.value, group.low, parameter.grad, moment(group.mean), moment(group.variance),
                      sum_squares_, settings, scales(group.mean_scales), scales(group.variance_scales),
                      group.mean_scales ? books_ : Tensor{}});
  }
  model_.refresh_adapter();
  return std::sqrt(sum_squares.get()[0]);
}

void Optimizer::reset() {
  for (Group& group : groups_) {
    device_.run(Fill{group.trained.parameter.grad});
    for (const Tensor* state : group.state()) {
      if (*state) device_.run(Fill{*state});
    }
  }
  if (books_) device_.upload(books_, std::array{dynamic_book(true), dynamic_book(false)});
}

std::vector<NamedTensor> Optimizer::state_tensors() const {
  std::vector<NamedTensor> tensors;
  for (const Group& group : groups_) {
    for (const auto& [suffix, state] :
         {std::pair{".exp_avg", group.mean}, {".exp_avg_sq", group.variance}, {".low_bits", group.low}}) {
      if (!state) continue;
      if (state.dtype == DType::u8) {
        const std::string name = group.trained.parts[0].name + suffix;
        tensors.push_back({name + "_codes", state});
        tensors.push_back(
            {name + "_scales", state.data == group.mean.data ? group.mean_scales : group.variance_scales});
        continue;
      }
      for (const NamedTensor& part : group.trained.parts) {
        tensors.push_back({part.name + suffix, same_place(state, group.trained.parameter.value, part.tensor),
                           part.is_vector, part.transposed});
      }
    }
  }
  return tensors;
}

}  // namespace onefit
