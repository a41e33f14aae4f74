#include "engine/placement.h"

#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "checkpoint/read_ahead.h"

namespace onefit {
namespace {

/// Adds to what this process's arenas hold on a device, and returns the sum.
int64_t add_to_books(const std::string& device, int64_t bytes) {
  static std::mutex mutex;
  static std::map<std::string, int64_t> committed;
  const std::scoped_lock lock(mutex);
  return committed[device] += bytes;
}

int64_t overhead_in(const DeviceState& state, const std::string& device) {
  return std::max<int64_t>(0, state.own - add_to_books(device, 0));
}

/// "cuda:1" as "cuda" and 1.
std::pair<std::string, int> parse_device(const std::string& text) {
  const size_t colon = text.find(':');
  const std::string kind = text.substr(0, colon);
  const std::string digits = colon == std::string::npos ? "0" : text.substr(colon + 1);
  int index = -1;
  const char* end = digits.data() + digits.size();
  const bool whole = std::from_chars(digits.data(), end, index).ptr == end;
  require((kind == "cpu" || kind == "cuda") && whole && index >= 0, "device=\"", text,
          "\" is not a device; write it as \"cuda:0\", \"cpu\" or \"cpu:1\".");
  return {kind, index};
}

}  // namespace

Placement::Placement(const EngineOptions& options, int64_t inherited)
    : imagined_(!options.target.empty()), inherited_(inherited) {
  const auto [kind, index] = parse_device(!options.device.empty()                 ? options.device
                                          : imagined_ || cuda::device_count() > 0 ? "cuda"
                                                                                  : "cpu");
  index_ = index;
  gpu_ = imagined_ || kind == "cuda";
  name_ = concat(gpu_ ? "cuda:" : "cpu:", index);
  if (gpu_ && !imagined_) {
    require(index < cuda::device_count(), "device=\"", name_, "\" is not there: ", cuda::device_count(),
            " GPUs are visible. `onefit devices` lists what can be named.");
  }
  target_ = imagined_ ? named_target(options.target) : probe().target;

  const DeviceInfo info = look();
  const int64_t cap = options.memory_budget.value_or(info.total);
  const double share = options.gpu_memory_utilization.value_or(1);
  require(cap > 0, "memory_budget must be above 0, not ", cap, ".");
  require(share > 0 && share <= 1, "gpu_memory_utilization must be above 0 and at most 1, not ", share, ".");
  kept_free_ =
      (shares_memory_with(options.reserve_device) ? options.host_reserve : 0) + (gpu_ ? 0 : read_buffer_bytes(target_));
  cap_ = std::min(cap, static_cast<int64_t>(share * static_cast<double>(info.total)));
  budget_ = std::min(info.free - kept_free_, cap_);
}

int64_t Placement::room() const { return std::min(look().free - kept_free_, cap_); }

bool Placement::can_park() const { return gpu_ || std::getenv("ONEFIT_PARK_ON_CPU") != nullptr; }

bool Placement::shares_memory_with(const std::string& device) const {
  const auto [kind, index] = parse_device(device.empty() ? "cpu" : device);
  return gpu_ ? kind == "cuda" && index == index_ : kind == "cpu";
}

DeviceState Placement::probe() const {
  if (imagined_) return {target_, {name_, target_.name, target_.memory, target_.memory, {}}};
  return gpu_ ? cuda::probe(index_) : cpu::probe();
}

int64_t Placement::address_space() const {
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(target_.memory, limit.rlim_cur / 2));
}

DeviceInfo Placement::look() const {
  DeviceState state = probe();
  state.info.name = name_;
  state.info.free += inherited_ + std::min(overhead_in(state, name_), target_.overhead());
  return state.info;
}

DeviceUsage Placement::surroundings() const {
  const DeviceState state = probe();
  DeviceUsage usage;
  usage.overhead = overhead_in(state, name_);
  for (const Process& process : state.info.others) usage.others += process.bytes;
  return usage;
}

std::unique_ptr<Backend> Placement::make_backend() const {
  require(!imagined_, "target=\"", target_.name, "\" only makes a plan. Leave it out to run.");
  return gpu_ ? cuda::make_backend(index_) : cpu::make_backend(target_);
}

void ArenaEntry::set(int64_t committed) {
  add_to_books(device_, committed - committed_);
  committed_ = committed;
}

std::vector<DeviceInfo> list_devices() {
  std::vector<DeviceInfo> devices;
  devices.reserve(cuda::device_count() + 1);
  for (int index = 0; index < cuda::device_count(); ++index) devices.push_back(cuda::probe(index).info);
  devices.push_back(cpu::probe().info);
  return devices;
}

}  // namespace onefit
