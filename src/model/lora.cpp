#include "model/lora.h"

#include <algorithm>
#include <cmath>
#include <regex>

namespace onefit {
namespace {

bool ends_with_module(const std::string& name, const std::string& ending) {
  return name == ending || name.ends_with("." + ending);
}

/// Names, or else a pattern.
class Selector {
 public:
  Selector(const char* option, const std::vector<std::string>& endings, const std::string& pattern)
      : endings_(endings) {
    try {
      if (!pattern.empty()) pattern_.emplace(pattern);
    } catch (const std::regex_error& error) {
      fail(option, "=\"", pattern, "\" is not a regular expression that can be read here (", error.what(),
           "); give a list of names.");
    }
  }

  bool matches(const std::string& name) const {
    if (pattern_) return std::regex_match(name, *pattern_);
    return std::ranges::any_of(endings_, [&name](const std::string& ending) { return ends_with_module(name, ending); });
  }

 private:
  const std::vector<std::string>& endings_;
  std::optional<std::regex> pattern_;
};

std::string describe_choices(const ModelSpec& model) {
  std::set<std::string> names;
  for (const ModuleSpec& module : model.table) {
    for (const Slice& slice : module.slices) {
      if (module.kind == Kind::linear) names.insert(slice.name.substr(slice.name.rfind('.') + 1));
    }
  }
  return concat("This model's linear modules are: ", join(names), ".");
}

bool names_a_module(const ModelSpec& model, const std::string& ending) {
  return std::ranges::any_of(model.table, [&ending](const ModuleSpec& module) {
    return std::ranges::any_of(module.slices,
                               [&ending](const Slice& slice) { return ends_with_module(slice.name, ending); });
  });
}

void check_ranges(const ModelSpec& model, const LoraOptions& options) {
  require(options.r >= 1 && options.r <= 4096, "r must be from 1 to 4096, not ", options.r, ".");
  require(std::isfinite(options.lora_alpha), "lora_alpha must be finite.");
  require(options.lora_dropout >= 0 && options.lora_dropout < 1, "lora_dropout must be at least 0 and below 1, not ",
          options.lora_dropout, ".");
  for (const std::string& ending : options.target_modules) {
    require(names_a_module(model, ending), "target_modules: no module is called \"", ending, "\". ",
            describe_choices(model));
  }
  for (const int layer : options.layers_to_transform) {
    require(layer >= 0 && layer < std::ssize(model.layers), "layers_to_transform names layer ", layer,
            ", but the model has ", model.layers.size(), ".");
  }
}

}  // namespace

float AdapterSpec::scale() const {
  return static_cast<float>(options.lora_alpha / (options.use_rslora ? std::sqrt(options.r) : options.r));
}

AdapterSpec select_modules(const ModelSpec& model, LoraOptions options) {
  if (options.target_modules.empty() && options.target_pattern.empty()) options.target_modules = {"q_proj", "v_proj"};
  check_ranges(model, options);
  const bool all_linear = options.target_pattern == "all-linear";
  const Selector targets("target_modules", options.target_modules, options.target_pattern);
  const Selector excluded("exclude_modules", options.exclude_modules, options.exclude_pattern);
  const std::vector<int>& layers = options.layers_to_transform;

  std::set<std::string> selected;
  for (const ModuleSpec& module : model.table) {
    if (!layers.empty() && std::ranges::find(layers, module.layer) == layers.end()) continue;
    for (const Slice& slice : module.slices) {
      const bool wanted =
          all_linear ? module.kind == Kind::linear && module.role != Role::head : targets.matches(slice.name);
      if (!wanted || excluded.matches(slice.name)) continue;
      require(module.kind == Kind::linear, "target_modules selects ", slice.name,
              ", but LoRA is built for linear modules only.");
      selected.insert(slice.name);
    }
  }
  require(!selected.empty(), "target_modules=\"", options.target_pattern, join(options.target_modules),
          "\" selects no module. ", describe_choices(model));
  return {std::move(options), std::move(selected)};
}

}  // namespace onefit
