#include "backends/cuda/runtime/driver.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "backends/cuda/kernels.h"
#include "backends/cuda/runtime/compatibility.h"

namespace onefit::cuda {
namespace {

#ifdef ONEFIT_WITHOUT_SM90A
constexpr bool kLacksSm90a = true;
#else
constexpr bool kLacksSm90a = false;
#endif

[[noreturn]] void report(const char* text, const std::source_location& where) {
  fail("CUDA failed: ", text, " (", std::filesystem::path(where.file_name()).filename().string(), ":", where.line(),
       ").");
}

int attribute(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  check(cuDeviceGetAttribute(&value, name, device));
  return value;
}

}  // namespace

void check(CUresult status, std::source_location where) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  report(cuGetErrorString(status, &text) == CUDA_SUCCESS ? text : "unknown error", where);
}

void check(cudaError_t status, std::source_location where) {
  if (status != cudaSuccess) report(cudaGetErrorString(status), where);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

void follow(cudaStream_t follower, cudaStream_t leader) {
  const Event event = make_event(cudaEventDisableTiming);
  check(cudaEventRecord(event.get(), leader));
  check(cudaStreamWaitEvent(follower, event.get()));
}

CUdevice device_at(int index) {
  check(cuInit(0));
  CUdevice device = 0;
  check(cuDeviceGet(&device, index));
  return device;
}

PrimaryContext::PrimaryContext(CUdevice device) : device_(device) {
  check(cuDevicePrimaryCtxRetain(&context_, device));
}
PrimaryContext::~PrimaryContext() { cuDevicePrimaryCtxRelease(device_); }

PrimaryContext::Current::Current(const PrimaryContext& context) { check(cuCtxPushCurrent(context.context_)); }
PrimaryContext::Current::~Current() { cuCtxPopCurrent(nullptr); }

Target describe(CUdevice device) {
  std::array<char, 256> name{};
  check(cuDeviceGetName(name.data(), name.size(), device));
  size_t memory = 0;
  check(cuDeviceTotalMem(&memory, device));
  int sm = 10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  sm = usable_capability(sm, compiled_capabilities());
  if (const char* forced = std::getenv("ONEFIT_CUDA_SM"))
    sm = std::min(sm, static_cast<int>(std::strtol(forced, nullptr, 10)));
  return {.name = name.data(),
          .sm = sm,
          .processors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .memory = static_cast<int64_t>(memory),
          .lacks_sm90a = kLacksSm90a};
}

void check_device(int index) {
  const CUdevice device = device_at(index);
  const Target target = describe(device);
  require(target.sm >= 75, "cuda:", index, " (", target.name,
          ") is too old: onefit needs compute capability 7.5 or later. Name another card, or set device=\"cpu\".");
  require(attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0, "cuda:", index, " (",
          target.name, ") lacks CUDA's virtual memory management, which onefit needs. On a vGPU, have unified memory ",
          "enabled for the machine; otherwise name another card, or set device=\"cpu\".");
}

}  // namespace onefit::cuda
