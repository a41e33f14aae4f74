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

}  // namespace

std::byte* allocate_pinned(int64_t bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapped != MAP_FAILED, "Cannot take ", format_bytes(bytes), " of host memory.");
  auto* memory = static_cast<std::byte*>(mapped);
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTFORK);  // or a fork would copy all of it
  fault_in(memory, bytes);
  const cudaError_t status = cudaHostRegister(memory, bytes, cudaHostRegisterMapped);
  if (status == cudaSuccess) return memory;
  cudaGetLastError();  // or the next launch would report it
  munmap(memory, bytes);
  fail("Cannot pin ", format_bytes(bytes), " of host memory: ", cudaGetErrorString(status), ".");
}

void free_pinned(std::byte* memory, int64_t bytes) {
  cudaHostUnregister(memory);
  munmap(memory, bytes);
}

}  // namespace onefit::cuda
