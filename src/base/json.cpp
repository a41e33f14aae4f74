#include "base/json.h"

#include <cerrno>
#include <cstring>
#include <fstream>

namespace onefit {

JsonFile::JsonFile(const std::filesystem::path& path) : origin_(path.string()) {
  std::ifstream file(path);
  if (!file) fail("Cannot read ", origin_, ": ", std::strerror(errno), ".");
  try {
    object_ = Json::parse(file);
  } catch (const std::exception& error) {
    fail(origin_, " is not valid JSON: ", error.what());
  }
  require(object_.is_object(), origin_, " must hold a JSON object.");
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
