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

namespace {

std::string line(const std::string& name, const std::string& value, const std::string& remark = "") {
  return concat("  ", std::left, std::setw(26), name, std::right, std::setw(11), value, remark.empty() ? "" : "  ",
                remark, '\n');
}

/// It is full only if the part is the whole, and ends in `>` if it is more.
std::string bar(int64_t part, int64_t whole) {
  constexpr int64_t kWidth = 32;
  const int64_t filled = std::clamp<int64_t>(kWidth * part / std::max<int64_t>(whole, 1), 1, kWidth);
  return concat('[', std::string(filled, '#'), std::string(kWidth - filled, '.'), part > whole ? '>' : ']');
}

std::string describe(const DevicePlan& device, bool fits) {
  std::string text = concat(": ", fits ? "fits" : "does not fit", " in ", format_bytes(device.budget), '\n');
  std::vector<std::pair<std::string, int64_t>> parts(device.parts.begin(), device.parts.end());
  std::ranges::stable_sort(parts, std::greater(), &std::pair<std::string, int64_t>::second);
  for (const auto& [purpose, bytes] : parts) text += line("  " + purpose, format_bytes(bytes));
  text += line("arena", format_bytes(device.arena), "the largest of the phases, which take turns:");
  for (const auto& [phase, bytes] : device.phases)
    text += line("  " + phase, format_bytes(bytes), bar(bytes, device.arena));
  return text + line("overhead", format_bytes(device.overhead), "driver and libraries, estimated") +
         line("total", format_bytes(device.total), bar(device.total, device.budget) + " of the budget") +
         line("minimum", format_bytes(device.minimum), "the smallest budget that runs");
}

std::string describe(const std::string& name, double estimate) {
  const auto rounded = [](double value) {
    return concat(std::fixed, std::setprecision(value < 1 ? 3 : value < 100 ? 1 : 0), value);
  };
  const bool is_long = name.ends_with("seconds") && estimate >= 120;
  return line(name, rounded(estimate),
              !is_long          ? ""
              : estimate < 7200 ? concat(rounded(estimate / 60), " minutes")
                                : concat(rounded(estimate / 3600), " hours"));
}

}  // namespace

std::string Plan::table() const {
  std::ostringstream text;
  for (auto next = devices.begin(); next != devices.end();) {
    const std::string lines = describe(next->second, fits);
    std::vector<std::string> alike;
    for (; next != devices.end() && describe(next->second, fits) == lines; ++next) alike.push_back(next->first);
    text << (alike.size() > 1 ? "each of " : "") << join(alike) << lines;
  }
  text << "host\n"
       << line("total", format_bytes(host), "buffers, the data's index and what is offloaded") << "settings\n";
  for (const auto& [name, value] : settings) text << line(name, std::to_string(value));
  if (!estimates.empty()) text << "estimates of time\n";
  for (const auto& [name, estimate] : estimates) text << describe(name, estimate);
  std::string table = text.str();
  table.pop_back();
  return table;
}

}  // namespace onefit
