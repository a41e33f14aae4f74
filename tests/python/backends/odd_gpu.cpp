// Preloaded into a process, it makes the machine's GPU seem another, as the environment says.
#include <dlfcn.h>

#include <cstdlib>

namespace {

template <class Function>
Function* real(const char* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(library, RTLD_NOW), name));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kVirtualMemoryManagement = 102;
  const int status = real<decltype(cuDeviceGetAttribute)>("libcuda.so.1", __func__)(value, attribute, device);
  if (attribute == kVirtualMemoryManagement && std::getenv("NO_VIRTUAL_MEMORY") != nullptr) *value = 0;
  return status;
}
}
// NOLINTEND(readability-identifier-naming)
