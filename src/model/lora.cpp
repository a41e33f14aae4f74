#include "model/lora.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/random.h"
#include "model/patterns.h"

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
    if (!pattern.empty()) pattern_ = compile_pattern(option, pattern);
  }

  bool matches(const std::string& name) const {
    if (pattern_) return std::regex_match(name, *pattern_);
    return std::ranges::any_of(endings_, [&name](const std::string& ending) { return ends_with_module(name, ending); });
  }

 private:
  const std::vector<std::string>& endings_;
  std::optional<std::regex> pattern_;
};

/// PEFT's `rank_pattern` and `alpha_pattern`.
template <class T>
class Overrides {
 public:
  Overrides(const char* option, const std::vector<std::pair<std::string, T>>& values, T usual) : usual_(usual) {
    for (const auto& [pattern, value] : values)
      values_.emplace_back(compile_pattern(option, pattern, R"((?:.*\.)?)"), value);
  }

  T of(const std::string& name) const {
    for (const auto& [pattern, value] : values_) {
      if (std::regex_match(name, pattern)) return value;
    }
    return usual_;
  }

 private:
  std::vector<std::pair<std::regex, T>> values_;
  T usual_;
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

std::set<std::string> select_whole(const ModelSpec& model, const std::vector<std::string>& wanted) {
  std::set<std::string> whole;
  for (const std::string& part : wanted) {
    const auto is_within = [&part](const Slice& slice) {
      return concat(".", slice.name, ".").find(concat(".", part, ".")) != std::string::npos;
    };
    bool found = false;
    for (const ModuleSpec& module : model.table) {
      for (const Slice& slice : module.slices) {
        if (is_within(slice)) whole.insert(slice.name);
      }
      found = found || std::ranges::any_of(module.slices, is_within);
    }
    require(found, "modules_to_save: no module is called \"", part, "\".");
  }
  for (const ModuleSpec& module : model.table) {
    const std::string& first = module.slices[0].name;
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

AdapterSpec select_modules(const ModelSpec& model, LoraOptions options) {
  if (options.target_modules.empty() && options.target_pattern.empty()) options.target_modules = model.default_targets;
  check_ranges(model, options);
  const bool all_linear = options.target_pattern == "all-linear";
  const Selector targets("target_modules", options.target_modules, options.target_pattern);
  const Selector excluded("exclude_modules", options.exclude_modules, options.exclude_pattern);
  const Overrides ranks("rank_pattern", options.rank_pattern, options.r);
  const Overrides alphas("alpha_pattern", options.alpha_pattern, options.lora_alpha);
  const std::vector<int>& layers = options.layers_to_transform;
  std::set<std::string> whole = select_whole(model, options.modules_to_save);

  std::map<std::string, LoraShape> selected;
  for (const ModuleSpec& module : model.table) {
    if (!layers.empty() && std::ranges::find(layers, module.layer) == layers.end()) continue;
    for (const Slice& slice : module.slices) {
      const bool wanted =
          all_linear ? module.kind == Kind::linear && module.role != Role::head : targets.matches(slice.name);
      if (!wanted || excluded.matches(slice.name) || whole.contains(slice.name)) continue;
      require(module.kind == Kind::linear, "target_modules selects ", slice.name,
              ", but LoRA is built for linear modules only. Name it in modules_to_save to train all of it.");
      selected[slice.name] = shape_of(ranks.of(slice.name), alphas.of(slice.name), options.use_rslora);
    }
  }
  require(!selected.empty(), "target_modules=\"", options.target_pattern, join(options.target_modules),
          "\" selects no module. ", describe_choices(model));
  return {std::move(options), std::move(selected), std::move(whole)};
}

std::vector<float> gaussian_start(uint64_t key, int64_t rank, int64_t first_col, int64_t cols) {
  std::vector<float> a;
  a.reserve(rank * cols);
  for (int64_t row = 0; row < rank; ++row) {
    const uint64_t row_key = derive_key(key, row);
    for (auto col = static_cast<uint32_t>(first_col); col < first_col + cols; ++col) {
      // Box and Muller's transform.
      const float radius = std::sqrt(-2 * std::log(random_unit(row_key, 2 * col)));
      const float angle = 2 * std::numbers::pi_v<float> * random_unit(row_key, 2 * col + 1);
      a.push_back(radius * std::cos(angle) / static_cast<float>(rank));
    }
  }
  return a;
}

}  // namespace onefit
