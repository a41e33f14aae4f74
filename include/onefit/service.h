// Requests that come and go while an engine runs, as a server has them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "onefit/engine.h"

namespace onefit {

class RequestQueue;

/// One completion's next token, or the error that ends its whole request.
struct Update {
  int64_t request = 0;
  int index = 0;
  Completion gained;  ///< It has a `finish_reason` in the last update.
  // These come with the first update of completion 0.
  std::vector<LogProbs> prompt_logprobs{};
  int64_t cached_tokens = 0;
};

struct ServiceLoad {
  int64_t running = 0;  ///< Sequences.
  int64_t waiting = 0;
  int64_t held_pages = 0;
  int64_t most_pages = 0;
  // So far.
  int64_t preemptions = 0;
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
};

/// Any thread may call any of these. Only `run` and `run_for` wait for the engine.
class Service {
 public:
  /// The engine's token bytes must be set by now, if requests will have stop strings.
  explicit Service(const Engine& engine);

  /// Checks the requests, queues all or none, and returns their ids.
  std::vector<int64_t> submit(std::vector<Request> requests);

  /// Its pages return before the next step. An id that has ended is passed over.
  void cancel(int64_t request);

  std::vector<Update> take_updates();

  /// A file descriptor that is readable while there are updates.
  int descriptor() const;

  ServiceLoad load() const;

  /// Why it takes no more requests: `stop`, or a fault of the engine.
  std::optional<std::string> failure() const;

  /// Serves until `stop`. Other calls on the engine get their turn between steps.
  void run();

  /// While paused, only `run_for` serves.
  void pause(bool paused);

  /// Serves until nothing is left, or until that time has passed and a token has been made. It leaves nothing in the
  /// engine's caches, so whatever runs next gives the same result as without it.
  void run_for(double seconds);

  /// Ends `run`. Unfinished requests end with an error.
  void stop();

 private:
  void serve(const std::function<bool(bool)>& goes_on);

  std::shared_ptr<Runtime> runtime_;
  int hand_overs_;
  std::shared_ptr<RequestQueue> queue_;
};

}  // namespace onefit
