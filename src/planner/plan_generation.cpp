#include <algorithm>

#include "generate/image_encoder.h"
#include "planner/planner.h"
#include "planner/speculation.h"

namespace onefit {
namespace {

using GenerationChoice = Choice<GenerationSettings>;

struct StepSize {
  int64_t sequences;
  int64_t tokens;
};

// Beyond these, steps get no faster for each token.
constexpr StepSize kOnGpu{256, 8192};
constexpr StepSize kOnCpu{32, 512};

/// When memory is short, larger steps get at most this part of what is spare; KV pages get the rest.
constexpr int64_t kStepShare = 4;

/// For a trainer's `llm`. Each further batch size costs a GPU time at the start.
constexpr int64_t kIncidentalSequences = 64;

/// With which one sequence can run in steps of the full size.
int64_t least_pages(const CacheLayout& cache, const GenerationSettings& settings) {
  return cache.least_pages(settings.length, settings.tokens);
}

int64_t wanted_pages(const CacheLayout& cache, const GenerationWorkload& workload, const GenerationSettings& settings) {
  const int64_t prompts = ceil_div(settings.sequences, workload.group);
  const int64_t shared = settings.prefix_caching ? std::max<int64_t>(0, workload.shared_prompt - 1) / kPageTokens : 0;
  // A shorter prompt may end later in its page, and so leave each sequence one more of its own.
  const int64_t own = pages_for(std::min(settings.length, workload.typical_length)) - shared + (shared > 0 ? 1 : 0);
  const int64_t snapshots = settings.prefix_caching ? prompts : 0;
  int64_t batch = (settings.sequences + snapshots) * cache.state_pages();
  for (const PageGroup& group : cache.groups()) {
    int64_t blocks = prompts * shared + settings.sequences * own;
    if (group.window > 0) {
      const int64_t window = group.most_blocks(settings.length);
      const int64_t held =
          std::min(settings.sequences * window, prompts * std::min(shared, window) + settings.sequences * own);
      blocks = std::min(blocks, held + pages_for(settings.tokens));
    }
    batch += group.width * blocks;
  }
  return std::max(least_pages(cache, settings), batch) + workload.spare_pages;
}

class GenerationSearch {
 public:
  GenerationSearch(const Job& job, const GenerationWorkload& workload, DryRun& dry_run)
      : job_(job), workload_(workload), dry_run_(dry_run), cache_(job.model_config.cache_layout()) {}

  GenerationChoice least() { return with_pages(measure(sizes().back(), workload_.least_length), 0); }

  GenerationChoice best(int64_t room) {
    const std::vector<StepSize> ladder = sizes();
    const int64_t length = choose_length(ladder.back(), room);
    const GenerationChoice smallest = measure(ladder.back(), length);
    const int64_t least_stack = smallest.footprint.bytes;
    for (const StepSize& size : ladder) {
      const GenerationChoice candidate = measure(size, length);
      const int64_t stack = candidate.footprint.bytes;
      const int64_t pages = (room - stack) / cache_.page_bytes();
      const bool affordable =
          pages >= least_pages(cache_, candidate.settings) && stack - least_stack <= (room - least_stack) / kStepShare;
      if (!affordable && pages < wanted_pages(cache_, workload_, candidate.settings)) continue;
      const GenerationChoice chosen = limit_sequences(candidate, pages);
      const int64_t wanted = wanted_pages(cache_, workload_, chosen.settings) +
                             drafting_pages(job_, chosen.settings, std::min(length, workload_.typical_length));
      return with_pages(chosen, std::min((room - chosen.footprint.bytes) / cache_.page_bytes(), wanted));
    }
    return with_pages(smallest, 0);
  }

 private:
  StepSize usual_size() const { return job_.placement.target().is_gpu() ? kOnGpu : kOnCpu; }

  /// From the largest step that is of use down to one sequence and one page of tokens.
  std::vector<StepSize> sizes() const {
    const EngineOptions& options = job_.options;
    const StepSize usual = usual_size();
    const int64_t of_use = workload_.lookahead * workload_.sequences.value_or(usual.sequences);
    const int64_t sequences = options.max_num_seqs.value_or(std::min(usual.sequences, of_use));
    const int64_t tokens = options.max_num_batched_tokens.value_or(std::max(usual.tokens, sequences));
    std::vector<StepSize> ladder{{std::min(sequences, tokens), tokens}};
    for (int64_t scale = tokens / 2; ladder.back().sequences > 1 || ladder.back().tokens > kPageTokens; scale /= 2) {
      ladder.push_back(
          {std::clamp<int64_t>(scale / 4, 1, sequences), std::max(scale, std::min<int64_t>(tokens, kPageTokens))});
    }
    return ladder;
  }

  int64_t choose_length(const StepSize& smallest, int64_t room) {
    const auto longest_within = [&](int64_t bytes) {
      return last_that_holds(workload_.least_length, workload_.most_length, [&](int64_t length) {
        return with_pages(measure(smallest, length), 0).footprint.bytes <= bytes;
      });
    };
    if (longest_within(room) == workload_.most_length) return workload_.most_length;
    return longest_within(room - (room - least().footprint.bytes) / kStepShare);
  }

  /// A sequence takes all its recurrent state when it starts. If states filled the pool, the first that grew would
  /// preempt another. So by default they leave the rest of the cache what it wants, or else half of the pages.
  GenerationChoice limit_sequences(const GenerationChoice& candidate, int64_t pages) {
    const GenerationSettings& settings = candidate.settings;
    const int64_t wanted = wanted_pages(cache_, workload_, settings);
    if (job_.options.max_num_seqs || cache_.state_pages() == 0 || pages >= wanted) return candidate;
    const int64_t most =
        std::max<int64_t>({1, pages / (2 * cache_.state_pages()), settings.sequences * pages / wanted});
    if (most >= settings.sequences) return candidate;
    const GenerationChoice fewer = measure({most, settings.tokens}, settings.length);
    return fewer.footprint.bytes <= candidate.footprint.bytes ? fewer : candidate;
  }

  /// With no pages yet.
  GenerationChoice measure(const StepSize& size, int64_t length) {
    GenerationSettings settings{.length = length,
                                .sequences = size.sequences,
                                .tokens = std::min(size.tokens, size.sequences * length),
                                .top_tokens = std::min<int64_t>(job_.options.max_logprobs, job_.vocabulary.size),
                                .prefix_caching = job_.options.enable_prefix_caching};
    make_room_for_images(settings, job_.model_config.spec);
    settings.speculation = speculation_for(job_, settings, usual_size().sequences);
    return {settings, dry_run_.generation(settings)};
  }

  /// It gets those of one whole sequence in any case.
  GenerationChoice with_pages(GenerationChoice candidate, int64_t pages) const {
    auto& [settings, footprint] = candidate;
    settings.pages = std::max(pages, least_pages(cache_, settings));
    settings.cache_offset = footprint.bytes;
    footprint.bytes += footprint.parts["kv_cache"] = settings.pages * cache_.page_bytes();
    return candidate;
  }

  const Job& job_;
  const GenerationWorkload& workload_;
  DryRun& dry_run_;
  CacheLayout cache_;
};

}  // namespace

Choice<GenerationSettings> least_generation(const Job& job, DryRun& dry_run) {
  return GenerationSearch(job, job.workload.generation, dry_run).least();
}

Choice<GenerationSettings> choose_generation(const Job& job, DryRun& dry_run, int64_t room) {
  return GenerationSearch(job, job.workload.generation, dry_run).best(room);
}

Choice<GenerationSettings> choose_incidental_generation(const Job& job, DryRun& dry_run, int64_t room) {
  const int64_t most = job.options.max_model_len.value_or(job.model_config.spec.max_positions);
  const GenerationWorkload workload{.least_length = job.workload.generation.least_length,
                                    .most_length = most,
                                    .sequences = kIncidentalSequences,
                                    .typical_length = most};
  GenerationSearch search(job, workload, dry_run);
  return search.best(std::max(room, search.least().footprint.bytes));
}

int64_t rollout_waves(const Job& job, const GenerationSettings& settings) {
  const GenerationWorkload& workload = job.workload.generation;
  if (!workload.sequences) return 1;
  GenerationSettings all = settings;
  all.sequences = *workload.sequences;
  return std::max(ceil_div(all.sequences, settings.sequences),
                  ceil_div(wanted_pages(job.model_config.cache_layout(), workload, all), settings.pages));
}

}  // namespace onefit
