#include "train/methods/lookahead.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <unordered_map>

#include "base/json.h"
#include "generate/request.h"
#include "io/staged_path.h"
#include "train/methods/stored_routing.h"

namespace onefit {
namespace {

constexpr const char* kPendingFile = "pending_rollouts.json";

/// A seed stands for a step and a row.
std::unordered_map<int64_t, size_t> places_by_seed(const PendingRollouts& pending) {
  std::unordered_map<int64_t, size_t> places;
  for (size_t place = 0; place < pending.size(); ++place) places[pending[place].request.params.seed.value()] = place;
  return places;
}

/// A resumed run may have other data or other limits.
bool can_go_on(const PendingRollout& earlier, const Request& request, int64_t max_length) {
  const int64_t limit = std::min(request.params.max_tokens.value(), max_length - std::ssize(request.prompt));
  const auto fits = [limit](const Completion& completion) {
    return std::ssize(completion.tokens) + (completion.finish_reason.empty() ? 1 : 0) <= limit;
  };
  return earlier.request.prompt == request.prompt && std::ssize(earlier.result.completions) == request.params.n &&
         std::ranges::all_of(earlier.result.completions, fits);
}

Json completion_fields(const Completion& completion) {
  std::vector<float> logprobs;
  logprobs.reserve(completion.logprobs.size());
  for (const LogProbs& position : completion.logprobs) logprobs.push_back(position[0].logprob);
  return {{"tokens", completion.tokens},
          {"logprobs", logprobs},
          {"finish_reason", completion.finish_reason},
          {"routed_experts", write_routed_experts(completion.routed_experts)}};
}

Completion read_completion(const JsonFile& fields, int64_t vocabulary) {
  Completion completion{fields.get<Tokens>("tokens"), fields.get<std::string>("finish_reason")};
  const auto logprobs = fields.get<std::vector<float>>("logprobs");
  check_ids(fields.origin(), completion.tokens, vocabulary);
  require(logprobs.size() == completion.tokens.size() && (!logprobs.empty() || completion.finish_reason.empty()),
          fields.origin(), " is damaged. Remove it to sample afresh.");
  for (size_t at = 0; at < logprobs.size(); ++at)
    completion.logprobs.push_back({{completion.tokens[at], logprobs[at]}});
  completion.routed_experts = read_routed_experts(fields);
  return completion;
}

}  // namespace

void save_pending(const fs::path& checkpoint, const PendingRollouts& pending, int64_t max_staleness) {
  Json all = Json::array();
  for (const auto& [request, result, first_step] : pending) {
    if (!first_step) continue;
    Json completions = Json::array();
    for (const Completion& completion : result.completions) completions.push_back(completion_fields(completion));
    all.push_back({{"prompt", request.prompt},
                   {"seed", request.params.seed.value()},
                   {"first_step", *first_step},
                   {"completions", completions}});
  }
  if (!all.empty()) write_json(checkpoint / kPendingFile, {{"max_staleness", max_staleness}, {"rollouts", all}});
}

PendingRollouts load_pending(const fs::path& checkpoint, int64_t vocabulary, int64_t max_staleness) {
  if (max_staleness == 0 || !exists(checkpoint / kPendingFile)) return {};
  const JsonFile file(checkpoint / kPendingFile);
  if (file.get<int64_t>("max_staleness", max_staleness) > max_staleness) return {};
  PendingRollouts pending;
  for (const Json::object_t& fields : file.get<std::vector<Json::object_t>>("rollouts")) {
    const JsonFile entry(file.origin(), fields);
    PendingRollout& rollout = pending.emplace_back();
    rollout.request = {entry.get<Tokens>("prompt"), {.seed = entry.get<int64_t>("seed")}};
    rollout.first_step = entry.get<int64_t>("first_step");
    for (const Json::object_t& each : entry.get<std::vector<Json::object_t>>("completions"))
      rollout.result.completions.push_back(read_completion({file.origin(), each}, vocabulary));
  }
  return pending;
}

Lookahead::Lookahead(TrainContext& context, const Hooks& hooks, Distribution reported, int64_t step,
                     std::vector<Request> requests, const PendingRollouts& earlier, int64_t max_length)
    : context_(context), hooks_(hooks), reported_(reported), step_(step) {
  const std::unordered_map<int64_t, size_t> places = places_by_seed(earlier);
  for (Request& request : requests) {
    const auto found = places.find(request.params.seed.value());
    const bool goes_on = found != places.end() && can_go_on(earlier[found->second], request, max_length);
    pending_.push_back(goes_on ? earlier[found->second] : PendingRollout());
    pending_.back().request = std::move(request);
  }
  const auto overlap_hook = [this](auto& hook) {
    if (!hook) return;
    hook = [this, own = hook](const std::vector<Rollout>& rollouts) {
      decltype(own(rollouts)) result;
      overlap([&] { result = own(rollouts); });
      return result;
    };
  };
  overlap_hook(hooks_.reward);
  overlap_hook(hooks_.tools);
}

void Lookahead::advance(size_t awaited, int64_t least_steps, const std::function<void()>& on_step) {
  std::vector<Request> requests;
  Continuation continuation{.awaited = awaited, .least_steps = least_steps};
  for (PendingRollout& rollout : pending_) {
    requests.push_back(rollout.request);
    continuation.results.push_back(std::move(rollout.result));
  }
  std::vector<Result> results = context_.roll_on(requests, reported_, std::move(continuation), on_step);
  for (size_t i = 0; i < results.size(); ++i) {
    PendingRollout& rollout = pending_[i];
    rollout.result = std::move(results[i]);
    const auto has_tokens = [](const Completion& completion) { return !completion.tokens.empty(); };
    if (!rollout.first_step && std::ranges::any_of(rollout.result.completions, has_tokens)) rollout.first_step = step_;
  }
}

std::vector<Result> Lookahead::roll_out(const std::vector<Request>& requests, Distribution /*reported*/) {
  if (requests.empty()) return {};
  // The step's own requests are the first that are pending. Any others go on after a tool's reply.
  const bool is_first_turn = staleness_.empty();
  if (!is_first_turn) {
    pending_.insert(pending_.begin(), requests.size(), {});
    for (size_t i = 0; i < requests.size(); ++i) pending_[i].request = requests[i];
  }
  advance(requests.size(), 0, hooks_.poll);

  std::vector<Result> results;
  int64_t tokens = 0;
  int64_t completions = 0;
  for (PendingRollout& rollout : std::span(pending_).first(requests.size())) {
    if (is_first_turn) staleness_.push_back(step_ - rollout.first_step.value());
    for (const Completion& completion : rollout.result.completions) tokens += std::ssize(completion.tokens);
    completions += std::ssize(rollout.result.completions);
    results.push_back(std::move(rollout.result));
  }
  pending_.erase(pending_.begin(), pending_.begin() + std::ssize(requests));
  // With `kLookahead` times its sequences in the batch, so many steps make as many tokens again.
  overlap_steps_ = ceil_div(tokens, kLookahead * completions);
  return results;
}

/// The call starts only once the other thread has the engine. So if it wants the engine too, it always comes second.
void Lookahead::overlap(const std::function<void()>& call) {
  if (std::ranges::all_of(pending_, is_finished, &PendingRollout::result)) return call();
  std::atomic<bool> has_begun = false;
  std::atomic<bool> is_abandoned = false;
  std::future<void> sampling = std::async(std::launch::async, [&] {
    advance(0, overlap_steps_, [&] {
      has_begun = true;
      require(!is_abandoned, "The step was abandoned.");
    });
  });
  const auto wait_until = [&](const auto& holds) {
    while (!holds() && sampling.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      if (hooks_.poll) hooks_.poll();
    }
  };
  try {
    wait_until([&] { return has_begun.load(); });
    call();
    wait_until([] { return false; });
  } catch (...) {
    is_abandoned = true;
    sampling.wait();
    throw;
  }
  sampling.get();
}

}  // namespace onefit
