// What a run will take, what it took, and what the machine has. All sizes are bytes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace onefit {

using Sizes = std::map<std::string, int64_t>;
using Estimates = std::map<std::string, double>;

/// A call of `generate` whose time is to be estimated.
struct CallShape {
  int64_t prompts = 1;
  int64_t prompt_tokens = 0;
  int64_t new_tokens = 0;   ///< Of each completion.
  int64_t completions = 1;  ///< Of each prompt.
};

struct DevicePlan {
  int64_t arena = 0;     ///< Everything that the engine allocates, at its worst moment.
  int64_t overhead = 0;  ///< An estimate of what the driver and libraries hold outside the arena.
  int64_t total = 0;     ///< Arena plus overhead.
  int64_t minimum = 0;   ///< The smallest budget, overhead included, with which the run can go at all.
  int64_t budget = 0;    ///< The most that the run was allowed to take.
  Sizes parts;           ///< The arena by purpose, at its worst moment.
  Sizes phases;          ///< The arena that each phase needs. Phases take turns.
};

struct Plan {
  bool fits = false;
  int64_t host = 0;  ///< Host memory for file buffers, token ids and what is offloaded, beyond the devices' arenas.
  Sizes settings;    ///< What the planner chose.
  std::map<std::string, DevicePlan> devices;
  Estimates estimates;  ///< Of time. Empty if it does not fit.

  std::string table() const;
};

struct DeviceUsage {
  int64_t arena = 0;     ///< Committed now.
  int64_t peak = 0;      ///< The most of the arena that was ever in use.
  int64_t overhead = 0;  ///< Held by this process outside its arenas.
  int64_t others = 0;    ///< Held by other processes.
  Sizes parts;           ///< The peak by purpose.
};

using MemoryReport = std::map<std::string, DeviceUsage>;

struct Process {
  int pid = 0;
  std::string name;
  int64_t bytes = 0;
};

struct DeviceInfo {
  std::string name;         ///< As the `device` option takes it.
  std::string description;  ///< The maker's name for it.
  int64_t total = 0;
  int64_t free = 0;
  std::vector<Process> others;
};

/// The visible GPUs, then the CPU. Creates no context on any of them.
std::vector<DeviceInfo> list_devices();

/// The cards that `EngineOptions::target` knows.
std::vector<std::string> list_targets();

/// A size for people: "1.50 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace onefit
