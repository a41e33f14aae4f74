#pragma once

#include <filesystem>

namespace onefit {

/// Where a plug-in or a program lies: beside the engine's own library.
std::filesystem::path installed_file(const char* name);

}  // namespace onefit
