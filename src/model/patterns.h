// Regular expressions that options give for the names of modules.
#pragma once

#include <regex>
#include <string>

#include "base/error.h"

namespace onefit {

/// `before` is put in front of the user's pattern. Errors name the option.
inline std::regex compile_pattern(const char* option, const std::string& pattern, const std::string& before = "") {
  constexpr size_t kLongest = 2048;  // the library recurses for each character
  require(pattern.size() <= kLongest, option, " has a pattern of over ", kLongest,
          " characters; give a list of names.");
  try {
    return std::regex(concat(before, "(?:", pattern, ")"));
  } catch (const std::regex_error& error) {
    fail(option, "=\"", pattern, "\" is not a regular expression that can be read here (", error.what(), ").");
  }
}

}  // namespace onefit
