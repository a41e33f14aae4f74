// The plan as text.
#include "onefit/plan.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "base/error.h"
#include "base/numeric.h"

namespace onefit {

std::string format_bytes(int64_t bytes) {
  if (bytes < kKiB) return concat(bytes, " B");
  const int64_t unit = bytes >= kGiB ? kGiB : bytes >= kMiB ? kMiB : kKiB;
  const char* name = unit == kGiB ? " GiB" : unit == kMiB ? " MiB" : " KiB";
  return concat(std::fixed, std::setprecision(unit == kGiB ? 2 : 1),
                static_cast<double>(bytes) / static_cast<double>(unit), name);
}

std::string Plan::table() const {
  std::ostringstream text;
  const auto line = [&text](const std::string& name, const std::string& value, const std::string& remark = "") {
    text << "  " << std::left << std::setw(26) << name << std::right << std::setw(11) << value
         << (remark.empty() ? "" : "  ") << remark << '\n';
  };
  for (const auto& [name, device] : devices) {
    text << name << ": " << (fits ? "fits" : "does not fit") << " in " << format_bytes(device.budget) << '\n';
    std::vector<std::pair<std::string, int64_t>> parts(device.parts.begin(), device.parts.end());
    std::ranges::stable_sort(parts, std::greater(), &std::pair<std::string, int64_t>::second);
    for (const auto& [purpose, bytes] : parts) line("  " + purpose, format_bytes(bytes));
    std::vector<std::string> phases;
    for (const auto& [phase, bytes] : device.phases) phases.push_back(concat(phase, " ", format_bytes(bytes)));
    line("arena", format_bytes(device.arena), concat("the largest of: ", join(phases)));
    line("overhead", format_bytes(device.overhead), "driver and libraries, estimated");
    line("total", format_bytes(device.total));
    line("minimum", format_bytes(device.minimum), "the smallest budget that runs");
  }
  text << "host\n";
  line("total", format_bytes(host), "buffers, token ids and what is parked");
  text << "settings\n";
  for (const auto& [name, value] : settings) line(name, std::to_string(value));
  std::string table = text.str();
  table.pop_back();
  return table;
}

}  // namespace onefit
