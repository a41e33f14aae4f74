#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/planner.h"
#include "generate/generator.h"
#include "train/method.h"

namespace onefit {

/// A job with its plan and, once loaded, its device. Phases take turns in the arena above the residents: generation
/// stays until another phase needs the room, and the others last for one call.
class Runtime final : public Host {
 public:
  /// Plans, and checks the weight files' headers if they are there. Throws DoesNotFit.
  explicit Runtime(Job job);

  const Job& job() const { return job_; }
  const Plan& plan() const { return layout_.plan; }

  void load();
  MemoryReport memory();
  void set_token_bytes(std::vector<std::string> table);
  std::vector<Result> generate(const std::vector<Request>& requests, Distribution reported,
                               const TokenListener& listener);

  /// Runs `body` with the arena above the residents to itself.
  void with_residents(const std::function<void(Residents&)>& body);
  void close();

  void with_learner(const std::function<void(const Learner&)>& body) override;
  StepSettings scoring_settings(int64_t length) override;
  std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) override;
  void note(std::string text) override;

 private:
  using Turn = std::unique_lock<std::recursive_mutex>;

  Turn take_turn();
  void warm_up(Residents& residents) const;
  void fill(Residents& residents) const;
  void poison();

  Job job_;
  Layout layout_;

  std::recursive_mutex mutex_;
  bool generating_ = false;
  bool closed_ = false;
  uint64_t calls_ = 0;  // of `generate`, so that requests with no seed differ from one call to the next
  ArenaEntry entry_;
  std::unique_ptr<Residents> residents_;
  std::optional<Generator> generator_;
};

}  // namespace onefit
