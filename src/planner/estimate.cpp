#include "planner/estimate.h"

#include <algorithm>
#include <numeric>

#include "generate/generator.h"

namespace onefit {
namespace {

/// Of the prompts and of the completions for which a plan states tokens a second.
constexpr int64_t kQuotedTokens = 256;

double as_real(int64_t count) { return static_cast<double>(count); }

double step_seconds(DryRun& dry_run, GenerationSettings settings, const std::vector<int64_t>& chunks, int64_t length) {
  settings.speculation = {};
  settings.length = length;
  return dry_run.generation(settings, [&chunks](Generator& generator) { generator.run_plain_step(chunks); }).seconds;
}

double prefill_seconds(DryRun& dry_run, const GenerationSettings& settings, const CallShape& call) {
  const int64_t tokens = call.prompts * call.prompt_tokens;
  const int64_t each = ceil_div(tokens, ceil_div(tokens, settings.tokens));
  const int64_t count = std::min(ceil_div(each, call.prompt_tokens), settings.sequences);
  const std::vector<int64_t> chunks(count, std::min(each / count, call.prompt_tokens));
  return step_seconds(dry_run, settings, chunks, call.prompt_tokens + 1) * as_real(tokens) / as_real(count * chunks[0]);
}

/// The pages of keys and values of a sequence with so many new tokens, with its share of its prompt's.
double kv_pages(const CacheLayout& cache, const CallShape& call, int64_t new_tokens) {
  double pages = 0;
  for (const PageGroup& group : cache.groups()) {
    const int64_t all = group.most_blocks(call.prompt_tokens + new_tokens);
    const int64_t own = std::min(all, pages_for(new_tokens));
    pages += as_real(group.width) * (as_real(own) + as_real(all - own) / as_real(call.completions));
  }
  return pages;
}

double decoding_seconds(DryRun& dry_run, const GenerationSettings& settings, const CallShape& call) {
  const CacheLayout cache = dry_run.model().config().cache_layout();
  const double each = kv_pages(cache, call, call.new_tokens) + as_real(cache.state_pages());
  const auto at_once = std::clamp<int64_t>(static_cast<int64_t>(as_real(settings.pages) / each), 1, settings.sequences);
  const int64_t waves = ceil_div(call.prompts * call.completions, at_once);
  const int64_t rows = ceil_div(call.prompts * call.completions, waves);
  const double pages = as_real(rows) * kv_pages(cache, call, call.new_tokens / 2);
  const double step = step_seconds(dry_run, settings, std::vector<int64_t>(rows, 1), settings.length) +
                      pages * dry_run.reading_seconds(cache.page_bytes());
  return as_real(waves * (call.new_tokens - 1)) * step;
}

double call_seconds(const Job& job, DryRun& dry_run, const GenerationSettings& settings, CallShape call) {
  call.prompts = ceil_div(call.prompts, job.placement.replicas());
  if (!settings.prefix_caching) call.prompts *= std::exchange(call.completions, 1);
  return prefill_seconds(dry_run, settings, call) + decoding_seconds(dry_run, settings, call);
}

/// Of rows whose attention would take as long as the typical step's.
int64_t attended_length(const TrainingWorkload& workload) {
  const std::vector<int64_t>& rows = workload.typical_step;
  const int64_t shared = workload.groups.shared ? workload.groups.typical_prompt : 0;
  const double prompts = as_real(std::ssize(rows)) / as_real(workload.groups.size);
  double tokens = prompts * as_real(shared);
  double squares = tokens * as_real(shared);
  for (const int64_t length : rows) {
    const int64_t before = std::min(shared, length - 1);
    tokens += as_real(length - before);
    squares += as_real((length - before) * (length + before));
  }
  return std::max<int64_t>(2, static_cast<int64_t>(squares / tokens));
}

}  // namespace

double generation_seconds(const Job& job, const GenerationSettings& settings, const CallShape& call) {
  constexpr int64_t kMost = int64_t{1} << 30;
  require(std::min({call.prompts, call.prompt_tokens, call.new_tokens, call.completions}) >= 1 &&
              std::max(call.prompts, call.completions) <= kMost && call.prompts * call.completions <= kMost,
          "An estimate needs at least one prompt, token and completion, and at most ", kMost, " completions in all.");
  require(call.prompt_tokens <= settings.length && call.new_tokens <= settings.length - call.prompt_tokens,
          "A prompt of ", call.prompt_tokens, " tokens and ", call.new_tokens,
          " new ones pass max_model_len=", settings.length, ".");
  DryRun dry_run(job);
  return call_seconds(job, dry_run, settings, call);
}

double rollout_seconds(const Job& trainer, const Job& sampler, const GenerationSettings& settings) {
  const TrainingWorkload& training = trainer.workload.training.value();
  const GenerationWorkload& generation = trainer.workload.generation;
  const int64_t prompt = std::max<int64_t>(1, training.groups.typical_prompt);
  DryRun dry_run(sampler);
  return call_seconds(sampler, dry_run, settings,
                      {.prompts = generation.sequences.value() / generation.group * trainer.placement.replicas(),
                       .prompt_tokens = prompt,
                       .new_tokens = std::max<int64_t>(1, training.typical_step.at(0) - prompt),
                       .completions = generation.group});
}

Estimates estimate_training(const Job& job, const StepSettings& settings, double rollout) {
  const TrainingWorkload& workload = job.workload.training.value();
  DryRun dry_run(job);
  const double step =
      typical_step_seconds(job, dry_run, settings, attended_length(workload)) + rollout / workload.steps_per_rollout;
  const int64_t tokens = std::reduce(workload.typical_step.begin(), workload.typical_step.end());
  Estimates estimates{{"step_seconds", step},
                      {"run_seconds", as_real(workload.steps) * step},
                      {"tokens_per_second", as_real(tokens * job.placement.replicas()) / step}};
  if (rollout > 0) estimates["rollout_seconds"] = rollout;
  return estimates;
}

Estimates estimate_generation(const Job& job, const GenerationSettings& settings) {
  DryRun dry_run(job);
  const int64_t tokens = std::min(kQuotedTokens, settings.length / 2);
  const auto rate = [&](int64_t prompts) {
    return as_real(prompts * tokens) / call_seconds(job, dry_run, settings, {prompts, tokens, tokens});
  };
  return {{"tokens_per_second", rate(settings.sequences * job.placement.replicas())},
          {"tokens_per_second_alone", rate(1)}};
}

}  // namespace onefit
