#include "train/experience.h"

#include "base/json.h"
#include "checkpoint/files.h"
#include "train/rows.h"

namespace onefit {
namespace {

constexpr const char* kFile = "rollouts.json";

}  // namespace

void save_experience(const fs::path& checkpoint, const Experience& experience) {
  Json lessons = Json::array();
  for (const Lesson& lesson : experience.lessons) {
    lessons.push_back({{"input_ids", lesson.row.input_ids},
                       {"labels", lesson.row.labels},
                       {"advantage", lesson.advantage},
                       {"masked", lesson.masked},
                       {"old", lesson.old},
                       {"reference", lesson.reference}});
  }
  write_json(checkpoint / kFile, {{"serial", experience.serial}, {"step", experience.step}, {"rollouts", lessons}});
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
    const Lesson& lesson =
        experience.lessons.emplace_back(Lesson{.row = {entry.get<Tokens>("input_ids"), entry.get<Tokens>("labels")},
                                               .advantage = entry.get<double>("advantage"),
                                               .masked = entry.get<bool>("masked"),
                                               .old = entry.get<std::vector<float>>("old"),
                                               .reference = entry.get<std::vector<float>>("reference")});
    check_row(file.origin(), lesson.row, shape.vocabulary);
    const int64_t targets = lesson.masked ? 0 : count_targets(lesson.row);
    require_fit(length_of(lesson.row) <= shape.length && (lesson.masked || targets > 0) &&
                std::ssize(lesson.old) == targets &&
                std::ssize(lesson.reference) == (shape.has_reference ? targets : 0));
  }
  require_fit(std::ssize(experience.lessons) == shape.lessons);
  return experience;
}

}  // namespace onefit
