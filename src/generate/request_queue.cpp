#include "generate/request_queue.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <utility>

#include "generate/request.h"

namespace onefit {
namespace {

/// Its last token, or its error.
Update update_of(const Sequence& sequence) {
  Completion& made = sequence.completion();
  Update update{sequence.request_id(),
                sequence.index(),
                {{}, made.finish_reason, made.stop_token, made.stop_string, {}, made.error}};
  if (!made.error.empty()) return update;
  update.gained.tokens = {made.tokens.back()};
  update.gained.draft_tokens = std::exchange(made.draft_tokens, 0);
  update.gained.accepted_tokens = std::exchange(made.accepted_tokens, 0);
  update.gained.logprobs = std::exchange(made.logprobs, {});  // only the last token's, since none are kept
  if (sequence.index() == 0 && made.tokens.size() == 1) {
    update.prompt_logprobs = std::move(sequence.result().prompt_logprobs);
    update.cached_tokens = sequence.result().cached_tokens;
  }
  return update;
}

}  // namespace

RequestQueue::RequestQueue(Vocabulary vocabulary, const GenerationSettings& settings, int replicas, uint64_t key)
    : vocabulary_(std::move(vocabulary)),
      settings_(settings),
      key_(key),
      descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      load_{.most_pages = replicas * settings.pages} {
  require(descriptor_ >= 0, "Cannot open a file descriptor. Raise `ulimit -n`.");
}

RequestQueue::~RequestQueue() { ::close(descriptor_); }

std::vector<int64_t> RequestQueue::submit(std::vector<Request> requests) {
  check_requests(requests, vocabulary_, settings_);
  const std::scoped_lock lock(mutex_);
  if (closed_) fail(*closed_);
  std::vector<int64_t> ids;
  for (Request& request : requests) {
    open_[ids.emplace_back(++last_id_)] = request.params.n;
    inbox_[last_id_] = std::move(request);
  }
  changed_.notify_all();
  return ids;
}

void RequestQueue::cancel(int64_t request) {
  const std::scoped_lock lock(mutex_);
  if (open_.erase(request) == 0 || inbox_.erase(request) > 0) return;
  ended_.push_back(request);
  changed_.notify_all();
}

std::vector<Update> RequestQueue::take_updates() {
  const std::scoped_lock lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(descriptor_, &count);
  return std::exchange(updates_, {});
}

ServiceLoad RequestQueue::load() const {
  const std::scoped_lock lock(mutex_);
  ServiceLoad load = load_;
  int64_t open = 0;
  for (const auto& [request, completions] : open_) open += completions;
  load.waiting = std::max<int64_t>(0, open - load.running);
  return load;
}

std::optional<std::string> RequestQueue::failure() const {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

void RequestQueue::pause(bool paused) {
  const std::scoped_lock lock(mutex_);
  paused_ = paused;
  changed_.notify_all();
}

bool RequestQueue::is_paused() const {
  const std::scoped_lock lock(mutex_);
  return paused_;
}

bool RequestQueue::has_work() const {
  const std::scoped_lock lock(mutex_);
  return !closed_ && !(open_.empty() && ended_.empty());
}

bool RequestQueue::wait_for_work() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return closed_ || (!paused_ && !(open_.empty() && ended_.empty())); });
  return !closed_;
}

void RequestQueue::close(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  closed_ = reason;
  std::vector<Update> failures;
  failures.reserve(open_.size());
  for (const auto& [request, completions] : open_)
    failures.push_back({request, 0, {.finish_reason = "error", .error = reason}});
  append(std::move(failures));
  inbox_.clear();
  changed_.notify_all();
}

/// With the mutex held. An error ends the whole request.
void RequestQueue::append(std::vector<Update> updates) {
  const bool was_empty = updates_.empty();
  for (Update& update : updates) {
    load_.draft_tokens += update.gained.draft_tokens;
    load_.accepted_tokens += update.gained.accepted_tokens;
    const auto open = open_.find(update.request);
    if (open == open_.end()) continue;
    if (!update.gained.error.empty() || (!update.gained.finish_reason.empty() && --open->second == 0)) {
      ended_.push_back(update.request);
      open_.erase(open);
    }
    updates_.push_back(std::move(update));
  }
  if (was_empty && !updates_.empty()) eventfd_write(descriptor_, 1);
}

void RequestQueue::post(std::vector<Update> updates, int64_t preemptions) {
  const std::scoped_lock lock(mutex_);
  append(std::move(updates));
  load_.running = dispatcher_ ? dispatcher_->running() : 0;
  load_.held_pages = dispatcher_ ? dispatcher_->held_pages() : 0;
  load_.preemptions += preemptions;
}

void RequestQueue::retire(int64_t request) {
  dispatcher_->remove(requests_.at(request).sequences);
  requests_.erase(request);
}

/// Brings the dispatcher up to date. False if the queue is closed.
bool RequestQueue::sort_mail() {
  std::unique_lock lock(mutex_);
  if (closed_) return false;
  std::map<int64_t, Request> arrived = std::exchange(inbox_, {});
  const std::vector<int64_t> ended = std::exchange(ended_, {});
  lock.unlock();
  for (const int64_t request : ended) retire(request);
  for (auto& [id, request] : arrived) {
    RequestState& state = requests_.emplace(id, RequestState{std::move(request)}).first->second;
    add_sequences(state.sequences, id, state.request, state.result, vocabulary_, settings_.length, key_);
    dispatcher_->add(state.sequences);
  }
  return true;
}

void RequestQueue::work(std::deque<Generator>& generators, const std::function<bool(bool)>& goes_on) {
  if (!dispatcher_) {
    dispatcher_ = std::make_unique<Dispatcher>(generators, Distribution{vocabulary_.size});
    for (auto& [id, state] : requests_) dispatcher_->add(state.sequences);
  }
  std::vector<Update> updates;
  bool progressed = false;
  const Batcher::Listener listener = [&](const Sequence& sequence) {
    updates.push_back(update_of(sequence));
    progressed = true;
  };
  while (sort_mail() && !dispatcher_->is_idle() && goes_on(progressed)) {
    const int64_t before = dispatcher_->preemptions();
    dispatcher_->step(listener);
    post(std::exchange(updates, {}), dispatcher_->preemptions() - before);
  }
  dispatcher_->drain(listener);
  post(std::move(updates));
}

void RequestQueue::suspend() {
  const int64_t preempted = dispatcher_ ? dispatcher_->running() : 0;
  dispatcher_.reset();
  post({}, preempted);
}

}  // namespace onefit
