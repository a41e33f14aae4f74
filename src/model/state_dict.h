// A model's tensors as transformers and PEFT name them, and as the optimiser groups them.
#pragma once

#include "model/model.h"

namespace onefit {

constexpr std::string_view kPeftPrefix = "base_model.model.";

/// Of one of `adapter.biases`. PEFT has wrapped a module that has LoRA.
std::string adapter_bias_name(const AdapterSpec& adapter, const std::string& module);

/// A tied head is left out, or goes by the embedding's name if it has a copy of its own.
std::vector<NamedTensor> base_tensors(const Model& model);
std::vector<NamedTensor> adapter_tensors(const Model& model);

/// Where a saved adapter's tensors go: its LoRA into that slot, and its whole modules into the model's own.
std::vector<NamedTensor> slot_tensors(const Model& model, const AdapterSpec& adapter, int slot);

/// A contiguous run of trained values, which the optimiser treats as one.
struct Trainable {
  Parameter parameter;
  bool decays = true;
  std::vector<NamedTensor> parts;
  bool is_embedding = false;
  /// Runs of the gradient, each with the layer whose backward pass completes it. What follows the last layer counts as
  /// one more.
  std::vector<std::pair<int, Tensor>> buckets{};
};

std::vector<Trainable> trainables(const Model& model);

}  // namespace onefit
