// What the kernels that the current device runs were compiled for.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kIsSm90a = true;
#else
constexpr bool kIsSm90a = false;
#endif
constexpr int kSm90aMark = 4 * kWarp;

/// Never run. Its limit of threads tells the host what only device code knows.
__global__ void __launch_bounds__(kIsSm90a ? kSm90aMark : kWarp) witness() {}

cudaFuncAttributes ask_witness() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, witness);
  cudaGetLastError();  // or the next launch would report it
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction) check(status);
  return attributes;
}

}  // namespace

int compiled_capability() { return ask_witness().ptxVersion; }

std::vector<int> compiled_capabilities() {
  std::vector<int> capabilities{__CUDA_ARCH_LIST__};
  for (int& capability : capabilities) capability /= 10;
  return capabilities;
}

bool compiled_for_sm90a() { return ask_witness().maxThreadsPerBlock == kSm90aMark; }

}  // namespace onefit::cuda
