#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "train/checkpoints/run_folder.h"
#include "train/method.h"
#include "train/optimizer/schedule.h"
#include "train/routing.h"

namespace onefit {

/// Epochs and steps, and when to log, evaluate and save, in the order of transformers' Trainer.
class Loop {
 public:
  /// The options must have passed `check_options`.
  Loop(TrainOptions options, std::unique_ptr<Method> method, ModelOptions source, RunIdentity identity,
       const ModelConfig& model);

  const TrainerState& state() const { return progress_.state; }
  int64_t max_steps() const { return max_steps_; }
  LossScale* loss_scale() { return scales_loss_ ? &progress_.loss_scale : nullptr; }
  RoutingMeter& routing() { return routing_; }
  DataPreview preview() const { return method_->preview(); }
  fs::path log_folder() const { return folder_.log_folder(); }

  /// See `Trainer::check_best_metric`.
  void check_best_metric() const;

  Metrics train(TrainContext& context, const Hooks& hooks, const fs::path& resume_from,
                const std::function<void()>& on_accepted);
  Metrics evaluate(TrainContext& context, const Hooks& hooks, std::optional<Data> data, const std::string& prefix);
  std::vector<Prediction> predict(TrainContext& context, const std::optional<Data>& data);

 private:
  void adopt(Progress progress);
  Progress open_resumed(TrainContext& context, const fs::path& checkpoint) const;
  void start(TrainContext& context, const fs::path& resume_from, const std::function<void()>& on_accepted);
  Metrics finish(TrainContext& context, const Hooks& hooks, int64_t first_step, double seconds);
  void take_over_folder(TrainContext& context);
  std::vector<int64_t> order_of(int64_t epoch) const;
  LaterBatch look_ahead(int64_t batch, int64_t epoch, int64_t step, std::span<const int64_t> order) const;
  void run_epoch(TrainContext& context, const Hooks& hooks, int64_t epoch, int64_t first_step);
  void run_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment);
  void skip_step(TrainContext& context);
  void save(TrainContext& context, const Hooks& hooks);
  void rescue(TrainContext& context, const Hooks& hooks);
  void log_if_due(const Hooks& hooks);
  void log_evaluate_save(TrainContext& context, const Hooks& hooks);
  Metrics evaluate_own(TrainContext& context, const Hooks& hooks);
  void track_best(const Metrics& metrics);
  bool is_better(double value, std::optional<double> best) const;
  void log(const Hooks& hooks, Metrics& metrics);
  void signal(const Hooks& hooks, Event event);

  TrainOptions options_;
  std::unique_ptr<Method> method_;
  ModelOptions source_;
  RunIdentity identity_;
  bool scales_loss_;
  RoutingMeter routing_;
  RunFolder folder_;
  Batching batching_;
  int64_t max_steps_;
  Schedule schedule_;
  std::string best_metric_;  // its name; empty if none is followed

  std::recursive_mutex mutex_;
  bool training_ = false;
  Progress progress_;
  TrainerControl control_;
  Metrics last_step_;                  // what is logged as it stands, not as a mean
  std::optional<double> step_metric_;  // `best_metric_` of the present weights, if they have been evaluated
  double examples_seen_ = 0;
  int64_t saved_step_ = 0;                       // the last that a checkpoint holds, or at which the run began
  std::optional<int64_t> steps_without_signal_;  // since the run began; none once there was one
};

}  // namespace onefit
