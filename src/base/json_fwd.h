// The names of json.h alone, for headers. The JSON library takes seconds to compile wherever it is included.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace onefit {

using Json = nlohmann::json;
class JsonFile;

}  // namespace onefit
