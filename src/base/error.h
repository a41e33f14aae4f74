#pragma once

#include <source_location>
#include <sstream>
#include <stdexcept>
#include <string>

#include "onefit/error.h"

namespace onefit {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

/// Reports something that the user can mend.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

/// Refuses an option whose value is not among `choices`.
inline void require_one_of(const char* option, const std::string& value, std::initializer_list<const char*> choices) {
  for (const char* choice : choices) {
    if (value == choice) return;
  }
  fail(option, "=\"", value, "\" is not supported; use one of: ", join(choices), ".");
}

/// An invariant of our own. Breaking it is a bug, not bad input.
inline void expect(bool holds, const char* what, std::source_location where = std::source_location::current()) {
  if (!holds)
    throw std::logic_error(concat("onefit bug: expected ", what, " at ", where.file_name(), ":", where.line()));
}

}  // namespace onefit
