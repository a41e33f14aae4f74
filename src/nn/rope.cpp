#include "nn/rope.h"

#include <algorithm>
#include <array>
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

/// YaRN does the same, by the index of the pair, and makes up for flatter attention with the amplitude.
void stretch_by_yarn(RopeTable& table, const JsonFile& rope, double theta, double factor, double original) {
  const auto pairs = static_cast<double>(table.frequencies.size());
  const auto index_of = [&](const char* key, double fallback) {
    const double turns = rope.is_on(key) ? rope.get<double>(key) : fallback;
    return pairs * std::log(original / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  const bool whole = rope.get("truncate", true);
  const double fast = index_of("beta_fast", 32);
  const double slow = index_of("beta_slow", 1);
  const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double high = std::min(whole ? std::ceil(slow) : slow, 2 * pairs - 1);
  for (double index = 0; float& frequency : table.frequencies) {
    const double slowed = std::clamp((index++ - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    frequency *= static_cast<float>(slowed / factor + 1 - slowed);
  }
  const auto growth = [factor](double rate) { return factor > 1 ? 0.1 * rate * std::log(factor) + 1 : 1; };
  table.amplitude =
      static_cast<float>(rope.is_on("mscale") && rope.is_on("mscale_all_dim")
                             ? growth(rope.get<double>("mscale")) / growth(rope.get<double>("mscale_all_dim"))
                             : growth(1));
}

void stretch_by_table(RopeTable& table, const JsonFile& rope, const char* key, double factor, double original) {
  const auto divisors = rope.get<std::vector<double>>(key);
  if (divisors.size() != table.frequencies.size())
    rope.refuse(key, concat("it must have ", table.frequencies.size(), " numbers"));
  for (size_t i = 0; i < divisors.size(); ++i)
    table.frequencies[i] = static_cast<float>(table.frequencies[i] / divisors[i]);
  if (factor > 1) table.amplitude = static_cast<float>(std::sqrt(1 + std::log(factor) / std::log(original)));
}

}  // namespace

std::vector<float> RopeTable::matrix() const {
  std::vector<float> all = frequencies;
  all.resize((1 + axes) * frequencies.size());
  for (size_t pair = 0; pair < axis_of.size(); ++pair)
    all[(1 + axis_of[pair]) * frequencies.size() + pair] = frequencies[pair];
  return all;
}

Json rope_parameters(const JsonFile& config) {
  Json rope = config.get<Json::object_t>(config.is_on("rope_scaling") ? "rope_scaling" : "rope_parameters", {});
  if (!rope.contains("rope_type")) rope["rope_type"] = rope.value("type", Json("default"));
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (!rope.contains(key) && config.has(key)) rope[key] = config.object()[key];
  }
  if (const char* key = "original_max_position_embeddings"; config.has(key)) rope[key] = config.object()[key];
  return rope;
}

RopeTable make_rope_table(const JsonFile& rope, int head_dim, int64_t max_positions, int64_t max_model_len) {
  const auto type = rope.get<std::string>("rope_type", "default");
  // Dynamic scaling starts only past max_position_embeddings, where sequences end here.
  constexpr std::array kTypes{"default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"};
  if (std::ranges::find(kTypes, type) == kTypes.end())
    rope.refuse("rope_type", concat("the types are: ", join(kTypes)));
  const double share = rope.get("partial_rotary_factor", 1.0);
  const int dims = share > 0 && share <= 1 ? static_cast<int>(head_dim * share) : 0;
  if (dims == 0 || dims % 2 != 0) rope.refuse("partial_rotary_factor", "an even part of each head must rotate");

  RopeTable table{.max_positions = max_positions};
  const float theta = rope.get("rope_theta", 10000.F);
  // Proportional RoPE is that of the whole head, with the slow pairs at rest.
  const int span = type == "proportional" ? head_dim : dims;
  for (int i = 0; i < span; i += 2) {
    float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(span));
    if (type == "proportional") frequency = i < dims ? frequency / rope.get("factor", 1.F) : 0;
    if (type == "linear") frequency /= rope.get<float>("factor");
    table.frequencies.push_back(type == "llama3" ? llama3_frequency(rope, frequency) : frequency);
  }
  if (type == "yarn" || type == "longrope") {
    const auto original = rope.get("original_max_position_embeddings", max_positions);
    if (original < 2) rope.refuse("original_max_position_embeddings", "it must be at least 2");
    const auto base = static_cast<double>(original);
    const double factor = rope.get("factor", static_cast<double>(max_positions) / base);
    if (type == "yarn") {
      stretch_by_yarn(table, rope, theta, factor, base);
      // Qwen's way to turn YaRN on leaves max_position_embeddings as it was.
      table.max_positions = std::max(max_positions, static_cast<int64_t>(std::clamp(factor * base, 0.0, 0x1p28)));
    } else {
      stretch_by_table(table, rope, max_model_len > original ? "long_factor" : "short_factor", factor, base);
      if (max_model_len <= original && original < max_positions) {
        table.note = concat("Sequences end at ", original, " tokens. A larger max_model_len, up to ", max_positions,
                            ", gives all of them LongRoPE's long factors.");
        table.max_positions = original;
      }
    }
    table.amplitude = rope.get("attention_factor", table.amplitude);
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  require(std::ranges::all_of(table.frequencies, is_finite) && is_finite(table.amplitude), rope.origin(),
          ": rope_theta and the factors must be positive.");
  return table;
}

}  // namespace onefit
