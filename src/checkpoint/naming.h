#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "io/tensor_index.h"

namespace onefit {

inline bool lies_within(const std::string& name, const std::string& module) {
  return ("." + name).find("." + module + ".") != std::string::npos;
}

/// Or of its projector.
inline bool is_of_vision_tower(const std::string& name) {
  constexpr std::array kRoots{"connector",    "embed_vision", "multi_modal_projector",
                              "vision_model", "vision_tower", "visual"};
  return std::ranges::any_of(kRoots, [&name](const char* root) { return lies_within(name, root); });
}

/// Earlier versions of transformers had no "model." before a tower, and one more level within SigLIP.
inline std::string todays_tower_name(std::string name) {
  if (const size_t at = name.find("vision_tower.vision_model."); at != std::string::npos)
    name.erase(at + std::strlen("vision_tower."), std::strlen("vision_model."));
  return name.starts_with("model.") ? name : "model." + name;
}

/// How names start in a text model. That depends on whether it is part of a multimodal one, and on transformers'
/// version.
struct Naming {
  std::string_view body = "model.", head = "lm_head";

  /// That which the names of these modules have.
  static Naming of(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (name.starts_with(kLanguageModelPrefix)) return {kLanguageModelPrefix, "lm_head"};
      if (name.starts_with(kTextModelPrefix)) return {kTextModelPrefix, "lm_head"};
      if (name.starts_with("language_model.")) return {"language_model.model.", "language_model.lm_head"};
    }
    return {};
  }

  std::string rename(const std::string& name, const Naming& to) const {
    if (is_of_vision_tower(name)) return name;
    if (name.starts_with(body)) return concat(to.body, name.substr(body.size()));
    return name.starts_with(head) ? concat(to.head, name.substr(head.size())) : name;
  }
};

}  // namespace onefit
