#include "model/config.h"

#include <algorithm>

#include "model/patterns.h"

namespace onefit {

CacheLayout ModelConfig::cache_layout(int64_t page_bytes) const {
  std::vector<StateSpec> states = spec.states();
  states.insert(states.end(), mtp_states.begin(), mtp_states.end());
  for (StateSpec& state : states) {
    if (auto* paged = std::get_if<PagedKv>(&state)) paged->in_fp8 = fp8_cache;
  }
  return {states, compute_dtype, page_bytes};
}

Formats select_quantized(const ModelConfig& config, const Format& format,
                         const std::optional<std::vector<std::string>>& skip_modules) {
  std::vector<std::pair<std::string, Pattern>> skipped;
  for (const std::string& name : skip_modules.value_or(std::vector<std::string>())) {
    skipped.emplace_back(name, Pattern(kSkipModulesOption, name));
  }
  const auto is_skipped = [&skipped](const std::string& name) {
    return std::ranges::any_of(
        skipped, [&name](const auto& each) { return name.ends_with(each.first) || each.second.matches_start(name); });
  };

  Formats formats;
  for (const ModuleSpec& module : config.spec.table) {
    const bool is_kept_head = config.spec.is_head(module) && !skip_modules;
    if (!config.spec.can_quantize(module) || is_kept_head || (config.adapter && config.changes(module))) continue;
    if (std::holds_alternative<Mxfp4Format>(format) && module.experts == 0) continue;
    for (const Slice& slice : module.slices) {
      if (!is_skipped(slice.name)) formats[slice.name] = format;
    }
  }
  return formats;
}

std::vector<std::string> dense_linear_names(const ModelConfig& config) {
  std::vector<std::string> skipped;
  for (const ModuleSpec& module : config.spec.table) {
    for (const Slice& slice : module.slices) {
      if (module.is_projection() && !config.quantized.contains(slice.name)) skipped.push_back(slice.name);
    }
  }
  return skipped;
}

}  // namespace onefit
