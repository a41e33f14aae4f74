#include "onefit/service.h"

#include <chrono>
#include <thread>

#include "engine/runtime.h"

namespace onefit {

using namespace std::chrono_literals;

Service::Service(const Engine& engine)
    : runtime_(engine.runtime_), tenure_(runtime_->tenure()), desk_(runtime_->open_desk()) {}

std::vector<int64_t> Service::submit(std::vector<Request> requests) { return desk_->submit(std::move(requests)); }
void Service::cancel(int64_t request) { desk_->cancel(request); }
std::vector<Update> Service::take_updates() { return desk_->take_updates(); }
int Service::descriptor() const { return desk_->descriptor(); }
ServiceLoad Service::load() const { return desk_->load(); }
std::optional<std::string> Service::failure() const { return desk_->failure(); }
void Service::pause(bool paused) { desk_->pause(paused); }
void Service::stop() { desk_->close("The service has stopped."); }

/// A fault of the engine ends the service, and must not end a training run.
void Service::serve(const std::function<bool(bool)>& goes_on) {
  try {
    runtime_->serve(desk_, tenure_, goes_on);
  } catch (const std::exception& error) {
    desk_->close(error.what());
  }
}

void Service::run() {
  while (desk_->wait_for_work()) {
    serve([this](bool progressed) { return !desk_->is_paused() && !(progressed && runtime_->is_wanted()); });
    // The lock is not fair, and would come straight back.
    while (runtime_->is_wanted() && desk_->has_work()) std::this_thread::sleep_for(100us);
  }
}

void Service::run_for(double seconds) {
  if (!desk_->has_work()) return;
  const auto began = std::chrono::steady_clock::now();
  serve([=](bool progressed) { return !progressed || std::chrono::steady_clock::now() - began < seconds * 1s; });
  runtime_->end_generation();
}

}  // namespace onefit
