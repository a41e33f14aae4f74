#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "train/method.h"
#include "train/schedule.h"

namespace onefit {

/// Epochs and steps, and when to log, evaluate and save, in the order of transformers' Trainer.
class Loop {
 public:
  /// The options must have passed `check_options`. `base_name` is how saved adapters name their model.
  Loop(TrainOptions options, std::unique_ptr<Method> method, std::string base_name);

  const TrainerState& state() const { return progress_.state; }
  DataPreview preview() const { return method_->preview(); }

  Metrics train(Host& host, const Hooks& hooks, const std::filesystem::path& resume_from);
  Metrics evaluate(Host& host, const Hooks& hooks, std::optional<Data> data, const std::string& prefix);

 private:
  void adopt(Progress progress);
  void start(Host& host, const std::filesystem::path& resume_from);
  void run_epoch(Host& host, const Hooks& hooks, int64_t epoch, int64_t first_step);
  void run_step(Host& host, const Hooks& hooks, const Assignment& assignment);
  void save(Host& host, const Hooks& hooks);
  void rescue(Host& host, const Hooks& hooks);
  void log_if_due(const Hooks& hooks);
  void log_evaluate_save(Host& host, const Hooks& hooks);
  void track_best(const Metrics& metrics);
  void log(const Hooks& hooks, Metrics& metrics);
  void signal(const Hooks& hooks, Event event, Metrics metrics = {});

  TrainOptions options_;
  std::unique_ptr<Method> method_;
  std::string base_name_;
  Batching batching_;
  int64_t max_steps_;
  Schedule schedule_;
  std::string best_metric_;  // its name; empty if none is followed

  std::recursive_mutex mutex_;
  bool training_ = false;
  Progress progress_;
  TrainerControl control_;
  Metrics last_step_;  // what is logged as it stands, not as a mean
  double examples_seen_ = 0;
  int64_t saved_step_ = 0;                       // the last that a checkpoint holds, or at which the run began
  std::optional<int64_t> steps_without_signal_;  // since the run began; none once there was one
};

}  // namespace onefit
