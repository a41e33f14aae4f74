// Preloaded into a process, it shows the machine's first GPU as card 1 of two. Card 0 exists only in the count: asking
// for it ends the process.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

extern "C" int cuDeviceGetCount(int* count) {  // NOLINT(readability-identifier-naming)
  *count = 2;
  return 0;
}

extern "C" int cuDeviceGet(int* device, int index) {  // NOLINT(readability-identifier-naming)
  if (index == 0) {
    static_cast<void>(std::fputs("card 0 was touched\n", stderr));
    std::_Exit(3);
  }
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"))(device, index - 1);
}
