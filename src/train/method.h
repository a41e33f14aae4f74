// The two sides of the training loop: the method that it runs, and the engine that it runs on.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "generate/continuation.h"
#include "train/data/batching.h"
#include "train/progress.h"
#include "train/step.h"
#include "train/workload.h"

namespace onefit {

/// The engine, as training sees it. Between calls others may use the device, so hooks can generate and save.
class TrainContext {
 public:
  virtual ~TrainContext() = default;

  /// Runs `body` as training's turn, in which the weights may change.
  virtual void with_learner(const std::function<void(const Learner&)>& body) = 0;

  /// Settings under which rows of that length can be scored within the plan. Throws if there are none.
  virtual StepSettings scoring_settings(int64_t length) = 0;

  /// Generates with the weights as they are. Log-probabilities are given under `reported`.
  virtual std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) = 0;

  /// The same for requests that are under way. `on_step` is called after each step, with the engine busy, and may
  /// throw.
  virtual std::vector<Result> roll_on(const std::vector<Request>& requests, Distribution reported,
                                      Continuation continuation, const std::function<void()>& on_step) = 0;

  /// Tells the user something, once.
  virtual void note(std::string text) = 0;
};

/// Scores rows of any length that the plan has room for, with no gradient.
SequenceScores score(TrainContext& context, const std::vector<TrainingSequence>& sequences, Scorer scorer,
                     Distribution distribution);

/// A batch that a later step will take.
struct LaterBatch {
  int64_t step = 0;
  std::vector<int64_t> examples;  ///< None if the run ends before it.
};

/// One optimiser step's work. An evaluation gets one with no batches.
struct Assignment {
  std::vector<std::span<const int64_t>> batches;
  int64_t first_batch = 0;  ///< How many batches came before it in the run,
  int64_t step = 0;         ///< how many steps,
  int64_t epoch = 0;        ///< and how many whole epochs.
  uint64_t seed = 0;
  std::function<LaterBatch(int64_t)> look_ahead{};  ///< Takes a number from `first_batch` on.
  std::span<const int64_t> upcoming{};              ///< Some of the examples that the next step takes.

  uint64_t key(Stream stream) const { return derive_key(derive_key(seed, stream), step); }

  /// Those of all the batches, in order.
  std::vector<int64_t> examples() const {
    std::vector<int64_t> all;
    for (const std::span<const int64_t>& batch : batches) all.insert(all.end(), batch.begin(), batch.end());
    return all;
  }
};

struct StepResult {
  double loss = 0;
  int64_t tokens = 0;
  bool has_signal = true;  ///< Whether anything told the better completions from the worse.
};

/// A way of turning examples into gradients. The loop does the rest.
class Method {
 public:
  virtual ~Method() = default;

  /// As checkpoints record it.
  virtual std::string name() const = 0;

  virtual Batching batching() const = 0;
  virtual Workload workload() const = 0;
  virtual DataPreview preview() const = 0;

  /// Whether `begin` scores with the starting weights, which a resumed run then needs though it holds no reference.
  virtual bool precomputes_reference() const { return false; }

  /// Whether it is for a model with a scalar head.
  virtual bool trains_values() const { return false; }

  /// Called at the start of each run, before the weights of its `checkpoint` are read. That is empty if there is none.
  virtual void begin(TrainContext& /*context*/, const std::filesystem::path& /*checkpoint*/) {}

  /// Adds to a checkpoint what `begin` needs to go on exactly.
  virtual void save(const std::filesystem::path& /*checkpoint*/) const {}

  /// Adds the gradients of one step, and its own metrics. If it throws, no weight has changed.
  virtual StepResult add_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                              Averages& metrics) = 0;

  /// What `evaluate` reports. Empty if it has no data of its own.
  virtual std::vector<std::string> evaluation_metrics() const = 0;

  /// Over `data`, or over the method's own.
  virtual Metrics evaluate(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                           std::optional<Data> data) = 0;

  virtual std::vector<Prediction> predict(TrainContext& /*context*/, const std::optional<Data>& /*data*/) {
    fail(name(), " makes no predictions. Use evaluate, or generate.");
  }
};

}  // namespace onefit
