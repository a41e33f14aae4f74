#pragma once

#include <string>
#include <vector>

#include "io/tensor_index.h"

namespace onefit {

/// How names start in a text model. That depends on whether it is part of a multimodal one, and on transformers'
/// version.
struct Naming {
  std::string_view body = "model.", head = "lm_head";

  /// That which the names of these modules have.
  static Naming of(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (name.starts_with(kLanguageModelPrefix)) return {kLanguageModelPrefix, "lm_head"};
      if (name.starts_with("language_model.")) return {"language_model.model.", "language_model.lm_head"};
    }
    return {};
  }

  std::string rename(const std::string& name, const Naming& to) const {
    if (name.starts_with(body)) return concat(to.body, name.substr(body.size()));
    return name.starts_with(head) ? concat(to.head, name.substr(head.size())) : name;
  }
};

}  // namespace onefit
