// JSON files, with errors that name the file and the field.
#pragma once

#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/json_fwd.h"

namespace onefit {

/// Text that must hold one JSON object. `origin` names it in errors.
Json parse_object(const std::string& origin, std::string_view text);

/// A file that holds one JSON object. A null field counts as absent.
class JsonFile {
 public:
  explicit JsonFile(const std::filesystem::path& path);
  JsonFile(std::string origin, Json object) : origin_(std::move(origin)), object_(std::move(object)) {}

  const std::string& origin() const { return origin_; }
  const Json& object() const { return object_; }
  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  /// Whether the field is there and is not false, zero or empty.
  bool is_on(const std::string& key) const;

  template <class T>
  T get(const std::string& key) const {
    require(has(key), origin_, " lacks the field ", key, ".");
    if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) {
      check_number(key, std::numeric_limits<T>::max(), std::is_integral_v<T>);
    }
    try {
      return object_[key].get<T>();
    } catch (const Json::exception&) {
      fail(origin_, ": ", key, " cannot be ", object_[key].dump(), ".");
    }
  }

  template <class T>
  T get(const std::string& key, T fallback) const {
    return has(key) ? get<T>(key) : std::move(fallback);
  }

  template <class T>
  std::optional<T> find(const std::string& key) const {
    return has(key) ? std::optional(get<T>(key)) : std::nullopt;
  }

  /// Refuses the field's value by name.
  [[noreturn]] void refuse(const std::string& key, const std::string& reason) const;

 private:
  void check_number(const std::string& key, double bound, bool whole) const;

  std::string origin_;
  Json object_;
};

}  // namespace onefit
