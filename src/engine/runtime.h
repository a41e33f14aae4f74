#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/generation_phase.h"
#include "engine/turn_lock.h"

namespace onefit {

/// A job with its plan and, once loaded, its devices. Phases take turns in the arena above the weights: generation
/// stays until another phase needs the room, and the others last for one call.
class Runtime {
 public:
  /// Plans, and checks the weight files' headers if they are there. Throws DoesNotFit.
  explicit Runtime(Job job);

  /// The same, for an owner that a fork may copy. The child's copy is never destroyed: that would wait for threads
  /// that the child lacks, and stop the parent's workers.
  static std::shared_ptr<Runtime> make(Job job);

  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() = default;

  const Job& job() const { return job_; }
  double estimate_seconds(const CallShape& call) const;
  const Plan& plan() const { return layout_.plan; }

  /// How many times the weights have passed to a new job.
  int hand_overs() const { return hand_overs_; }

  /// See `open_next_job`.
  Job open_next(const ModelOptions& model, const EngineOptions& options);

  /// Plans a job from `open_next` and puts it in the place of the present one, around the same weights. If it does not
  /// fit, nothing changes.
  void hand_over(Job job);

  void load(const LoadListener& listener = {});
  MemoryReport memory();
  void set_token_bytes(std::vector<std::string> table);
  std::vector<Result> generate(const std::vector<Request>& requests, Distribution reported,
                               const TokenListener& listener, Continuation continuation = {});

  std::shared_ptr<const Adapter> open_adapter(const std::filesystem::path& folder,
                                              const std::vector<TensorEntry>& tensors) const;

  std::shared_ptr<RequestQueue> open_queue();

  /// See `RequestQueue::work`. Its sequences keep their pages afterwards, until anything else generates or needs the
  /// room.
  void serve(const std::shared_ptr<RequestQueue>& queue, int hand_overs, const std::function<bool(bool)>& goes_on);

  /// Whether a thread is waiting for its turn.
  bool is_wanted() const { return lock_.is_wanted(); }

  /// Drops the KV cache.
  void end_generation();

  std::vector<double> score(int reward_model, const std::vector<Tokens>& sequences);

  /// Runs `body` with the arena above the weights to itself.
  void with_replicas(const std::function<void(Replicas&)>& body);

  /// The same for the first replica alone.
  void with_first_replica(const std::function<void(ReplicaState&)>& body);
  void close();

  const StepSettings& training_settings() const { return layout_.training.value(); }

  /// See `TrainContext::scoring_settings`.
  StepSettings scoring_settings(int64_t length);
  void note(std::string text);

 private:
  using Turn = TurnLock::Turn;

  struct Planned {
    PlannedJob layout;
    std::unique_ptr<Runtime> sampler;
  };

  /// Completes the job and plans it on every device that it names.
  Planned make_plan(Job& job) const;
  static Estimates estimate(const Job& job, const Planned& planned);
  void load_everywhere(const LoadListener& listener);
  void unload();
  void update_sampler();

  Job job_;
  PlannedJob layout_;
  TurnLock lock_;
  std::atomic<int> hand_overs_ = 0;
  uint64_t calls_ = 0;  // of `generate`, so that requests with no seed differ from one call to the next
  ReplicaSet replicas_;
  GenerationPhase generation_;
  std::unique_ptr<Runtime> sampler_;  // generates on `generation_device`
  bool sampler_is_stale_ = true;
};

}  // namespace onefit
