#include "backends/cpu/communicator.h"

#include <dlfcn.h>

#include "base/installation.h"

namespace onefit::cpu {

Communicator::Connect& gloo() {
  void* library = dlopen(installed_file("libonefit_gloo.so").c_str(), RTLD_NOW);
  if (library == nullptr) {
    fail("Several CPU devices need Gloo. Install it (libgloo-dev on Debian and Ubuntu), and then onefit again. ",
         dlerror());
  }
  return *reinterpret_cast<Communicator::Connect*>(dlsym(library, Communicator::kEntry));
}

}  // namespace onefit::cpu
