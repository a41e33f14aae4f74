#include "model/lora_targets.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <utility>

#include "model/patterns.h"

namespace onefit {
namespace {

constexpr const char* kExpertTargetsText = R"(target_parameters=["experts.gate_up_proj", "experts.down_proj"])";

bool ends_with_module(const std::string& name, const std::string& ending) {
  return name == ending || name.ends_with("." + ending);
}

bool is_within(const std::string& name, const std::string& parent) {
  return concat(".", name, ".").find(concat(".", parent, ".")) != std::string::npos;
}

/// PEFT sees modules alone, so a bare parameter goes by the name of the one that holds it.
std::string module_name(const ModuleSpec& module, const Slice& slice) {
  return module.weight_name(slice) == slice.name ? slice.name.substr(0, slice.name.rfind('.')) : slice.name;
}

bool is_module(const ModuleSpec& module) { return module.kind != ModuleKind::parameter && !module.is_bare; }

bool any_module(const ModelSpec& model, const std::function<bool(const std::string&)>& test) {
  return std::ranges::any_of(model.table, [&test](const ModuleSpec& module) {
    return is_module(module) && std::ranges::any_of(module.slices, test, &Slice::name);
  });
}

bool names_a_module(const ModelSpec& model, const std::string& ending) {
  return any_module(model, [&ending](const std::string& name) { return ends_with_module(name, ending); });
}

bool names_a_parent(const ModelSpec& model, const std::string& parent) {
  return std::ranges::any_of(model.table, [&parent](const ModuleSpec& module) {
    return std::ranges::any_of(module.slices,
                               [&](const Slice& slice) { return is_within(module_name(module, slice), parent); });
  });
}

/// Of those that can have LoRA.
bool any_parameter(const ModelSpec& model, const std::function<bool(const std::string&)>& test) {
  return std::ranges::any_of(model.table, [&test](const ModuleSpec& module) {
    return module.is_projection() &&
           std::ranges::any_of(module.slices, [&](const Slice& slice) { return test(module.weight_name(slice)); });
  });
}

bool names_a_parameter(const ModelSpec& model, const std::string& ending) {
  return any_parameter(model, [&ending](const std::string& name) { return ends_with_module(name, ending); });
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
      if (module.kind == ModuleKind::linear && is_module(module))
        names.insert(slice.name.substr(slice.name.rfind('.') + 1));
    }
  }
  return concat("This model's linear modules are: ", join(names), ".",
                model.mixture.layers > 0 ? concat(" Its experts take ", kExpertTargetsText, ".") : "");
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

/// As PEFT does for the task SEQ_CLS, whose list has the names that any model's head may have.
void save_scalar_head(const ModelSpec& model, std::vector<std::string>& modules_to_save) {
  std::erase_if(modules_to_save,
                [&](const std::string& name) { return name == "classifier" || name == model.head().name(); });
  modules_to_save.push_back(model.head().name());
}

void select_tokens(const ModelSpec& model, AdapterSpec& adapter) {
  const std::string& embedding = model.embedding().name();
  const std::string& head = model.head().name();
  for (const auto& [ending, tokens] : adapter.options.trainable_token_indices) {
    const bool is_head = ending == head && model.task == Task::language;
    require(is_head || ending.empty() || ends_with_module(embedding, ending), "trainable_token_indices names \"",
            ending, "\", but only the rows of ", embedding, " and lm_head can be trained.");
    const std::string& name = is_head ? head : embedding;
    require(!adapter.whole.contains(name) && !adapter.modules.contains(name), "trainable_token_indices is for ", name,
            ", which is also in modules_to_save or target_modules. Name it in only one.");
    const std::set<int32_t> distinct(tokens.begin(), tokens.end());
    require(!tokens.empty() && distinct.size() == tokens.size(),
            "trainable_token_indices must list some tokens, and none twice.");
    require(*distinct.begin() >= 0 && *distinct.rbegin() < model.vocabulary,
            "trainable_token_indices must be from 0 to ", model.vocabulary - 1,
            ". For new tokens, call resize_token_embeddings first.");
    adapter.tokens[name] = tokens;
  }
  if (adapter.tokens.empty() || !model.tied || adapter.whole.contains(embedding)) return;
  // PEFT cannot put both on one module.
  require(!adapter.whole.contains(head) && !adapter.modules.contains(head),
          "This model's head is its embedding, so trainable_token_indices trains its rows too. Leave lm_head out of ",
          "modules_to_save and target_modules, or name both in modules_to_save.");
  require(!adapter.tokens.contains(head) || adapter.tokens[head] == adapter.tokens[embedding],
          "This model's head is its embedding, so trainable_token_indices must be the same for both. Give one list.");
  adapter.tokens.erase(head);
}

/// PEFT takes the parameters that are called "bias", which those of stacked experts are not.
void select_biases(const ModelSpec& model, AdapterSpec& adapter) {
  const std::string& which = adapter.options.bias;
  require_one_of("bias", which, {"none", "all", "lora_only"});
  for (const ModuleSpec& module : model.table) {
    if (!module.bias || module.experts > 0 || module.is_frozen || adapter.whole.contains(module.name())) continue;
    for (const Slice& slice : module.slices) {
      if (which == "all" || (which == "lora_only" && adapter.modules.contains(slice.name)))
        adapter.biases.insert(slice.name);
    }
  }
}

LoraShape shape_of(int rank, double alpha, bool rslora) {
  require(rank >= 1 && rank <= 4096, "r must be from 1 to 4096, not ", rank, ".");
  require(std::abs(alpha) < 1e30, "lora_alpha must be finite.");
  return {rank, alpha, static_cast<float>(alpha / (rslora ? std::sqrt(rank) : rank))};
}

/// Moves to `target_parameters` what names the module `old`, which has become a part of the parameter `now`. Returns
/// whether anything did.
bool convert_target(const ModelSpec& model, LoraOptions& options, const std::string& old, const std::string& now) {
  const size_t before = options.target_parameters.size();
  if (!options.target_pattern.empty()) {
    const Pattern pattern("target_modules", options.target_pattern);
    const auto was_matched = [&](const std::string& name) {
      return ends_with_module(name, now) && (options.target_pattern == "all-linear" ||
                                             pattern.matches(name.substr(0, name.size() - now.size()) + old));
    };
    if (any_parameter(model, was_matched)) options.target_parameters.push_back(now);
  }
  std::erase_if(options.target_modules, [&](const std::string& target) {
    if (!ends_with_module(target, old)) return false;
    const std::string parameter = target.substr(0, target.size() - old.size()) + now;
    if (!names_a_parameter(model, parameter)) return false;
    options.target_parameters.push_back(parameter);
    return !names_a_module(model, target);
  });
  return options.target_parameters.size() > before;
}

/// See `MixtureSpec::has_module_names`. The gate and up then share one A, of twice the rank.
LoraOptions with_converted_targets(const ModelSpec& model, LoraOptions options) {
  if (!model.mixture.has_module_names) return options;
  options.default_targets = false;
  convert_target(model, options, "gate", "gate.weight");
  convert_target(model, options, "down_proj", "down_proj");
  const bool has_gate = convert_target(model, options, "gate_proj", "gate_up_proj");
  require(has_gate == convert_target(model, options, "up_proj", "gate_up_proj"),
          "target_modules must name both gate_proj and up_proj or neither, since the experts have them as one matrix.");
  if (!has_gate) return options;
  options.rank_pattern.emplace_back("gate_up_proj", 2 * std::min(options.r, 1 << 20));
  options.alpha_pattern.emplace_back("gate_up_proj", 2 * options.lora_alpha);
  return options;
}

/// Adds those of `target_parameters`.
void select_parameters(const ModelSpec& model, const LoraOptions& options, const std::set<std::string>& whole,
                       const std::function<void(const Slice&, const std::string&)>& select) {
  const std::string no_pattern;
  const Selector targets("target_parameters", options.target_parameters, no_pattern);
  for (const ModuleSpec& module : model.table) {
    for (const Slice& slice : module.slices) {
      const std::string name = module.weight_name(slice);
      if (!module.is_projection() || !targets.matches(name) || whole.contains(slice.name)) continue;
      require(options.lora_dropout == 0 && !options.use_dora, "LoRA on the parameter ", name,
              " can have neither lora_dropout nor use_dora, as in PEFT. Turn them off, or name other targets.");
      select(slice, name);
    }
  }
}

}  // namespace

std::string describe_expert_training(const ModelSpec& model, const AdapterSpec& adapter) {
  const bool trains = std::ranges::any_of(model.table, [&adapter](const ModuleSpec& module) {
    return module.experts > 0 && (adapter.modules.contains(module.name()) || adapter.whole.contains(module.name()));
  });
  return trains ? "The adapter trains the routed experts."
                : concat("The routed experts are not trained. For LoRA on them, add ", kExpertTargetsText, ".");
}

std::vector<std::string> AdapterSpec::notes() const {
  if (unused.empty()) return {};
  constexpr size_t kMostNamed = 12;
  return {
      concat("These parts of the adapter have no effect on this model: ", join(unused | std::views::take(kMostNamed)),
             unused.size() > kMostNamed ? concat(" and ", unused.size() - kMostNamed, " more.") : ".")};
}

void check_targets(const ModelSpec& model, const LoraOptions& given) {
  const LoraOptions options = with_converted_targets(model, given);
  for (const std::string& ending : options.target_parameters) {
    require(names_a_parameter(model, ending), "target_parameters: no matrix is called \"", ending, "\". ",
            describe_choices(model));
  }
  for (const std::string& ending : options.target_modules) {
    require(names_a_module(model, ending), "target_modules: no module is called \"", ending, "\". ",
            describe_choices(model));
  }
  for (const std::string& parent : options.modules_to_save)
    require(names_a_parent(model, parent) || (model.task == Task::reward && parent == "classifier"),
            "modules_to_save: no module is called \"", parent, "\".");
  for (const int layer : options.layers_to_transform) {
    require(has_layer(model, layer), "layers_to_transform names layer ", layer, ", but the model has ",
            model.layers.size(), ".");
  }
}

AdapterSpec select_modules(const ModelSpec& model, LoraOptions options) {
  options = with_converted_targets(model, std::move(options));
  if (options.target_modules.empty() && options.target_pattern.empty()) {
    require(!model.default_targets.empty() || !options.target_parameters.empty(),
            "PEFT has no default target_modules for this family. Give \"all-linear\", or ", "some names. ",
            describe_choices(model));
    if (options.default_targets) options.target_modules = model.default_targets;
  }
  require(options.lora_dropout >= 0 && options.lora_dropout < 1, "lora_dropout must be at least 0 and below 1, not ",
          options.lora_dropout, ".");
  const bool all_linear = options.target_pattern == "all-linear";
  const Selector targets("target_modules", options.target_modules, options.target_pattern);
  const Selector excluded("exclude_modules", options.exclude_modules, options.exclude_pattern);
  Overrides ranks("rank_pattern", options.rank_pattern, options.r);
  Overrides alphas("alpha_pattern", options.alpha_pattern, options.lora_alpha);
  const std::vector<int>& layers = options.layers_to_transform;
  if (model.task == Task::reward) save_scalar_head(model, options.modules_to_save);
  std::set<std::string> whole = select_whole(model, options.modules_to_save);

  std::map<std::string, LoraShape> selected;
  for (const ModuleSpec& module : model.table) {
    if (!is_module(module) || module.is_frozen) continue;
    const bool is_in_layers = layers.empty() || std::ranges::count(layers, module.layer) > 0;
    for (const Slice& slice : module.slices) {
      // A module that is given by its full name, such as lm_head, is a target in whichever layer.
      if (!is_in_layers && std::ranges::count(options.target_modules, slice.name) == 0) continue;
      const bool wanted =
          all_linear ? module.kind == ModuleKind::linear && !model.is_head(module) : targets.matches(slice.name);
      if (!wanted || excluded.matches(slice.name) || whole.contains(slice.name)) continue;
      require(module.kind == ModuleKind::linear || (&module == &model.embedding() && !options.use_dora),
              "target_modules selects ", slice.name,
              ", but LoRA is built for linear modules only, and without DoRA for ",
              "the token embedding. Name it in modules_to_save to train all of it.");
      selected[slice.name] = shape_of(ranks.of(slice.name), alphas.of(slice.name), options.use_rslora);
    }
  }
  select_parameters(model, options, whole, [&](const Slice& slice, const std::string& name) {
    selected[slice.name] = shape_of(ranks.of(name), alphas.of(name), options.use_rslora);
  });
  require(!selected.empty(), "target_modules=\"", options.target_pattern, join(options.target_modules),
          "\" selects no module. ", describe_choices(model));

  std::vector<std::string> unused;
  if (!all_linear && (options.target_pattern.empty() || !model.mixture.has_module_names))
    targets.list_unused(model, unused);
  for (const std::string& ending : options.target_parameters) {
    if (!names_a_parameter(model, ending)) unused.push_back(entry("target_parameters", ending));
  }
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
  AdapterSpec adapter{std::move(options), std::move(selected), std::move(whole), {}, std::move(unused)};
  select_tokens(model, adapter);
  select_biases(model, adapter);
  return adapter;
}

}  // namespace onefit
