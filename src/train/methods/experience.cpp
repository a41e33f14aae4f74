#include "train/methods/experience.h"

#include "base/json.h"
#include "io/staged_path.h"
#include "train/data/rows.h"
#include "train/methods/stored_routing.h"

namespace onefit {
namespace {

constexpr const char* kFile = "rollouts.json";

}  // namespace

void save_experience(const fs::path& checkpoint, const Experience& experience) {
  Json samples = Json::array();
  for (const RolloutSample& sample : experience.samples) {
    samples.push_back({{"input_ids", sample.row.input_ids},
                       {"labels", sample.row.labels},
                       {"advantage", sample.advantage},
                       {"masked", sample.masked},
                       {"old", sample.old},
                       {"reference", sample.reference}});
    if (!sample.stale.empty()) samples.back()["stale"] = sample.stale;
    if (!sample.row.routed_experts.empty())
      samples.back()["routed_experts"] = write_routed_experts(sample.row.routed_experts);
  }
  write_json(checkpoint / kFile, {{"serial", experience.serial}, {"step", experience.step}, {"rollouts", samples}});
}

std::optional<Experience> load_experience(const fs::path& checkpoint, const ExperienceShape& shape) {
  if (!exists(checkpoint / kFile)) return {};
  const JsonFile file(checkpoint / kFile);
  const auto require_fit = [&file](bool holds) {
    require(holds, file.origin(), " holds rollouts that do not fit this run's settings. Resume with the same ones, ",
            "or remove that file to sample afresh.");
  };
  Experience experience{file.get<int64_t>("serial"), file.get<int64_t>("step"), {}};
  for (const Json::object_t& fields : file.get<std::vector<Json::object_t>>("rollouts")) {
    const JsonFile entry(file.origin(), fields);
    const RolloutSample& sample = experience.samples.emplace_back(
        RolloutSample{.row = {entry.get<Tokens>("input_ids"), entry.get<Tokens>("labels"), read_routed_experts(entry)},
                      .advantage = entry.get<double>("advantage"),
                      .masked = entry.get<bool>("masked"),
                      .old = entry.get<std::vector<float>>("old"),
                      .reference = entry.get<std::vector<float>>("reference"),
                      .stale = entry.get<std::vector<float>>("stale", {})});
    check_row(file.origin(), sample.row, shape.vocabulary);
    const int64_t targets = sample.masked ? 0 : count_targets(sample.row);
    require_fit(length_of(sample.row) <= shape.length && (sample.masked || targets > 0) &&
                std::ssize(sample.old) == targets && (sample.stale.empty() || std::ssize(sample.stale) == targets) &&
                std::ssize(sample.reference) == (shape.has_reference ? targets : 0));
  }
  require_fit(std::ssize(experience.samples) == shape.samples);
  return experience;
}

}  // namespace onefit
