// The runtime's generation phase: who uses the generator, and on which device.
#include "base/flag.h"
#include "checkpoint/stream.h"
#include "engine/runtime.h"
#include "generate/request.h"

namespace onefit {

Generator& Runtime::generator() {
  load();
  if (generator_) return *generator_;
  poison();
  return generator_.emplace(residents_->device, residents_->model, layout_.generation.value(), job_.vocabulary);
}

void Runtime::dismiss_desk() {
  if (desk_) desk_->suspend();
  desk_.reset();
}

void Runtime::end_generation() {
  const Turn turn = take_turn();
  dismiss_desk();
  generator_.reset();
  if (sampler_) sampler_->end_generation();
}

std::vector<Result> Runtime::generate(const std::vector<Request>& requests, Distribution reported,
                                      const TokenListener& listener) {
  const Turn turn = take_turn();
  if (sampler_) {
    update_sampler();
    const RaisedFlag flag(generating_);
    return sampler_->generate(requests, reported, listener);
  }
  check_requests(requests, job_.vocabulary, layout_.generation.value());
  Generator& open = generator();
  dismiss_desk();
  const RaisedFlag flag(generating_);
  const uint64_t key = derive_key(derive_key(job_.options.seed, Stream::unseeded), calls_++);
  std::vector<Result> results = open.generate(requests, key, reported, listener);
  entry_.set(residents_->device.committed());
  return results;
}

std::shared_ptr<Desk> Runtime::open_desk() {
  const Turn turn = take_open_turn();
  if (sampler_) return sampler_->open_desk();
  return std::make_shared<Desk>(job_.vocabulary, layout_.generation.value(),
                                derive_key(job_.options.seed, Stream::served));
}

void Runtime::serve(const std::shared_ptr<Desk>& desk, int tenure, const std::function<bool(bool)>& goes_on) {
  const Turn turn = take_turn();
  require(tenure == tenure_, "A later trainer has taken over these weights. Serve from that one.");
  if (sampler_) {
    update_sampler();
    return sampler_->serve(desk, sampler_->tenure(), goes_on);
  }
  Generator& open = generator();
  if (desk_ != desk) dismiss_desk();
  desk_ = desk;
  desk->work(open, goes_on);
  entry_.set(residents_->device.committed());
}

std::shared_ptr<const Adapter> Runtime::open_adapter(const std::filesystem::path& folder,
                                                     const std::vector<TensorEntry>& tensors) const {
  require(job_.blueprint.slots.count > 0, "A request can bring an adapter only to an LLM with enable_lora=True.");
  auto adapter = std::make_shared<const Adapter>(Rehearsal(job_).model(), folder, tensors);
  const GenerationSettings& settings = layout_.generation.value();
  const int64_t spare = (settings.pages - pages_for(settings.length)) * page_bytes(job_.blueprint);
  require(adapter->whole_bytes <= spare, "The modules_to_save of ", folder.string(), " take ",
          format_bytes(adapter->whole_bytes), " of the KV cache, which has ", format_bytes(spare),
          " beyond one sequence. Raise memory_budget or max_num_seqs, or lower max_model_len.");
  return adapter;
}

/// Only what is trained crosses.
void Runtime::update_sampler() {
  load();
  if (!sampler_is_stale_) return;
  const auto trained = job_.blueprint.adapter ? &Model::adapter_tensors : &Model::base_tensors;
  sampler_->with_residents([&](Residents& other) {
    copy_tensors(other.device, (other.model.*trained)(), residents_->device, (residents_->model.*trained)());
    other.model.refresh_adapter();
  });
  sampler_is_stale_ = false;
}

}  // namespace onefit
