#include "base/json.h"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>

namespace onefit {
namespace {

/// Copying and printing recurse, so deeper values could overflow the stack.
constexpr int kDeepest = 64;

bool is_deeper(const Json& value, int depth) {
  return value.is_structured() && (depth == 0 || std::any_of(value.begin(), value.end(), [depth](const Json& part) {
                                     return is_deeper(part, depth - 1);
                                   }));
}

template <class Source>
Json parse_checked(const std::string& origin, Source& source) {
  Json object;
  try {
    object = Json::parse(source);
  } catch (const std::exception& error) {
    fail(origin, " is not valid JSON: ", error.what());
  }
  require(object.is_object(), origin, " must hold a JSON object.");
  require(!is_deeper(object, kDeepest), origin, " is nested more than ", kDeepest, " deep.");
  return object;
}

}  // namespace

Json parse_object(const std::string& origin, std::string_view text) { return parse_checked(origin, text); }

JsonFile::JsonFile(const std::filesystem::path& path) : origin_(path.string()) {
  std::ifstream file(path);
  if (!file) fail("Cannot read ", origin_, ": ", std::strerror(errno), ".");
  object_ = parse_checked(origin_, file);
}

void JsonFile::check_number(const std::string& key, double bound, bool whole) const {
  const Json& value = object_[key];
  if (!value.is_number()) return;
  const auto number = value.get<double>();
  require(std::abs(number) < bound && (!whole || number == std::floor(number)), origin_, ": ", key, " cannot be ",
          value.dump(), ".");
}

bool JsonFile::is_on(const std::string& key) const {
  if (!has(key)) return false;
  const Json& value = object_[key];
  return !value.empty() && value != Json(false) && value != Json(0);
}

void JsonFile::refuse(const std::string& key, const std::string& reason) const {
  fail(origin_, ": ", key, "=", object_.value(key, Json()).dump(), " is not supported; ", reason, ".");
}

}  // namespace onefit
