// Nearly all the time of pinning goes into page faults, which `cudaHostAlloc` takes on one thread, 4 KiB at a time.
#include "backends/cuda/runtime/pinned.h"

#include <sys/mman.h>

#include <algorithm>
#include <thread>

#include "backends/cuda/runtime/driver.h"
#include "base/numeric.h"
#include "base/parallel.h"

namespace onefit::cuda {
namespace {

constexpr int64_t kPageBytes = 4 * kKiB;
constexpr int64_t kHugePageBytes = 2 * kMiB;
constexpr int64_t kMostThreads = 16;

void fault_in(std::byte* memory, int64_t bytes) {
  const int64_t threads = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, kMostThreads);
  const int64_t share = round_up(ceil_div(bytes, threads), kHugePageBytes);
  in_parallel(ceil_div(bytes, share), [=](size_t index) {
    const int64_t begin = static_cast<int64_t>(index) * share;
    for (int64_t at = begin; at < std::min(begin + share, bytes); at += kPageBytes) memory[at] = {};
  });
}

void require_pinned(cudaError_t status, int64_t bytes) {
  cudaGetLastError();  // or the next launch would report it
  require(status == cudaSuccess, "Cannot pin ", format_bytes(bytes), " of host memory: ", cudaGetErrorString(status),
          ".");
}

HostMemory register_own(int64_t bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapped != MAP_FAILED, "Cannot take ", format_bytes(bytes), " of host memory.");
  const HostMemory pages(static_cast<std::byte*>(mapped), [bytes](std::byte* taken) { munmap(taken, bytes); });
  madvise(mapped, bytes, MADV_HUGEPAGE);
  madvise(mapped, bytes, MADV_DONTFORK);  // or a fork would copy all of it
  fault_in(pages.get(), bytes);
  require_pinned(cudaHostRegister(mapped, bytes, cudaHostRegisterMapped), bytes);
  return {pages.get(), [pages](std::byte* taken) { cudaHostUnregister(taken); }};
}

}  // namespace

HostMemory allocate_pinned(CUdevice device, int64_t bytes) {
  int keeps_address = 0;  // Not every driver gives registered memory the same on the device.
  check(cuDeviceGetAttribute(&keeps_address, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device));
  if (keeps_address != 0) return register_own(bytes);
  void* memory = nullptr;
  require_pinned(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), bytes);
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

}  // namespace onefit::cuda
