#include "base/installation.h"

#include <dlfcn.h>

namespace onefit {

std::filesystem::path installed_file(const char* name) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&installed_file), &self);
  return std::filesystem::absolute(self.dli_fname).replace_filename(name);
}

}  // namespace onefit
