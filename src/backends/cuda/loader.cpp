// Opens the CUDA plug-in. This is the one file of the folder that is part of the engine's own library.
#include <dlfcn.h>

#include "backends/cuda/cuda.h"
#include "base/installation.h"

namespace onefit::cuda {
namespace {

/// Asks the driver itself, so that a missing plug-in is not taken for a missing GPU.
int count_with_driver() {
  if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL) == nullptr) return 0;
  const auto initialise = reinterpret_cast<int (*)(unsigned)>(dlsym(RTLD_DEFAULT, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "cuDeviceGetCount"));
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  int count = 0;
  const int status = initialise(0);
  if (status == kStubLibrary || status == kNoDevice) return 0;
  require(status == 0 && get_count(&count) == 0, "The NVIDIA driver does not start (CUDA error ", status,
          "). See what nvidia-smi says, or set device=\"cpu\".");
  return count;
}

/// Checked before the plug-in is opened, which would fail with an old driver for a missing symbol.
void require_recent_driver() {
  constexpr int kNeeded = 13;
  int version = 0;
  reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "cuDriverGetVersion"))(&version);
  require(version / 1000 >= kNeeded, "The NVIDIA driver supports CUDA ", version / 1000, ", and onefit needs ", kNeeded,
          ": update it to 580 or later, or set device=\"cpu\".");
}

const Plugin& open_plugin() {
  require_recent_driver();
  const auto path = installed_file("libonefit_cuda.so");
  require(exists(path), "This machine has a GPU, but onefit was built without CUDA, as ", ONEFIT_WITHOUT_CUDA,
          ". Install it again with CUDA 13's nvcc on the PATH, or set device=\"cpu\".");
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) {
    fail("The CUDA plug-in does not load: ", dlerror(), ". Install onefit[cuda], or set device=\"cpu\".");
  }
  return *reinterpret_cast<const Plugin* (*)()>(dlsym(library, Plugin::kEntry))();
}

const Plugin& plugin() {
  static const Plugin& opened = open_plugin();
  return opened;
}

}  // namespace

int device_count() {
  static const int count = count_with_driver();
  if (count > 0) plugin();
  return count;
}

void require_device(int index) {
  require(index < device_count(), "device=\"cuda:", index, "\" is not there: ", device_count(),
          " GPUs are visible. `onefit devices` lists what can be named.");
  plugin().check(index);
}

DeviceState probe(int index) { return plugin().probe(index); }

std::unique_ptr<Backend> make_backend(int index) { return plugin().make_backend(index); }

}  // namespace onefit::cuda
