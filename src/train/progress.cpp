#include "train/progress.h"

#include <cmath>

#include "base/json.h"
#include "io/staged_path.h"

namespace onefit {
namespace {

constexpr int kVersion = 2;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::vector<Metrics> read_history(const JsonFile& file) {
  std::vector<Metrics> history;
  for (const Json::object_t& fields : file.get<std::vector<Json::object_t>>("log_history")) {
    const JsonFile entry(concat(file.origin(), ": log_history"), fields);
    Metrics& metrics = history.emplace_back(Metrics{{"step", entry.get<double>("step")}});
    // JSON has no NaN; it was written as null.
    for (const auto& [name, value] : fields) metrics[name] = entry.get(name, std::nan(""));
  }
  return history;
}

/// Older checkpoints have none of these fields.
void read_loss_scaling(const JsonFile& file, Progress& progress) {
  const auto count_of = [&](const char* name) {
    const auto count = file.get<int64_t>(name, 0);
    if (count < 0 || count > progress.state.global_step) file.refuse(name, "it must be from 0 to global_step");
    return count;
  };
  const double scale = file.get("loss_scale", 0.0);
  if (scale != 0 && (scale < 0x1p-126 || scale > 0x1p127))
    file.refuse("loss_scale", "it must be a positive fp32 number");
  progress.skipped_steps = count_of("skipped_steps");
  progress.loss_scale = LossScale(
      {scale, count_of("steps_at_loss_scale"), count_of("overflows_in_a_row"), count_of("forward_overflows_in_a_row")});
}

}  // namespace

void Averages::add(const std::string& name, double value) {
  auto& [sum, count] = sums[name];
  if (std::isnan(value)) return;
  sum += value;
  ++count;
}

void Averages::add(const Metrics& values) {
  for (const auto& [name, value] : values) add(name, value);
}

std::vector<std::string> Averages::names() const {
  std::vector<std::string> all;
  all.reserve(sums.size());
  for (const auto& [name, total] : sums) all.push_back(name);
  return all;
}

Metrics Averages::take() {
  Metrics means;
  for (const auto& [name, total] : sums) means[name] = total.first / static_cast<double>(total.second);
  sums.clear();
  return means;
}

void write_progress(const fs::path& path, const Progress& progress) {
  const TrainerState& state = progress.state;
  Json history = state.log_history;
  for (Json& entry : history) entry["step"] = entry["step"].get<int64_t>();
  const RunIdentity& identity = progress.identity.value();
  const LossScale::State& scale = progress.loss_scale.state();
  write_json(path, {{kVersionField, kVersion},
                    {"method", progress.method},
                    {"global_step", state.global_step},
                    {"max_steps", state.max_steps},
                    {"epoch", state.epoch},
                    {"num_train_epochs", state.num_train_epochs},
                    {"num_input_tokens_seen", state.num_input_tokens_seen},
                    {"logging_steps", state.logging_steps},
                    {"eval_steps", state.eval_steps},
                    {"save_steps", state.save_steps},
                    {"best_metric", or_null(state.best_metric)},
                    {"best_global_step", or_null(state.best_global_step)},
                    {"best_model_checkpoint", or_null(state.best_model_checkpoint)},
                    {"log_history", history},
                    {"unlogged", progress.unlogged.sums},
                    {"total_loss", progress.total_loss},
                    {"steps_per_epoch", progress.steps_per_epoch},
                    {"skipped_steps", progress.skipped_steps},
                    {"loss_scale", scale.scale},
                    {"steps_at_loss_scale", scale.clean_steps},
                    {"overflows_in_a_row", scale.overflows},
                    {"forward_overflows_in_a_row", scale.forward_overflows},
                    {"best_saved_metric", or_null(progress.best_saved_metric)},
                    {"base_config", Json::parse(identity.config)},
                    {"base_weights", identity.weights},
                    {"settings", identity.settings},
                    {"files", progress.files}});
}

Progress read_progress(const fs::path& path) {
  const JsonFile file(path);
  require(file.has(kVersionField), file.origin(), " was not written by onefit, so its optimiser state cannot be ",
          "read. Open that folder as the model or adapter, and start a new run.");
  const int version = file.get<int>(kVersionField);
  if (version < 1 || version > kVersion) file.refuse(kVersionField, concat("this build reads up to ", kVersion));
  // The length of the run and its intervals are those of the run that resumes.
  Progress progress;
  progress.method = file.get<std::string>("method");
  TrainerState& state = progress.state;
  state.global_step = file.get<int64_t>("global_step");
  if (state.global_step < 0) file.refuse("global_step", "it cannot be negative");
  state.epoch = file.get<double>("epoch");
  state.num_input_tokens_seen = file.get<int64_t>("num_input_tokens_seen");
  state.best_metric = file.find<double>("best_metric");
  state.best_global_step = file.find<int64_t>("best_global_step");
  state.best_model_checkpoint = file.find<std::string>("best_model_checkpoint");
  state.log_history = read_history(file);
  progress.unlogged.sums = file.get<decltype(Averages::sums)>("unlogged");
  progress.total_loss = file.get<double>("total_loss");
  progress.steps_per_epoch = file.get<int64_t>("steps_per_epoch");
  read_loss_scaling(file, progress);
  progress.best_saved_metric = version == 1 ? state.best_metric : file.find<double>("best_saved_metric");
  if (version > 1) {
    progress.identity = {Json(file.get<Json::object_t>("base_config")).dump(), file.get<std::string>("base_weights"),
                         file.get<std::map<std::string, std::string>>("settings")};
  }
  return progress;
}

}  // namespace onefit
