#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

#include "backends/cpu/cpu.h"

namespace onefit::cpu {
namespace {

namespace fs = std::filesystem;

/// The number after `label` in a file of "label number" lines, or the file's first number if there is no label.
int64_t read_number(const fs::path& path, const std::string& label, int64_t fallback) {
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

Allowance container_allowance(const fs::path& root) {
  Allowance least;
  std::ifstream memberships(root / "proc/self/cgroup");
  // "0::/path" in version 2, and "N:memory:/path" in version 1.
  for (std::string line; std::getline(memberships, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const fs::path mount = root / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    // Every group on the way up has a say. A container may see only its own, as the top one.
    for (fs::path group = fs::path(line.substr(line.rfind(':') + 1)).relative_path();; group = group.parent_path()) {
      const int64_t limit =
          read_number(mount / group / (unified ? "memory.max" : "memory.limit_in_bytes"), "", Allowance().total);
      const auto used = [&](const char* label) { return read_number(mount / group / "memory.stat", label, 0); };
      // The page cache gives way, and so does not count.
      const int64_t held = unified ? used("anon") + used("shmem") : used("total_rss") + used("total_shmem");
      least = {std::min(least.total, limit), std::min(least.free, limit - held)};
      if (group.empty()) break;
    }
  }
  return least;
}

DeviceState probe() {
  const Allowance allowed = container_allowance("/");
  const int64_t total = std::min(allowed.total, read_number("/proc/meminfo", "MemTotal:", 0) * kKiB);
  const int64_t free = std::min(allowed.free, read_number("/proc/meminfo", "MemAvailable:", 0) * kKiB);
  const int threads = thread_count();
  return {.target = {"cpu", 0, threads, total}, .info = {"cpu:0", concat(threads, " threads"), total, free, {}}};
}

}  // namespace onefit::cpu
