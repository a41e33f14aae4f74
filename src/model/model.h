// The parameter table, laid out in a device's arena.
#pragma once

#include <vector>

#include "model/config.h"
#include "ops/device.h"

namespace onefit {

/// It owns no memory but what it offloads, so a copy is a view of the same weights.
class Model {
 public:
  /// Takes the memory, which must be zeroed before use, and runs no op. The config must outlive the model.
  Model(Device& device, const ModelConfig& config);

  Device& device() const { return device_; }
  const ModelConfig& config() const { return config_; }
  const ModelSpec& spec() const { return config_.spec; }

  const std::vector<Module>& modules() const { return modules_; }
  std::vector<Module>& modules() { return modules_; }
  const Module& operator[](ModuleId id) const { return modules_[id]; }
  const Module& embedding() const { return modules_.front(); }
  const Module& head() const { return modules_.back(); }

  /// fp32 [axes, pairs], of one of `ModelSpec::rope_tables`.
  Tensor frequencies(size_t rope_table, int64_t axes = 1) const {
    return frequencies_[rope_table].row_range(axes == 1 ? 0 : 1, axes);
  }

  /// The columns that every activation keeps free on its right for LoRA's ranks.
  int64_t spare_cols() const { return spare_cols_; }

  /// The spec's, which every step of generation asks for.
  int first_stateless_layer() const { return first_stateless_layer_; }

  /// fp32 [1, count]: all of LoRA's master weights, end to end.
  const Parameter& lora_masters() const { return lora_masters_; }

  const HostExperts& host_experts() const { return host_experts_; }
  HostExperts& host_experts() { return host_experts_; }

  /// Zeroes what it keeps outside the arena.
  void clear_offloaded() const;

  /// Uploads what the config alone decides.
  void set_constants() const;

 private:
  int64_t ranks_of(const ModuleSpec& module) const;
  Module take_module(const ModuleSpec& row);
  Weight take_weight(const ModuleSpec& row, DType dtype);
  Weight take_weight(Arena& arena, const ModuleSpec& row, DType dtype) const;
  Module take_experts(const ModuleSpec& row);
  void take_expert_buffers();
  void take_gradients();

  Device& device_;
  const ModelConfig& config_;
  std::vector<Module> modules_;
  Parameter lora_masters_;
  std::vector<Tensor> frequencies_;
  std::vector<std::pair<HostMemory, Tensor>> offloaded_;
  HostExperts host_experts_;
  std::vector<ModuleId> expert_stacks_;  // gate_up and down of each block
  int64_t spare_cols_ = 0;
  int first_stateless_layer_;
};

}  // namespace onefit
