#include "train/optimizer.h"

#include <cmath>

namespace onefit {
namespace {

/// The elements of `state` that stand where `part` does in `whole`.
Tensor same_place(const Tensor& state, const Tensor& whole, Tensor part) {
  part.data = state.data + (part.data - whole.data) / size_of(whole.dtype) * size_of(state.dtype);
  part.dtype = state.dtype;
  return part;
}

}  // namespace

Optimizer::Optimizer(Device& device, Model& model)
    : device_(device), model_(model), sum_squares_(device.arena().take(Purpose::optimizer, DType::f32, 1, 1)) {
  for (Trainable& trained : model.trainables()) {
    const Tensor value = trained.parameter.value;
    const auto take = [&](DType dtype) {
      return device.arena().take(Purpose::optimizer, dtype, value.rows, value.cols);
    };
    groups_.push_back({std::move(trained), take(DType::f32), take(DType::f32),
                       value.dtype == DType::bf16 ? take(DType::i16) : Tensor{}});
  }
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
    device_.run(AdamW{parameter.value, group.low, parameter.grad, group.mean, group.variance, sum_squares_, settings});
  }
  model_.refresh_adapter();
  return std::sqrt(sum_squares.get()[0]);
}

void Optimizer::reset() {
  for (const Group& group : groups_) {
    for (const Tensor& state : {group.trained.parameter.grad, group.mean, group.variance, group.low}) {
      if (state) device_.run(Fill{state});
    }
  }
}

std::vector<NamedTensor> Optimizer::state_tensors() const {
  std::vector<NamedTensor> tensors;
  for (const Group& group : groups_) {
    for (const auto& [suffix, state] :
         {std::pair{".exp_avg", group.mean}, {".exp_avg_sq", group.variance}, {".low_bits", group.low}}) {
      if (!state) continue;
      for (const NamedTensor& part : group.trained.parts) {
        tensors.push_back(
            {part.name + suffix, same_place(state, group.trained.parameter.value, part.tensor), part.is_vector});
      }
    }
  }
  return tensors;
}

}  // namespace onefit
