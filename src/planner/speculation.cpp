#include "planner/speculation.h"

#include <algorithm>

#include "checkpoint/folders.h"
#include "checkpoint/inventory.h"
#include "generate/generator.h"
#include "model/mtp.h"

namespace onefit {
namespace {

constexpr int kMostDrafts = kPageTokens;  // so that a step adds at most one block to a sequence
constexpr int kLongestMatch = 256;

/// Each needs a copy of the recurrent state, and more in one step seldom pay.
constexpr int64_t kWantedDraftStates = 32;

/// From a step's tokens on the device to the start of the next step there.
constexpr double kGpuWaitSeconds = 1.5e-4;

DraftMethod method_of(const SpeculativeOptions& options) {
  require_one_of("speculative_config: method", options.method, {"ngram", "draft_model", "mtp"});
  if (options.method == "ngram") return DraftMethod::ngram;
  return options.method == "mtp" ? DraftMethod::mtp : DraftMethod::draft_model;
}

void check_options(const SpeculativeOptions& options) {
  require(options.num_speculative_tokens >= 1 && options.num_speculative_tokens <= kMostDrafts,
          "speculative_config: num_speculative_tokens must be from 1 to ", kMostDrafts, ", not ",
          options.num_speculative_tokens, ".");
  require(1 <= options.prompt_lookup_min && options.prompt_lookup_min <= options.prompt_lookup_max &&
              options.prompt_lookup_max <= kLongestMatch,
          "speculative_config needs 1 <= prompt_lookup_min <= prompt_lookup_max <= ", kLongestMatch, ", and they are ",
          options.prompt_lookup_min, " and ", options.prompt_lookup_max, ".");
  require((method_of(options) == DraftMethod::draft_model) != options.model.folder.empty(),
          "speculative_config: the method \"draft_model\" needs a model, and the others take none.");
}

FrozenSource open_draft_model(const Job& job, const ModelOptions& source) {
  require(!source.lora && source.adapter.empty(), "The draft model ", source.folder.string(),
          " cannot have an adapter. Merge it first.");
  FrozenSource draft{source, {read_checked_spec(source, Task::language, job.options.max_model_len.value_or(0))}};
  require(draft.model_config.spec.vocabulary >= job.vocabulary.sampled, "The draft model ", source.folder.string(),
          " has ", draft.model_config.spec.vocabulary, " tokens, and the model has ", job.vocabulary.sampled,
          ". Use one with the same tokenizer.");
  return draft;
}

FrozenSource open_mtp_head(const Job& job) {
  FrozenSource head{{.folder = job.source.folder, .dummy = job.source.dummy, .tensors = job.source.tensors},
                    {read_mtp_spec(job.model_config.spec, job.options.max_model_len.value_or(0))}};
  const std::optional<TensorIndex> weights = find_weights(head.source);
  require(!weights || weights->find("mtp.fc.weight") != nullptr, job.source.folder.string(),
          " has no MTP head: transformers drops the tensors mtp.* when it saves a model. Use the method \"ngram\", or ",
          "the publisher's files.");
  return head;
}

}  // namespace

void open_drafter(Job& job) {
  job.model_config.mtp_states.clear();
  const std::optional<SpeculativeOptions>& options = job.options.speculative;
  if (options) check_options(*options);
  if (!options || !job.generates || method_of(*options) == DraftMethod::ngram) return;
  const bool is_mtp = method_of(*options) == DraftMethod::mtp;
  FrozenSource& draft = job.draft.emplace(is_mtp ? open_mtp_head(job) : open_draft_model(job, options->model));
  draft.source.dtype = job.source.dtype;
  draft.source.prefers_fp16 = job.source.prefers_fp16;
  choose_dtypes(draft.model_config, draft.source, job.placement);
  if (is_mtp) job.model_config.mtp_states = draft.model_config.spec.states();
}

SpeculationSettings speculation_for(const Job& job, const GenerationSettings& settings, int64_t most_rows) {
  const std::optional<SpeculativeOptions>& options = job.options.speculative;
  if (!options) return {};
  const int64_t drafts = std::min<int64_t>(options->num_speculative_tokens, settings.length - 2);
  const int64_t rows = std::min({most_rows, settings.tokens, settings.sequences * (1 + drafts)});
  if (drafts < 1 || rows < 2) return {};
  return {method_of(*options), drafts, rows, options->prompt_lookup_min, options->prompt_lookup_max, options->adaptive};
}

int64_t drafting_pages(const Job& job, const GenerationSettings& settings, int64_t length) {
  const SpeculationSettings& speculation = settings.speculation;
  if (speculation.method == DraftMethod::none) return 0;
  const CacheLayout cache = job.model_config.cache_layout();
  const int64_t states = std::min({kWantedDraftStates, speculation.rows - 1, settings.sequences * speculation.drafts});
  const int64_t pages = states * cache.state_pages();
  if (speculation.method != DraftMethod::draft_model) return pages;
  return pages +
         settings.most_drafting() * job.draft->model_config.cache_layout(cache.page_bytes()).least_pages(length);
}

void price_drafts(const Job& job, GenerationSettings& settings) {
  SpeculationSettings& speculation = settings.speculation;
  if (speculation.method == DraftMethod::none) return;
  StepCosts costs{.step = {0}, .draft = {0}, .wait = job.placement.target().is_gpu() ? kGpuWaitSeconds : 0};
  DryRun dry_run(job);
  dry_run.generation(settings, [&](Generator& generator) {
    while (std::ssize(costs.step) <= speculation.rows) {
      int64_t padded = 0;
      const double seconds = dry_run.seconds_of([&] { padded = generator.run_dummy_check(std::ssize(costs.step)); });
      costs.step.resize(padded + 1, seconds);
    }
    for (int64_t most = 1; std::ssize(costs.draft) <= settings.most_drafting(); most += ceil_div(most, 4)) {
      const double seconds =
          dry_run.seconds_of([&] { generator.run_dummy_drafts(std::min(most, settings.most_drafting())); });
      costs.draft.resize(most + 1, seconds / static_cast<double>(speculation.drafts));
    }
    int64_t tokens = 0;
    const double prefill = dry_run.seconds_of([&] { tokens = generator.run_dummy_draft_prompt(); });
    if (tokens > 0) costs.prefill = prefill / static_cast<double>(tokens);
    costs.page = dry_run.reading_seconds(generator.layout().page_bytes());
  });
  speculation.costs = std::move(costs);
}

}  // namespace onefit
