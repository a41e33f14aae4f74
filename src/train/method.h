// The two sides of the training loop: the method that it runs, and the engine that it runs on.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "train/batching.h"
#include "train/demand.h"
#include "train/progress.h"
#include "train/step.h"

namespace onefit {

/// The engine, as training sees it. Between calls others may use the device, so hooks can generate and save.
class Host {
 public:
  virtual ~Host() = default;

  /// Runs `body` as training's turn, in which the weights may change.
  virtual void with_learner(const std::function<void(const Learner&)>& body) = 0;

  /// Settings under which rows of that length can be scored within the plan. Throws if there are none.
  virtual StepSettings scoring_settings(int64_t length) = 0;

  /// Generates with the weights as they are. Log-probabilities are given under `reported`.
  virtual std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) = 0;

  /// Tells the user something, once.
  virtual void note(std::string text) = 0;
};

/// One optimiser step's work.
struct Assignment {
  std::span<const int64_t> examples;
  int64_t step = 0;  ///< How many came before it.
  uint64_t seed = 0;

  uint64_t key(Stream stream) const { return derive_key(derive_key(seed, stream), step); }
};

struct StepResult {
  double loss = 0;
  int64_t tokens = 0;
};

/// A way of turning examples into gradients. The loop does the rest.
class Method {
 public:
  virtual ~Method() = default;

  virtual Batching batching() const = 0;
  virtual Demand demand() const = 0;

  /// Adds the gradients of one step, and its own metrics. If it throws, no weight has changed.
  virtual StepResult add_step(Host& host, const Hooks& hooks, const Assignment& assignment, Averages& metrics) = 0;

  /// What `evaluate` reports when it is given no rows. Empty if it then has nothing to evaluate.
  virtual std::vector<std::string> evaluation_metrics() const = 0;

  /// Over `rows`, or over the method's own.
  virtual Metrics evaluate(Host& host, std::optional<Rows> rows) = 0;
};

}  // namespace onefit
