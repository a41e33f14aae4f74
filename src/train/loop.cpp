#include "train/loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/flag.h"
#include "checkpoint/folders.h"
#include "onefit/trainer.h"
#include "train/checkpoints.h"

namespace onefit {
namespace {

using Clock = std::chrono::steady_clock;

/// The steps after which a run that has had nothing to learn from says so; it does at its end in any case.
constexpr int64_t kPatience = 10;
constexpr const char* kNoSignal =
    "No group has had any signal to learn from: the completions of each prompt all got the same reward, or none that "
    "counts. Check the reward function or the judge, raise the temperature or the completion length, or use easier "
    "prompts.";

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

int64_t count_steps(const TrainOptions& options, const Batching& batching) {
  if (options.max_steps > 0) return options.max_steps;
  return static_cast<int64_t>(std::ceil(options.num_train_epochs * static_cast<double>(batching.steps_per_epoch())));
}

/// The evaluation metric by which checkpoints are ranked, with its prefix; empty if they are not.
std::string best_metric_name(const TrainOptions& options, const std::vector<std::string>& known) {
  if (!options.metric_for_best_model && !options.load_best_model_at_end) return {};
  constexpr std::string_view kPrefix = "eval_";
  std::string name = options.metric_for_best_model.value_or("loss");
  if (name.starts_with(kPrefix)) name.erase(0, kPrefix.size());
  require(known.empty() || std::ranges::find(known, name) != known.end(), "metric_for_best_model=\"", name,
          "\" cannot rank checkpoints; use one of: ", join(known), ".");
  return concat(kPrefix, name);
}

}  // namespace

Loop::Loop(TrainOptions options, std::unique_ptr<Method> method, std::string base_name)
    : options_(std::move(options)),
      method_(std::move(method)),
      base_name_(std::move(base_name)),
      batching_(method_->batching()),
      max_steps_(count_steps(options_, batching_)),
      schedule_(make_schedule(options_, max_steps_)),
      best_metric_(best_metric_name(options_, method_->evaluation_metrics())) {
  require((options_.eval_strategy == "no" && !options_.eval_on_start) || !method_->evaluation_metrics().empty(),
          "eval_strategy and eval_on_start need an eval_dataset. Pass one, or leave them out.");
  adopt({});
  require(!options_.load_best_model_at_end || options_.eval_strategy != "steps" ||
              state().save_steps % state().eval_steps == 0,
          "load_best_model_at_end needs save_steps (", state().save_steps, ") to be a multiple of eval_steps (",
          state().eval_steps, ").");
}

/// Goes on from that point, with this run's length and intervals.
void Loop::adopt(Progress progress) {
  progress_ = std::move(progress);
  progress_.method = method_->name();
  progress_.steps_per_epoch = batching_.steps_per_epoch();
  TrainerState& state = progress_.state;
  state.max_steps = max_steps_;
  state.num_train_epochs = ceil_div(max_steps_, progress_.steps_per_epoch);
  state.logging_steps = resolve_steps(options_.logging_steps, max_steps_);
  state.eval_steps = resolve_steps(options_.eval_steps.value_or(options_.logging_steps), max_steps_);
  state.save_steps = resolve_steps(options_.save_steps, max_steps_);
}

void Loop::start(Host& host, const fs::path& resume_from) {
  method_->begin(host, resume_from);
  Progress from;
  if (resume_from.empty()) {
    host.with_learner([](const Learner& learner) {
      for (const Replica& replica : learner.replicas) replica.optimizer.reset();
    });
  } else {
    from = load_checkpoint(host, *method_, resume_from);
    if (from.steps_per_epoch != batching_.steps_per_epoch()) {
      host.note(concat("An epoch had ", from.steps_per_epoch, " steps in ", resume_from.string(), " and has ",
                       batching_.steps_per_epoch(), " now, so rows will not come in the order that run had."));
    }
  }
  adopt(std::move(from));
  control_ = {};
  last_step_.clear();
  examples_seen_ = 0;
  saved_step_ = state().global_step;
  steps_without_signal_ = 0;
}

Metrics Loop::train(Host& host, const Hooks& hooks, const fs::path& resume_from) {
  const std::scoped_lock lock(mutex_);
  require(!training_, "train() cannot be called from a callback of the same trainer.");
  const RaisedFlag flag(training_);
  start(host, resume_from);
  const int64_t first_step = state().global_step;
  const Clock::time_point began = Clock::now();
  signal(hooks, Event::train_begin);
  if (options_.eval_on_start) evaluate(host, hooks, {}, "eval");

  const int64_t per_epoch = batching_.steps_per_epoch();
  control_.should_training_stop |= first_step >= max_steps_;
  try {
    for (int64_t epoch = first_step / per_epoch; epoch < state().num_train_epochs && !control_.should_training_stop;
         ++epoch) {
      run_epoch(host, hooks, epoch, std::max<int64_t>(0, first_step - epoch * per_epoch));
    }
  } catch (...) {
    rescue(host, hooks);
    throw;
  }

  if (const auto& best = state().best_model_checkpoint; best && options_.load_best_model_at_end) {
    host.with_learner([&](const Learner& learner) {
      learner.on_each([&](const Replica& replica) { load_trained(replica.device, replica.model, *best); });
    });
  }
  if (steps_without_signal_ > 0) host.note(kNoSignal);
  const double seconds = seconds_since(began);
  Metrics summary{{"train_runtime", seconds},
                  {"train_samples_per_second", examples_seen_ / seconds},
                  {"train_steps_per_second", static_cast<double>(state().global_step - first_step) / seconds},
                  {"train_loss", progress_.total_loss / std::max(1.0, static_cast<double>(state().global_step))}};
  log(hooks, summary);
  signal(hooks, Event::train_end);
  return summary;
}

void Loop::run_epoch(Host& host, const Hooks& hooks, int64_t epoch, int64_t first_step) {
  const std::vector<int64_t> order = batching_.order(
      epoch, options_.shuffle ? std::optional(options_.data_seed.value_or(options_.seed)) : std::nullopt);
  control_.should_epoch_stop = false;
  signal(hooks, Event::epoch_begin);
  for (int64_t step = first_step; step < batching_.steps_per_epoch(); ++step) {
    control_.should_log = control_.should_evaluate = control_.should_save = false;
    signal(hooks, Event::step_begin);
    const int64_t first_batch = epoch * batching_.batches() + step * batching_.accumulation;
    run_step(host, hooks, {batching_.of_step(order, step), first_batch, state().global_step, epoch, options_.seed});
    progress_.state.epoch = static_cast<double>(epoch) + batching_.progress(step + 1);

    const int64_t done = state().global_step;
    const bool last = done >= max_steps_;
    const auto due = [done](const std::string& strategy, int64_t every, bool anyway) {
      return strategy == "steps" && (done % every == 0 || anyway);
    };
    control_.should_log |=
        due(options_.logging_strategy, state().logging_steps, false) || (done == 1 && options_.logging_first_step);
    control_.should_evaluate |=
        due(options_.eval_strategy, state().eval_steps, last) && static_cast<double>(done) >= options_.eval_delay;
    control_.should_save |= due(options_.save_strategy, state().save_steps, last);
    control_.should_training_stop |= last;
    signal(hooks, Event::step_end);
    log_evaluate_save(host, hooks);
    if (control_.should_epoch_stop || control_.should_training_stop) break;
  }
  control_.should_log |= options_.logging_strategy == "epoch";
  control_.should_evaluate |= options_.eval_strategy == "epoch" && state().epoch >= options_.eval_delay;
  control_.should_save |= options_.save_strategy == "epoch";
  signal(hooks, Event::epoch_end);
  log_evaluate_save(host, hooks);
}

void Loop::run_step(Host& host, const Hooks& hooks, const Assignment& assignment) {
  TrainerState& state = progress_.state;
  Averages unlogged = progress_.unlogged;  // a step that fails leaves no trace in what is saved
  const StepResult result = method_->add_step(host, hooks, assignment, unlogged);
  const double rate = schedule_(state.global_step);
  double norm = 0;
  host.with_learner([&](const Learner& learner) { norm = learner.update(options_, rate, state.global_step + 1); });
  require(std::isfinite(norm), "The gradient of step ", state.global_step + 1, " is not finite (its loss is ",
          result.loss, "), so it was not applied. Lower learning_rate, or check the weights for NaN.");

  ++state.global_step;
  state.num_input_tokens_seen += result.tokens;
  for (const std::span<const int64_t>& batch : assignment.batches) {
    examples_seen_ += static_cast<double>(batch.size()) / static_cast<double>(batching_.repeats);
  }
  if (result.has_signal) steps_without_signal_.reset();
  if (steps_without_signal_ && ++*steps_without_signal_ == kPatience) host.note(kNoSignal);
  progress_.unlogged = std::move(unlogged);
  progress_.total_loss += result.loss;
  progress_.unlogged.add("loss", result.loss);
  last_step_ = {
      {"grad_norm", norm}, {"learning_rate", rate}, {"num_tokens", static_cast<double>(state.num_input_tokens_seen)}};
}

void Loop::log_if_due(const Hooks& hooks) {
  if (!control_.should_log || progress_.unlogged.sums.empty()) return;
  Metrics metrics = progress_.unlogged.take();
  metrics.insert(last_step_.begin(), last_step_.end());
  log(hooks, metrics);
}

void Loop::log_evaluate_save(Host& host, const Hooks& hooks) {
  log_if_due(hooks);
  if (control_.should_evaluate) track_best(evaluate(host, hooks, {}, "eval"));
  if (!control_.should_save) return;
  save(host, hooks);
  remove_oldest_checkpoints(options_, state());
  control_.should_save = false;
  signal(hooks, Event::save);
}

/// No fault or interrupt may cost the steps since the last checkpoint. Older ones stay, since the fault may lie in
/// these very weights.
void Loop::rescue(Host& host, const Hooks& hooks) {
  if (state().global_step == saved_step_) return;
  log_if_due({});
  try {
    save(host, hooks);
    host.note(concat("The steps so far are saved in ", checkpoint_folder(options_, saved_step_).string(), "."));
  } catch (const std::exception& error) {
    const std::optional<fs::path> last = last_checkpoint(options_.output_dir);
    host.note(concat("The steps so far could not be saved: ", error.what(),
                     last ? concat(" The last checkpoint is ", last->string(), ".") : ""));
  }
}

void Loop::save(Host& host, const Hooks& hooks) {
  TrainerState& state = progress_.state;
  if (state.best_global_step == state.global_step) {
    state.best_model_checkpoint = checkpoint_folder(options_, state.global_step).string();
  }
  save_checkpoint(host, hooks, options_, base_name_, *method_, progress_);
  saved_step_ = state.global_step;
}

void Loop::track_best(const Metrics& metrics) {
  const auto found = metrics.find(best_metric_);
  if (found == metrics.end() || std::isnan(found->second)) return;
  TrainerState& state = progress_.state;
  const double value = found->second;
  const bool greater_is_better = options_.greater_is_better.value_or(!best_metric_.ends_with("loss"));
  if (state.best_metric && !(greater_is_better ? value > *state.best_metric : value < *state.best_metric)) return;
  state.best_metric = value;
  state.best_global_step = state.global_step;
}

Metrics Loop::evaluate(Host& host, const Hooks& hooks, std::optional<Data> data, const std::string& prefix) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point began = Clock::now();
  const Assignment now{
      .step = state().global_step, .epoch = static_cast<int64_t>(state().epoch), .seed = options_.seed};
  Metrics metrics;
  for (const auto& [name, value] : method_->evaluate(host, hooks, now, std::move(data)))
    metrics[concat(prefix, "_", name)] = value;
  metrics[prefix + "_runtime"] = seconds_since(began);
  metrics[prefix + "_num_tokens"] = static_cast<double>(state().num_input_tokens_seen);
  log(hooks, metrics);
  control_.should_evaluate = false;
  signal(hooks, Event::evaluate, metrics);
  return metrics;
}

void Loop::log(const Hooks& hooks, Metrics& metrics) {
  metrics["epoch"] = state().epoch;
  control_.should_log = false;
  Metrics entry = metrics;
  if (hooks.on_event) hooks.on_event(Event::log, entry, control_);
  entry["step"] = static_cast<double>(state().global_step);
  progress_.state.log_history.push_back(std::move(entry));
}

void Loop::signal(const Hooks& hooks, Event event, Metrics metrics) {
  if (hooks.on_event) hooks.on_event(event, metrics, control_);
}

}  // namespace onefit
