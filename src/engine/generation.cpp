// The runtime's generation phase: who uses the generator, and on which device.
#include <algorithm>

#include "checkpoint/stream.h"
#include "engine/runtime.h"
#include "generate/request.h"
#include "model/adapter.h"

namespace onefit {
namespace {

/// Rollouts keep the settings that were planned for them. Only a longer request switches to the others.
const GenerationSettings& settings_for(const std::vector<Request>& requests, const PlannedJob& layout) {
  const GenerationSettings& usual = layout.generation.value();
  const auto fits = [&usual](const Request& request) {
    return request.params.max_tokens.value_or(usual.length) <= usual.length - std::ssize(request.prompt);
  };
  return std::ranges::all_of(requests, fits) ? usual : layout.longest_generation();
}

void require_language_model(const Job& job) {
  require(job.model_config.spec.task == Task::language, "A reward model gives values, and cannot generate.");
}

}  // namespace

void Runtime::end_generation() {
  const Turn turn = lock_.take();
  generation_.end();
  if (sampler_) sampler_->end_generation();
}

std::vector<Result> Runtime::generate(const std::vector<Request>& requests, Distribution reported,
                                      const TokenListener& listener, Continuation continuation) {
  const Turn turn = lock_.take();
  if (sampler_) {
    update_sampler();
    const RaisedFlag flag = lock_.mark_generating();
    return sampler_->generate(requests, reported, listener, std::move(continuation));
  }
  require_language_model(job_);
  const GenerationSettings& settings = settings_for(requests, layout_);
  check_requests(requests, job_.vocabulary, settings);
  load();
  const uint64_t key = derive_key(derive_key(job_.options.seed, Stream::unseeded), calls_++);
  std::vector<Result> results;
  generation_.run(replicas_, settings, job_.vocabulary, nullptr, [&](std::deque<Generator>& generators) {
    const RaisedFlag flag = lock_.mark_generating();
    results = onefit::generate(generators, reported, requests, job_.vocabulary, settings.length, key, listener,
                               std::move(continuation));
  });
  replicas_.update_accounts();
  return results;
}

std::shared_ptr<RequestQueue> Runtime::open_queue() {
  const Turn turn = lock_.take_open();
  if (sampler_) return sampler_->open_queue();
  require_language_model(job_);
  return std::make_shared<RequestQueue>(job_.vocabulary, layout_.longest_generation(), job_.placement.replicas(),
                                        derive_key(job_.options.seed, Stream::served));
}

void Runtime::serve(const std::shared_ptr<RequestQueue>& queue, int hand_overs,
                    const std::function<bool(bool)>& goes_on) {
  const Turn turn = lock_.take();
  require(hand_overs == hand_overs_, "A later trainer has taken over these weights. Serve from that one.");
  if (sampler_) {
    update_sampler();
    return sampler_->serve(queue, sampler_->hand_overs(), goes_on);
  }
  load();
  generation_.run(replicas_, layout_.longest_generation(), job_.vocabulary, queue,
                  [&](std::deque<Generator>& generators) { queue->work(generators, goes_on); });
  replicas_.update_accounts();
}

std::shared_ptr<const Adapter> Runtime::open_adapter(const std::filesystem::path& folder,
                                                     const std::vector<TensorEntry>& tensors) const {
  require(job_.model_config.slots.count > 0, "A request can bring an adapter only to an LLM with enable_lora=True.");
  auto adapter = std::make_shared<const Adapter>(DryRun(job_).model(), folder, tensors);
  const GenerationSettings& settings = layout_.generation.value();
  const CacheLayout cache = job_.model_config.cache_layout();
  const int64_t spare = (settings.pages - cache.least_pages(settings.length)) * cache.page_bytes();
  require(adapter->whole_bytes <= spare, "The modules_to_save of ", folder.string(), " take ",
          format_bytes(adapter->whole_bytes), " of the KV cache, which has ", format_bytes(spare),
          " beyond one sequence. Raise memory_budget or max_num_seqs, or lower max_model_len.");
  return adapter;
}

/// Only what is trained crosses.
void Runtime::update_sampler() {
  load();
  if (!sampler_is_stale_) return;
  const auto trained = job_.model_config.adapter ? adapter_tensors : base_tensors;
  ReplicaState& own = replicas_.all().front();
  sampler_->with_replicas([&](Replicas& others) {
    for (ReplicaState& other : others) {
      copy_tensors(other.device, trained(other.model), own.device, trained(own.model));
      refresh_adapter(other.model);
    }
  });
  sampler_is_stale_ = false;
}

}  // namespace onefit
