// Which modules an adapter's settings select.
#pragma once

#include <map>
#include <set>
#include <string>

#include "model/spec.h"
#include "onefit/options.h"

namespace onefit {

/// An adapter's settings, and the modules of one model that they select.
struct AdapterSpec {
  LoraOptions options;
  std::map<std::string, LoraShape> modules;
  std::set<std::string> whole;  ///< Modules whose own weights are trained, and saved with the adapter.
  std::map<std::string, std::vector<int32_t>> tokens{};  ///< Of the embedding or the head, the rows that are trained.
  std::vector<std::string> unused{};                     ///< Settings and tensors that have no effect on this model.
  std::set<std::string> biases{};  ///< Modules of which the bias alone is trained, and saved with the adapter.

  /// One line that names what is unused, or none.
  std::vector<std::string> notes() const;

  /// Zero if the module has no LoRA.
  int64_t padded_rank(const std::string& name) const {
    return modules.contains(name) ? modules.at(name).padded_rank() : 0;
  }
};

/// Whether the adapter changes the routed experts, in a line for the user.
std::string describe_expert_training(const ModelSpec& model, const AdapterSpec& adapter);

/// Selects modules by PEFT's rules. It is an error to select none.
AdapterSpec select_modules(const ModelSpec& model, LoraOptions options);

/// Refuses a module or layer that the model lacks. In a new adapter's settings that is a mistake, which would leave
/// something untrained.
void check_targets(const ModelSpec& model, const LoraOptions& options);

}  // namespace onefit
