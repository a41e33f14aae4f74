#include "train/loop.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/flag.h"
#include "checkpoint/folder_lock.h"
#include "checkpoint/folders.h"
#include "io/staged_path.h"
#include "onefit/trainer.h"
#include "train/checkpoints/checkpoints.h"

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

constexpr std::string_view kEvalPrefix = "eval_";

/// The evaluation metric by which checkpoints are ranked, with its prefix; empty if they are not.
std::string best_metric_name(const TrainOptions& options) {
  if (!options.metric_for_best_model && !options.load_best_model_at_end) return {};
  const std::string name = options.metric_for_best_model.value_or("loss");
  return name.starts_with(kEvalPrefix) ? name : concat(kEvalPrefix, name);
}

void require_metric(const std::string& name, const std::vector<std::string>& known) {
  require(std::ranges::find(known, name) != known.end(), "metric_for_best_model=\"", name.substr(kEvalPrefix.size()),
          "\" cannot rank checkpoints. Have a callback's on_evaluate add ", name, ", or use one of: ", join(known),
          ".");
}

/// The folder may have been moved or copied since, so the stored path may be gone, or be another run's.
void find_best_checkpoint(TrainContext& context, Progress& progress, const fs::path& resumed) {
  std::optional<std::string>& best = progress.state.best_model_checkpoint;
  if (!best) return;
  const fs::path name = fs::path(*best).filename();
  const fs::path own = resumed.has_filename() ? resumed : resumed.parent_path();
  const bool is_resumed = name == checkpoint_folder({}, progress.state.global_step);
  best = (is_resumed ? own : own.parent_path() / name).string();
  if (fs::exists(*best)) return;
  context.note(concat("The best checkpoint so far, ", *best, ", is not there, so only later ones are ranked."));
  best.reset();
  progress.best_saved_metric.reset();
}

}  // namespace

Loop::Loop(TrainOptions options, std::unique_ptr<Method> method, ModelOptions source, RunIdentity identity,
           const ModelConfig& model)
    : options_(std::move(options)),
      method_(std::move(method)),
      source_(std::move(source)),
      identity_(std::move(identity)),
      scales_loss_(model.scales_for_fp16),
      routing_(model.spec.mixture, options_.router_aux_loss_coef),
      folder_(options_.output_dir),
      batching_(method_->batching()),
      max_steps_(count_steps(options_, batching_)),
      schedule_(make_schedule(options_, max_steps_)),
      best_metric_(best_metric_name(options_)) {
  require((options_.eval_strategy == "no" && !options_.eval_on_start) || !method_->evaluation_metrics().empty(),
          "eval_strategy and eval_on_start need an eval_dataset. Pass one, or leave them out.");
  adopt({});
  require(!options_.load_best_model_at_end || options_.eval_strategy != "steps" ||
              state().save_steps % state().eval_steps == 0,
          "load_best_model_at_end needs save_steps (", state().save_steps, ") to be a multiple of eval_steps (",
          state().eval_steps, ").");
}

void Loop::check_best_metric() const {
  std::vector<std::string> known;
  for (const std::string& name : method_->evaluation_metrics()) {
    if (options_.eval_set_names.empty()) known.push_back(concat(kEvalPrefix, name));
    for (const std::string& set : options_.eval_set_names) known.push_back(concat(kEvalPrefix, set, "_", name));
  }
  if (!best_metric_.empty() && !known.empty()) require_metric(best_metric_, known);
}

/// Goes on from that point, with this run's length and intervals.
void Loop::adopt(Progress progress) {
  progress_ = std::move(progress);
  progress_.method = method_->name();
  progress_.identity = identity_;
  progress_.steps_per_epoch = batching_.steps_per_epoch();
  TrainerState& state = progress_.state;
  state.max_steps = max_steps_;
  state.num_train_epochs = ceil_div(max_steps_, progress_.steps_per_epoch);
  state.logging_steps = resolve_steps(options_.logging_steps, max_steps_);
  state.eval_steps = resolve_steps(options_.eval_steps.value_or(options_.logging_steps), max_steps_);
  state.save_steps = resolve_steps(options_.save_steps, max_steps_);
}

/// Checks that the checkpoint is this run's, and names what has changed since.
Progress Loop::open_resumed(TrainContext& context, const fs::path& checkpoint) const {
  Progress from = open_checkpoint(*method_, checkpoint);
  if (from.identity) {
    const std::optional<std::string> changes = compare_runs(checkpoint, *from.identity, identity_);
    require(from.state.global_step < max_steps_ ||
                from.identity->settings[kRowsSetting] == identity_.settings.at(kRowsSetting),
            checkpoint.string(), " was trained on other rows, and leaves this run no step to make. Leave out ",
            "resume_from_checkpoint, or make the run longer than ", from.state.global_step, " steps.");
    if (changes) context.note(*changes);
  }
  if (from.steps_per_epoch != batching_.steps_per_epoch()) {
    context.note(concat("An epoch had ", from.steps_per_epoch, " steps in ", checkpoint.string(), " and has ",
                        batching_.steps_per_epoch(), " now, so rows will not come in the order that run had."));
  }
  for (const auto& [step, later] : list_checkpoints(options_.output_dir)) {
    if (const auto damage = step > from.state.global_step ? find_damage(later) : std::nullopt)
      context.note(
          concat(later.string(), " is not whole, and the run goes on from ", checkpoint.string(), ". ", *damage));
  }
  find_best_checkpoint(context, from, checkpoint);
  return from;
}

void Loop::start(TrainContext& context, const fs::path& resume_from, const std::function<void()>& on_accepted) {
  Progress from = resume_from.empty() ? Progress() : open_resumed(context, resume_from);
  folder_.begin(resume_from, {source_.folder, source_.adapter});
  if (on_accepted) on_accepted();
  method_->begin(context, resume_from);
  if (resume_from.empty()) {
    context.with_learner([](const Learner& learner) {
      for (const Replica& replica : learner.replicas) replica.optimizer.restart();
    });
  } else {
    load_checkpoint(context, options_, resume_from);
  }
  if (!folder_.has_other_checkpoints()) take_over_folder(context);
  adopt(std::move(from));
  control_ = {};
  last_step_.clear();
  step_metric_.reset();
  examples_seen_ = 0;
  saved_step_ = state().global_step;
  steps_without_signal_ = 0;
}

Metrics Loop::train(TrainContext& context, const Hooks& hooks, const fs::path& resume_from,
                    const std::function<void()>& on_accepted) {
  const std::scoped_lock lock(mutex_);
  require(!training_, "train() cannot be called from a callback of the same trainer.");
  const RaisedFlag flag(training_);
  require(options_.eval_set_names.empty() || hooks.evaluate_set, "eval_set_names needs the hook evaluate_set.");
  if (!hooks.on_event) check_best_metric();
  prepare_folder(options_.output_dir);
  const FolderLock folder_lock(options_.output_dir, "run");
  start(context, resume_from, on_accepted);
  const int64_t first_step = state().global_step;
  const Clock::time_point began = Clock::now();
  signal(hooks, Event::train_begin);
  if (options_.eval_on_start) evaluate_own(context, hooks);

  const int64_t per_epoch = batching_.steps_per_epoch();
  control_.should_training_stop |= first_step >= max_steps_;
  try {
    for (int64_t epoch = first_step / per_epoch; epoch < state().num_train_epochs && !control_.should_training_stop;
         ++epoch) {
      run_epoch(context, hooks, epoch, std::max<int64_t>(0, first_step - epoch * per_epoch));
    }
  } catch (...) {
    rescue(context, hooks);
    throw;
  }
  require(state().global_step == 0 || progress_.skipped_steps < state().global_step,
          "Every step overflowed, so nothing was learned. ", kOverflowAdvice);
  return finish(context, hooks, first_step, seconds_since(began));
}

Metrics Loop::finish(TrainContext& context, const Hooks& hooks, int64_t first_step, double seconds) {
  folder_.leave_other_checkpoints();
  take_over_folder(context);
  if (const auto& best = state().best_model_checkpoint; best && options_.load_best_model_at_end) {
    context.with_learner([&](const Learner& learner) {
      learner.on_each([&](const Replica& replica) {
        load_trained(replica.device, replica.model, replica.optimizer.masters(), *best);
      });
    });
  }
  if (steps_without_signal_ > 0) context.note(kNoSignal);
  Metrics summary{{"train_runtime", seconds},
                  {"train_samples_per_second", examples_seen_ / seconds},
                  {"train_steps_per_second", static_cast<double>(state().global_step - first_step) / seconds},
                  {"train_loss", progress_.total_loss / std::max(1.0, static_cast<double>(state().global_step))}};
  // As in TRL, the method's metrics of the steps since the last log come with the summary.
  summary.merge(progress_.unlogged.take());
  if (summary.erase("loss") > 0) summary["num_tokens"] = static_cast<double>(state().num_input_tokens_seen);
  log(hooks, summary);
  signal(hooks, Event::train_end);
  return summary;
}

void Loop::take_over_folder(TrainContext& context) {
  if (const std::optional<std::string> moved = folder_.take_over()) context.note(*moved);
}

std::vector<int64_t> Loop::order_of(int64_t epoch) const {
  return batching_.order(epoch,
                         options_.shuffle ? std::optional(options_.data_seed.value_or(options_.seed)) : std::nullopt);
}

/// As seen from that step of that epoch, which has that order.
LaterBatch Loop::look_ahead(int64_t batch, int64_t epoch, int64_t step, std::span<const int64_t> order) const {
  const int64_t its_epoch = batch / batching_.batches();
  const int64_t in_epoch = batch % batching_.batches();
  const int64_t its_step = in_epoch / batching_.accumulation;
  LaterBatch later{state().global_step + (its_epoch - epoch) * batching_.steps_per_epoch() + its_step - step, {}};
  if (later.step >= max_steps_) return later;
  const std::vector<int64_t> other = its_epoch == epoch ? std::vector<int64_t>() : order_of(its_epoch);
  const std::span examples =
      batching_.of_step(other.empty() ? order : other, its_step)[in_epoch % batching_.accumulation];
  later.examples.assign(examples.begin(), examples.end());
  return later;
}

void Loop::run_epoch(TrainContext& context, const Hooks& hooks, int64_t epoch, int64_t first_step) {
  const std::vector<int64_t> order = order_of(epoch);
  control_.should_epoch_stop = false;
  signal(hooks, Event::epoch_begin);
  for (int64_t step = first_step; step < batching_.steps_per_epoch(); ++step) {
    control_.should_log = control_.should_evaluate = control_.should_save = false;
    signal(hooks, Event::step_begin);
    const int64_t first_batch = epoch * batching_.batches() + step * batching_.accumulation;
    Assignment assignment{
        batching_.of_step(order, step), first_batch, state().global_step, epoch, options_.seed, [&](int64_t batch) {
          return look_ahead(batch, epoch, step, order);
        }};
    if (step + 1 < batching_.steps_per_epoch() && state().global_step + 1 < max_steps_)
      assignment.upcoming = batching_.of_step(order, step + 1).front();
    run_step(context, hooks, assignment);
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
    log_evaluate_save(context, hooks);
    if (control_.should_epoch_stop || control_.should_training_stop) break;
  }
  control_.should_log |= options_.logging_strategy == "epoch";
  control_.should_evaluate |= options_.eval_strategy == "epoch" && state().epoch >= options_.eval_delay;
  control_.should_save |= options_.save_strategy == "epoch";
  signal(hooks, Event::epoch_end);
  log_evaluate_save(context, hooks);
}

void Loop::run_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment) {
  TrainerState& state = progress_.state;
  Averages unlogged = progress_.unlogged;  // a step that fails leaves no trace in what is saved
  routing_.restart(false);
  StepResult result = method_->add_step(context, hooks, assignment, unlogged);
  result.loss += routing_.weighted_loss();
  unlogged.add(routing_.metrics());
  routing_.add_picks_to(state.expert_load);
  const int64_t updates = state.global_step - progress_.skipped_steps;
  const double rate = schedule_(updates);
  const bool has_metrics = !progress_.loss_scale.forward_overflowed();
  double norm = 0;
  context.with_learner([&](const Learner& learner) {
    norm = learner.update(options_, rate, updates + 1);
    require(std::isfinite(norm) || scales_loss_, "The gradient of step ", state.global_step + 1,
            " is not finite (its loss is ", result.loss,
            "), so it was not applied. Lower learning_rate, or check the weights for NaN.");
    if (scales_loss_) std::isfinite(norm) ? progress_.loss_scale.after_update() : skip_step(context);
    if (options_.sync_ref_model && (state.global_step + 1) % options_.ref_model_sync_steps == 0)
      learner.sync_reference(options_.ref_model_mixup_alpha);
  });

  ++state.global_step;
  step_metric_.reset();
  state.num_input_tokens_seen += result.tokens;
  for (const std::span<const int64_t>& batch : assignment.batches) {
    examples_seen_ += static_cast<double>(batch.size()) / static_cast<double>(batching_.repeats);
  }
  if (result.has_signal) steps_without_signal_.reset();
  if (steps_without_signal_ && ++*steps_without_signal_ == kPatience) context.note(kNoSignal);
  if (has_metrics) progress_.unlogged = std::move(unlogged);
  // A step with no loss counts as the mean of those before it.
  const double mean_loss = progress_.total_loss / static_cast<double>(std::max<int64_t>(1, state.global_step - 1));
  progress_.total_loss += has_metrics ? result.loss : mean_loss;
  progress_.unlogged.add("loss", has_metrics ? result.loss : std::nan(""));
  last_step_ = {{"grad_norm", std::isfinite(norm) ? norm : std::nan("")},
                {"learning_rate", rate},
                {"num_tokens", static_cast<double>(state.num_input_tokens_seen)}};
  if (!scales_loss_) return;
  last_step_["loss_scale"] = progress_.loss_scale.value();
  last_step_["skipped_steps"] = static_cast<double>(progress_.skipped_steps);
}

/// After an update that found the gradient not finite, and so changed nothing.
void Loop::skip_step(TrainContext& context) {
  LossScale& scale = progress_.loss_scale;
  const bool in_forward = scale.forward_overflowed();
  if (!scale.after_overflow()) {
    require(!in_forward, "The forward pass was not finite in ", LossScale::kMostForwardOverflows, " steps in a row. ",
            kOverflowAdvice);
    fail("The gradient of step ", state().global_step + 1, " is not finite even at a loss scale of ", scale.value(),
         ", below which nothing would be learned. ", kOverflowAdvice);
  }
  ++progress_.skipped_steps;
  context.note(concat(in_forward
                          ? "An activation overflowed in float16, so its step was skipped."
                          : "A gradient overflowed in float16, so its step was skipped and the loss scale lowered.",
                      " The logs count such steps as skipped_steps."));
}

void Loop::log_if_due(const Hooks& hooks) {
  if (!control_.should_log || progress_.unlogged.sums.empty()) return;
  Metrics metrics = progress_.unlogged.take();
  metrics.insert(last_step_.begin(), last_step_.end());
  log(hooks, metrics);
}

void Loop::log_evaluate_save(TrainContext& context, const Hooks& hooks) {
  log_if_due(hooks);
  if (control_.should_evaluate) track_best(evaluate_own(context, hooks));
  if (!control_.should_save) return;
  save(context, hooks);
  folder_.remove_oldest_checkpoints(options_.save_total_limit.value_or(0), state().best_model_checkpoint.value_or(""));
  control_.should_save = false;
  signal(hooks, Event::save);
}

/// No fault or interrupt may cost the steps since the last checkpoint. Older ones stay, since the fault may lie in
/// these very weights.
void Loop::rescue(TrainContext& context, const Hooks& hooks) {
  if (state().global_step == saved_step_) return;
  log_if_due({});
  try {
    save(context, hooks);
    context.note(
        concat("The steps so far are saved in ", checkpoint_folder(options_.output_dir, saved_step_).string(), "."));
  } catch (const std::exception& error) {
    const std::optional<fs::path> last =
        folder_.has_other_checkpoints() ? std::nullopt : last_checkpoint(options_.output_dir);
    context.note(concat("The steps so far could not be saved: ", error.what(),
                        last ? concat(" The last checkpoint is ", last->string(), ".") : ""));
  }
}

void Loop::save(TrainContext& context, const Hooks& hooks) {
  const fs::path checkpoint = checkpoint_folder(options_.output_dir, state().global_step);
  Progress saved = progress_;  // a save that fails must not become the best
  if (step_metric_ && is_better(*step_metric_, saved.best_saved_metric)) {
    saved.best_saved_metric = step_metric_;
    saved.state.best_model_checkpoint = checkpoint.string();
  }
  StagedPath staged(checkpoint);
  write_checkpoint(context, source_, *method_, saved, options_, staged.path());
  if (hooks.on_checkpoint) hooks.on_checkpoint(staged.path());
  take_over_folder(context);
  staged.publish();
  progress_.best_saved_metric = saved.best_saved_metric;
  progress_.state.best_model_checkpoint = saved.state.best_model_checkpoint;
  saved_step_ = state().global_step;
}

bool Loop::is_better(double value, std::optional<double> best) const {
  const bool greater_is_better = options_.greater_is_better.value_or(!best_metric_.ends_with("loss"));
  return !std::isnan(value) && (!best || (greater_is_better ? value > *best : value < *best));
}

/// `best_metric` follows every evaluation, saved or not, since early stopping compares with it.
void Loop::track_best(const Metrics& metrics) {
  if (best_metric_.empty()) return;
  const auto found = metrics.find(best_metric_);
  if (found == metrics.end()) {
    // One that the method knows has no value if nothing counted towards it.
    check_best_metric();
    return;
  }
  step_metric_ = found->second;
  TrainerState& state = progress_.state;
  if (!is_better(found->second, state.best_metric)) return;
  state.best_metric = found->second;
  state.best_global_step = state.global_step;
}

Metrics Loop::evaluate_own(TrainContext& context, const Hooks& hooks) {
  if (options_.eval_set_names.empty()) return evaluate(context, hooks, {}, "eval");
  Metrics metrics;
  for (const std::string& name : options_.eval_set_names) metrics.merge(hooks.evaluate_set(name));
  return metrics;
}

Metrics Loop::evaluate(TrainContext& context, const Hooks& hooks, std::optional<Data> data, const std::string& prefix) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point began = Clock::now();
  const Assignment now{
      .step = state().global_step, .epoch = static_cast<int64_t>(state().epoch), .seed = options_.seed};
  routing_.restart(true);
  Metrics measured = method_->evaluate(context, hooks, now, std::move(data));
  if (measured.contains("loss")) measured["loss"] += routing_.weighted_loss();
  measured.merge(routing_.metrics());
  routing_.restart(false);
  Metrics metrics;
  for (const auto& [name, value] : measured) metrics[concat(prefix, "_", name)] = value;
  metrics[prefix + "_runtime"] = seconds_since(began);
  metrics[prefix + "_num_tokens"] = static_cast<double>(state().num_input_tokens_seen);
  log(hooks, metrics);
  const size_t entry = state().log_history.size() - 1;
  control_.should_evaluate = false;
  if (hooks.on_event) hooks.on_event(Event::evaluate, metrics, control_);
  for (const auto& [name, value] : metrics) progress_.state.log_history[entry][name] = value;
  return metrics;
}

std::vector<Prediction> Loop::predict(TrainContext& context, const std::optional<Data>& data) {
  const std::scoped_lock lock(mutex_);
  return method_->predict(context, data);
}

void Loop::log(const Hooks& hooks, Metrics& metrics) {
  metrics["epoch"] = state().epoch;
  control_.should_log = false;
  if (hooks.on_event) hooks.on_event(Event::log, metrics, control_);
  progress_.state.log_history.emplace_back(metrics)["step"] = static_cast<double>(state().global_step);
}

void Loop::signal(const Hooks& hooks, Event event) {
  Metrics none;
  if (hooks.on_event) hooks.on_event(event, none, control_);
}

}  // namespace onefit
