// All that a run must remember, beside tensors, to go on as if it had not stopped.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "onefit/training.h"
#include "train/checkpoints/identity.h"
#include "train/optimizer/loss_scale.h"

namespace onefit {

/// Means of metrics over the steps since the last log.
struct Averages {
  std::map<std::string, std::pair<double, int64_t>> sums;  ///< With their counts.

  /// A NaN takes no part, and stays in the result only if there is nothing else.
  void add(const std::string& name, double value);
  void add(const Metrics& values);

  std::vector<std::string> names() const;

  /// Returns the means and starts afresh.
  Metrics take();
};

struct Progress {
  std::string method;
  TrainerState state;
  Averages unlogged;
  double total_loss = 0;
  int64_t steps_per_epoch = 0;
  int64_t skipped_steps = 0;  ///< For an overflow in fp16. Adam and the schedule count only the others.
  LossScale loss_scale;
  std::optional<double> best_saved_metric;  ///< That of `best_model_checkpoint`. A better step may not have been saved.
  std::optional<RunIdentity> identity;      ///< None in a checkpoint of version 1.
  std::set<std::string> files;              ///< The others that were written with it. They are not read back.
};

constexpr const char* kVersionField = "onefit_checkpoint_version";

/// trainer_state.json: transformers' fields and our own.
void write_progress(const std::filesystem::path& path, const Progress& progress);
Progress read_progress(const std::filesystem::path& path);

}  // namespace onefit
