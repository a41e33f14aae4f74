#include "engine/runtime.h"

#include <algorithm>
#include <cstdlib>

#include "base/flag.h"
#include "checkpoint/folders.h"
#include "checkpoint/stream.h"
#include "engine/refusal.h"
#include "generate/request.h"

namespace onefit {

Runtime::Runtime(Job job) : job_(std::move(job)), entry_(job_.placement.name()) {
  Rehearsal rehearsal(job_);
  const ModelOptions& source = job_.source;
  if (!source.dummy && has_weights(source.folder)) {
    check_tensors(index_weights(source.folder), rehearsal.model().base_tensors());
  }
  if (!source.adapter.empty()) index_adapter(rehearsal.model(), source.adapter);

  layout_ = lay_out(job_, rehearsal);
  if (!plan().fits) refuse_plan(job_, plan());
  const GenerationDemand& demand = job_.demand.generation;
  if (!demand.incidental && layout_.generation.length < demand.most_length) {
    note(concat("max_model_len is ", layout_.generation.length, ", since the model's own ", demand.most_length,
                " would not fit in ", format_bytes(job_.placement.budget()), "."));
  }
}

Runtime::Turn Runtime::take_turn() {
  Turn turn(mutex_);
  require(!generating_, "The engine cannot be used from its own token listener; wait until generate returns.");
  return turn;
}

void Runtime::load() {
  const Turn turn = take_turn();
  require(!closed_, "This engine is closed. Make a new one.");
  if (residents_) return;
  // Until the last line a failure gives everything back.
  auto residents = std::make_unique<Residents>(job_.placement.make_backend(), job_.placement.target(), layout_.arena,
                                               job_.blueprint);
  Device& device = residents->device;
  if (!device.commit(layout_.first_commit)) refuse_commit(job_, plan(), layout_.first_commit);
  if (device.target().is_gpu()) warm_up(*residents);
  device.arena().reset_peak();
  fill(*residents);
  entry_.set(device.committed());
  residents_ = std::move(residents);
  poison();
}

/// Makes the driver and the libraries take now, before any weight is read, all that they will take outside the arena.
void Runtime::warm_up(Residents& residents) const {
  Device& device = residents.device;
  device.run(Fill{device.arena().range(0, device.committed())});
  rehearse_streaming(device, residents.model);
  if (const auto& settings = layout_.training) {
    const Learner learner = residents.learner(*settings);
    const double target_share = job_.demand.training.value().target_share;
    // Libraries pick their kernels by size.
    for (int64_t tokens = settings->tokens; tokens > 1; tokens /= 2) {
      rehearse_micro_batch(learner, tokens, target_share, true);
    }
    rehearse_micro_batch(learner, settings->length, target_share, false);
    learner.optimizer.update({}, 0, 1);
  }
  Generator(device, residents.model, layout_.generation, job_.vocabulary).warm_up();
}

void Runtime::fill(Residents& residents) const {
  const ModelOptions& source = job_.source;
  Device& device = residents.device;
  Model& model = residents.model;
  device.run(Fill{device.arena().range(0, device.arena().top())});
  model.set_constants();
  if (source.dummy) {
    model.randomise_base(job_.options.seed);
  } else {
    load_tensors(device, index_weights(source.folder), model.base_tensors());
  }
  if (source.adapter.empty()) {
    model.start_adapter(job_.options.seed);
  } else {
    load_tensors(device, index_adapter(model, source.adapter), model.adapter_tensors());
  }
  model.refresh_adapter();
}

/// For tests: makes NaN of all that a phase may not count on.
void Runtime::poison() {
  const char* wanted = std::getenv("ONEFIT_POISON");
  if (wanted == nullptr || std::string_view(wanted) != "1") return;
  Device& device = residents_->device;
  device.run(Fill{device.arena().range(device.arena().top(), device.committed()), 0xFF});
}

void Runtime::with_residents(const std::function<void(Residents&)>& body) {
  const Turn turn = take_turn();
  load();
  generator_.reset();
  poison();
  body(*residents_);
}

void Runtime::with_learner(const std::function<void(const Learner&)>& body) {
  with_residents([&](Residents& residents) { body(residents.learner(layout_.training.value())); });
}

StepSettings Runtime::scoring_settings(int64_t length) {
  StepSettings settings = layout_.training.value();
  const int64_t planned = settings.length;
  if (length <= planned) return settings;
  // Scoring keeps no activations, so rows far longer than those of training often fit.
  settings.length = length;
  settings.tokens = std::max(settings.tokens, length);
  require(Rehearsal(job_).micro_batch(settings, 2, false).bytes <= layout_.arena, "A row of ", length,
          " tokens does not fit in this plan, which was made for rows of ", planned,
          ". Give the rows to the trainer as eval_dataset, or set max_model_len=", length, ".");
  return settings;
}

std::vector<Result> Runtime::generate(const std::vector<Request>& requests, Distribution reported,
                                      const TokenListener& listener) {
  const Turn turn = take_turn();
  check_requests(requests, job_.vocabulary, layout_.generation);
  load();
  if (!generator_) {
    poison();
    generator_.emplace(residents_->device, residents_->model, layout_.generation, job_.vocabulary);
  }
  const RaisedFlag flag(generating_);
  const uint64_t key = derive_key(derive_key(job_.options.seed, Stream::unseeded), calls_++);
  std::vector<Result> results = generator_->generate(requests, key, reported, listener);
  entry_.set(residents_->device.committed());
  return results;
}

std::vector<Result> Runtime::roll_out(const std::vector<Request>& requests, Distribution reported) {
  return generate(requests, reported, {});
}

void Runtime::set_token_bytes(std::vector<std::string> table) {
  const Turn turn = take_turn();
  job_.vocabulary.bytes = std::move(table);
}

void Runtime::note(std::string text) {
  const Turn turn(mutex_);
  if (std::ranges::find(job_.notes, text) == job_.notes.end()) job_.notes.push_back(std::move(text));
}

MemoryReport Runtime::memory() {
  const Turn turn(mutex_);
  if (job_.placement.is_imagined()) return {};
  if (residents_) entry_.set(residents_->device.committed());
  DeviceUsage usage = job_.placement.surroundings();
  if (residents_) {
    usage.arena = residents_->device.committed();
    usage.peak = residents_->device.arena().peak();
    usage.parts = residents_->device.arena().peak_parts();
  }
  return {{job_.placement.name(), usage}};
}

void Runtime::close() {
  const Turn turn = take_turn();
  closed_ = true;
  generator_.reset();
  residents_.reset();
  entry_.set(0);
}

}  // namespace onefit
