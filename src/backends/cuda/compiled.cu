// What the kernels that the current device runs were compiled for.
#include "backends/cuda/hopper.cuh"

namespace onefit::cuda {
namespace {

/// Never run. Its limit of threads tells the host what only device code knows.
__global__ void __launch_bounds__(kHasWarpGroups ? kGroupThreads : kWarp) witness() {}

cudaFuncAttributes ask_witness() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, witness));
  return attributes;
}

}  // namespace

bool has_hopper_kernels() { return ask_witness().ptxVersion >= 90; }

bool has_warp_groups() { return ask_witness().maxThreadsPerBlock == kGroupThreads; }

}  // namespace onefit::cuda
