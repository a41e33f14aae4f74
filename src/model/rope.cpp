#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/json.h"

namespace onefit {
namespace {

/// Llama 3 slows the long wavelengths, keeps the short ones, and blends those between.
float llama3_frequency(const JsonFile& rope, float frequency) {
  const auto low = rope.get<float>("low_freq_factor");
  const auto high = rope.get<float>("high_freq_factor");
  const float turns = rope.get<float>("original_max_position_embeddings") * frequency / (2 * std::numbers::pi_v<float>);
  const float kept = high > low ? std::clamp((turns - low) / (high - low), 0.F, 1.F) : static_cast<float>(turns > high);
  return (1 - kept) * frequency / rope.get<float>("factor") + kept * frequency;
}

}  // namespace

std::vector<float> rope_frequencies(const JsonFile& config, int head_dim) {
  // transformers 5 writes rope_parameters; earlier versions wrote rope_scaling and rope_theta.
  const char* field = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const JsonFile rope(concat(config.origin(), ": ", field), config.get<Json::object_t>(field, {}));
  const std::string type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  const double theta = rope.get("rope_theta", config.get("rope_theta", 10000.0));
  // Dynamic scaling starts only past max_position_embeddings, where sequences end here.
  if (type != "default" && type != "dynamic" && type != "linear" && type != "llama3") {
    config.refuse(field, concat(type, " is not built; the RoPE types are default, linear, dynamic and llama3"));
  }
  for (const JsonFile* source : {&config, &rope}) {
    if (source->get("partial_rotary_factor", 1.0) != 1) source->refuse("partial_rotary_factor", "only 1 is built");
  }

  std::vector<float> frequencies;
  for (int i = 0; i < head_dim; i += 2) {
    float frequency = 1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(head_dim));
    if (type == "linear") frequency /= rope.get<float>("factor");
    if (type == "llama3") frequency = llama3_frequency(rope, frequency);
    if (!std::isfinite(frequency)) config.refuse(field, "rope_theta and the factors must be positive");
    frequencies.push_back(frequency);
  }
  return frequencies;
}

}  // namespace onefit
