#include "model/lora_targets.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <utility>

#include "model/patterns.h"

namespace onefit {
namespace {

bool ends_with_module(const std::string& name, const std::string& ending) {
  return name == ending || name.ends_with("." + ending);
}

bool is_within(const std::string& name, const std::string& parent) {
  return concat(".", name, ".").find(concat(".", parent, ".")) != std::string::npos;
}

/// PEFT sees modules alone, so a bare parameter goes by the name of the one that holds it.
std::string module_name(const ModuleSpec& module, const Slice& slice) {
  return module.kind == ModuleKind::parameter ? slice.name.substr(0, slice.name.rfind('.')) : slice.name;
}

bool any_module(const ModelSpec& model, const std::function<bool(const std::string&)>& test) {
  return std::ranges::any_of(model.table, [&test](const ModuleSpec& module) {
    return module.kind != ModuleKind::parameter && std::ranges::any_of(module.slices, test, &Slice::name);
  });
}

bool names_a_module(const ModelSpec& model, const std::string& ending) {
  return any_module(model, [&ending](const std::string& name) { return ends_with_module(name, ending); });
}

bool names_a_parent(const ModelSpec& model, const std::string& parent) {
  return any_module(model, [&parent](const std::string& name) { return is_within(name, parent); });
}

bool has_layer(const ModelSpec& model, int layer) { return layer >= 0 && layer < std::ssize(model.layers); }

std::string entry(const char* option, const auto& value) { return concat(option, " \"", value, "\""); }

/// Names, or else a pattern.
class Selector {
 public:
  Selector(const char* option, const std::vector<std::string>& endings, const std::string& pattern)
      : option_(option), endings_(endings), text_(pattern) {
    if (!pattern.empty()) pattern_.emplace(option, pattern);
  }

  bool matches(const std::string& name) const {
    if (pattern_) return pattern_->matches(name);
    return std::ranges::any_of(endings_, [&name](const std::string& ending) { return ends_with_module(name, ending); });
  }

  void list_unused(const ModelSpec& model, std::vector<std::string>& unused) const {
    if (pattern_ && !any_module(model, [this](const std::string& name) { return matches(name); }))
      unused.push_back(entry(option_, text_));
    for (const std::string& ending : endings_) {
      if (!names_a_module(model, ending)) unused.push_back(entry(option_, ending));
    }
  }

 private:
  const char* option_;
  const std::vector<std::string>& endings_;
  const std::string& text_;
  std::optional<Pattern> pattern_;
};

/// PEFT's `rank_pattern` and `alpha_pattern`.
template <class T>
class Overrides {
 public:
  Overrides(const char* option, const std::vector<std::pair<std::string, T>>& values, T usual) : usual_(usual) {
    for (const auto& [text, value] : values) rules_.push_back({entry(option, text), Pattern(option, text), value});
  }

  T of(const std::string& name) {
    for (Rule& rule : rules_) {
      if (!matches_an_ending(rule.pattern, name)) continue;
      rule.is_used = true;
      return rule.value;
    }
    return usual_;
  }

  void list_unused(std::vector<std::string>& unused) const {
    for (const Rule& rule : rules_) {
      if (!rule.is_used) unused.push_back(rule.label);
    }
  }

 private:
  struct Rule {
    std::string label;
    Pattern pattern;
    T value;
    bool is_used = false;
  };

  static bool matches_an_ending(const Pattern& pattern, const std::string& name) {
    for (size_t first = 0; first < name.size(); ++first) {
      if ((first == 0 || name[first - 1] == '.') && pattern.matches(name, first)) return true;
    }
    return false;
  }

  std::vector<Rule> rules_;
  T usual_;
};

std::string describe_choices(const ModelSpec& model) {
  std::set<std::string> names;
  for (const ModuleSpec& module : model.table) {
    for (const Slice& slice : module.slices) {
      if (module.kind == ModuleKind::linear) names.insert(slice.name.substr(slice.name.rfind('.') + 1));
    }
  }
  return concat("This model's linear modules are: ", join(names), ".");
}

std::set<std::string> select_whole(const ModelSpec& model, const std::vector<std::string>& parents) {
  std::set<std::string> whole;
  for (const ModuleSpec& module : model.table) {
    for (const Slice& slice : module.slices) {
      const std::string name = module_name(module, slice);
      if (std::ranges::any_of(parents, [&name](const std::string& parent) { return is_within(name, parent); }))
        whole.insert(slice.name);
    }
  }
  for (const ModuleSpec& module : model.table) {
    const std::string& first = module.name();
    for (const Slice& slice : module.slices) {
      require(whole.contains(slice.name) == whole.contains(first), "modules_to_save must name both ", first, " and ",
              slice.name, " or neither, since they are one matrix here.");
    }
  }
  return whole;
}

LoraShape shape_of(int rank, double alpha, bool rslora) {
  require(rank >= 1 && rank <= 4096, "r must be from 1 to 4096, not ", rank, ".");
  require(std::abs(alpha) < 1e30, "lora_alpha must be finite.");
  return {rank, alpha, static_cast<float>(alpha / (rslora ? std::sqrt(rank) : rank))};
}

}  // namespace

std::vector<std::string> AdapterSpec::notes() const {
  if (unused.empty()) return {};
  constexpr size_t kMostNamed = 12;
  return {
      concat("These parts of the adapter have no effect on this model: ", join(unused | std::views::take(kMostNamed)),
             unused.size() > kMostNamed ? concat(" and ", unused.size() - kMostNamed, " more.") : ".")};
}

void check_targets(const ModelSpec& model, const LoraOptions& options) {
  for (const std::string& ending : options.target_modules) {
    require(names_a_module(model, ending), "target_modules: no module is called \"", ending, "\". ",
            describe_choices(model));
  }
  for (const std::string& parent : options.modules_to_save)
    require(names_a_parent(model, parent), "modules_to_save: no module is called \"", parent, "\".");
  for (const int layer : options.layers_to_transform) {
    require(has_layer(model, layer), "layers_to_transform names layer ", layer, ", but the model has ",
            model.layers.size(), ".");
  }
}

AdapterSpec select_modules(const ModelSpec& model, LoraOptions options) {
  if (options.target_modules.empty() && options.target_pattern.empty()) {
    require(!model.default_targets.empty(),
            "PEFT has no default target_modules for this family. Give \"all-linear\", or ", "some names. ",
            describe_choices(model));
    options.target_modules = model.default_targets;
  }
  require(options.lora_dropout >= 0 && options.lora_dropout < 1, "lora_dropout must be at least 0 and below 1, not ",
          options.lora_dropout, ".");
  const bool all_linear = options.target_pattern == "all-linear";
  const Selector targets("target_modules", options.target_modules, options.target_pattern);
  const Selector excluded("exclude_modules", options.exclude_modules, options.exclude_pattern);
  Overrides ranks("rank_pattern", options.rank_pattern, options.r);
  Overrides alphas("alpha_pattern", options.alpha_pattern, options.lora_alpha);
  const std::vector<int>& layers = options.layers_to_transform;
  std::set<std::string> whole = select_whole(model, options.modules_to_save);

  std::map<std::string, LoraShape> selected;
  for (const ModuleSpec& module : model.table) {
    if (module.kind == ModuleKind::parameter) continue;
    const bool is_in_layers = layers.empty() || std::ranges::count(layers, module.layer) > 0;
    for (const Slice& slice : module.slices) {
      // A module that is given by its full name, such as lm_head, is a target in whichever layer.
      if (!is_in_layers && std::ranges::count(options.target_modules, slice.name) == 0) continue;
      const bool wanted =
          all_linear ? module.kind == ModuleKind::linear && !model.is_head(module) : targets.matches(slice.name);
      if (!wanted || excluded.matches(slice.name) || whole.contains(slice.name)) continue;
      require(module.kind == ModuleKind::linear, "target_modules selects ", slice.name,
              ", but LoRA is built for linear modules only. Name it in modules_to_save to train all of it.");
      selected[slice.name] = shape_of(ranks.of(slice.name), alphas.of(slice.name), options.use_rslora);
    }
  }
  require(!selected.empty(), "target_modules=\"", options.target_pattern, join(options.target_modules),
          "\" selects no module. ", describe_choices(model));

  std::vector<std::string> unused;
  if (!all_linear) targets.list_unused(model, unused);
  excluded.list_unused(model, unused);
  ranks.list_unused(unused);
  alphas.list_unused(unused);
  for (const int layer : layers) {
    if (!has_layer(model, layer)) unused.push_back(entry("layers_to_transform", layer));
  }
  // They are not saved again, since PEFT would look for their tensors.
  for (const std::string& parent : std::exchange(options.modules_to_save, {})) {
    names_a_parent(model, parent) ? options.modules_to_save.push_back(parent)
                                  : unused.push_back(entry("modules_to_save", parent));
  }
  return {std::move(options), std::move(selected), std::move(whole), {}, std::move(unused)};
}

}  // namespace onefit
