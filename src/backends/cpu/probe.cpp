#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

#include "backends/cpu/cpu.h"

namespace onefit::cpu {
namespace {

/// The number after `label` in a file of "label number" lines, or the file's first number if there is no label.
int64_t read_number(const char* path, const std::string& label, int64_t fallback) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  int64_t number = 0;
  return file >> number ? number : fallback;
}

int thread_count() {
  const char* given = std::getenv("OMP_NUM_THREADS");
  if (const auto count = given == nullptr ? 0 : std::strtol(given, nullptr, 10); count > 0)
    return static_cast<int>(count);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

}  // namespace

DeviceState probe() {
  const int64_t limit = read_number("/sys/fs/cgroup/memory.max", "", std::numeric_limits<int64_t>::max());
  const int64_t total = std::min(limit, read_number("/proc/meminfo", "MemTotal:", 0) * kKiB);
  const int64_t free = std::min(limit - read_number("/sys/fs/cgroup/memory.stat", "anon", 0),
                                read_number("/proc/meminfo", "MemAvailable:", 0) * kKiB);
  const int threads = thread_count();
  return {.target = {"cpu", 0, threads, total}, .info = {"cpu:0", concat(threads, " threads"), total, free, {}}};
}

}  // namespace onefit::cpu
