#include "train/methods/stored_routing.h"

#include <sstream>

namespace onefit {

std::vector<std::string> write_routed_experts(const RoutedExperts& experts) {
  std::vector<std::string> lines;
  lines.reserve(experts.size());
  for (const std::vector<int16_t>& own : experts) lines.push_back(join(own, " "));
  return lines;
}

RoutedExperts read_routed_experts(const JsonFile& fields) {
  RoutedExperts experts;
  for (const std::string& line : fields.get<std::vector<std::string>>("routed_experts", {})) {
    std::istringstream text(line);
    std::vector<int16_t>& own = experts.emplace_back();
    for (int16_t expert = 0; text >> expert;) own.push_back(expert);
    require(text.eof(), fields.origin(), " has damaged routed_experts. Remove it to sample afresh.");
  }
  return experts;
}

}  // namespace onefit
