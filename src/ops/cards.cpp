#include "ops/cards.h"

#include <algorithm>
#include <cctype>
#include <tuple>
#include <vector>

#include "base/numeric.h"

namespace onefit {
namespace {

struct Card {
  const char* name;
  int sm, processors;
  int64_t mebibytes;  ///< What a process can get: the card's size less the driver's own share.
  double teraflops, gigabytes;

  Target target() const { return {name, sm, processors, mebibytes * kMiB}; }
};

/// The H100's speeds were measured. The others' are their data sheets', less what the power limit is likely to take.
constexpr Card kCards[] = {
    {"t4", 75, 40, 15095, 28, 280},
    {"a10", 86, 72, 22500, 80, 520},
    {"a100-40gb", 80, 108, 40326, 260, 1400},
    {"a100-80gb", 80, 108, 81037, 260, 1830},
    {"rtx3090", 86, 82, 24124, 68, 850},
    {"l4", 89, 58, 22500, 60, 260},
    {"l40s", 89, 142, 45457, 210, 760},
    {"rtx4090", 89, 128, 24080, 155, 930},
    {"h100", 90, 132, 81079, 700, 3050},
    {"h200", 90, 132, 143155, 700, 4300},
    {"b200", 100, 148, 182000, 1450, 6900},
    {"rtx5090", 120, 170, 32000, 200, 1630},
    {"rtxpro6000", 120, 188, 97200, 380, 1600},
};

/// Of a card that is given by its size alone.
constexpr const char* kUsualCard = "a100";

/// Its letters and digits, in lower case.
std::string plain(std::string name) {
  std::erase_if(name, [](unsigned char each) { return std::isalnum(each) == 0; });
  std::ranges::transform(name, name.begin(), [](unsigned char each) { return std::tolower(each); });
  return name;
}

/// The size in a name that ends like "-48gb" or "-48GiB"; zero if it has none. `model` gets what comes before.
int64_t split_size(const std::string& name, std::string& model) {
  const size_t start = name.find_last_of("-_ :") + 1;
  const std::string last = name.substr(start);
  const size_t digits = last.find_first_not_of("0123456789");
  model = plain(name.substr(0, start));
  if (digits == 0 || digits > 4) return 0;
  const std::string unit = last.substr(digits);
  return unit.size() <= 3 && (plain(unit) == "gb" || plain(unit) == "gib") ? std::stoll(last) * kGiB : 0;
}

}  // namespace

Speeds speeds_of(const Target& target) {
  const auto processors = static_cast<double>(target.processors);
  if (!target.is_gpu()) return {5e10 * processors, 5e10 * processors, 4e9 * processors, 4e9 * processors};
  const Card& card = *std::ranges::min_element(kCards, {}, [&target](const Card& each) {
    return std::tuple(std::abs(each.sm - target.sm), std::abs(each.processors - target.processors),
                      std::abs(each.mebibytes * kMiB - target.memory));
  });
  const double share = processors / card.processors;
  const double pcie = target.sm >= 90 ? 5e10 : target.sm >= 80 ? 2.4e10 : 1.2e10;
  return {1e12 * card.teraflops * share, 2e11 * processors, 1e9 * card.gigabytes * share, pcie};
}

std::vector<std::string> list_targets() {
  std::vector<std::string> names;
  for (const Card& card : kCards) names.emplace_back(card.name);
  return names;
}

Target named_target(const std::string& name) {
  for (const Card& card : kCards) {
    if (plain(card.name) == plain(name)) return card.target();
  }
  std::string model;
  const int64_t size = split_size(name, model);
  for (const Card& card : kCards) {
    const std::string_view own = card.name;
    if (size == 0 || own.substr(0, own.find('-')) != (model.empty() ? kUsualCard : model)) continue;
    return {name, card.sm, card.processors, size - std::max(size / 64, 400 * kMiB)};
  }
  fail("target=\"", name, "\" is not known; use one of: ", join(list_targets()),
       ". A card of another size is written like \"rtx4090-48gb\", or like \"48gb\" for one that computes as an A100.");
}

}  // namespace onefit
