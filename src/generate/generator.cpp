#include "generate/generator.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace onefit {

Generator::Generator(Device& device, const Model& model, const GenerationSettings& settings,
                     const Vocabulary& vocabulary)
    : device_(device),
      settings_(settings),
      vocabulary_(vocabulary),
      layout_(model.config().cache_layout()),
      scope_(device.arena()),
      pages_(layout_.pool_at(device.arena().open_tail(settings.cache_offset), settings.pages)),
      runner_(device, model, settings, vocabulary, layout_, pages_),
      pool_(settings.pages, [this](int64_t pages) { return commit(pages); }),
      cache_(pool_, layout_, settings.prefix_caching),
      slots_(device, model, pool_, pages_) {
  pool_.grow_to(
      std::clamp<int64_t>((device.committed() - settings.cache_offset) / layout_.page_bytes(), 0, settings.pages));
}

Generator::~Generator() { device_.arena().close_tail(); }

bool Generator::commit(int64_t pages) {
  if (!device_.commit(settings_.cache_offset + pages * layout_.page_bytes())) return false;
  device_.arena().resize_tail(pages * layout_.page_bytes());
  return true;
}

std::unique_ptr<Batcher> Generator::make_batcher(Distribution reported) {
  return std::make_unique<Batcher>(runner_, cache_, slots_, settings_, reported);
}

/// One step with chunks of these sizes, whose sequences have `cached` tokens in common.
void Generator::run_dummy_step(const std::vector<int64_t>& chunks, int64_t cached) {
  SamplingParams params;
  params.top_p = 0.5;
  params.logit_bias = {{0, 1}};
  params.logprobs = params.prompt_logprobs = static_cast<int>(settings_.top_tokens);
  std::vector<Result> results(chunks.size(), {std::vector<Completion>(1), {}});
  std::deque<Request> requests;
  std::deque<Sequence> sequences;
  Step step;
  for (int64_t i = 0; i < std::ssize(chunks); ++i) {
    const int64_t size = cached + chunks[i];
    requests.push_back({Tokens(size), params});
    Sequence& sequence = sequences.emplace_back(i, requests.back(), results[i], 0, vocabulary_, settings_.length, 0);
    for (const PageGroup& group : layout_.groups()) {
      const int64_t first = group.first_visible(cached / kPageTokens);
      sequence.held.kv.push_back({first, PageTable((pages_for(size) - first) * group.width)});
    }
    sequence.held.state.resize(layout_.state_pages());
    step.push_back({&sequence, cached, size, cached});
  }
  runner_.launch(std::move(step), {vocabulary_.size}, slots_.model_of(kNoSlot));
}

/// That many tokens, shared evenly among as few prompts as can hold them, beside `decoding` rows.
void Generator::run_dummy_prompts(int64_t tokens, int64_t decoding) {
  std::vector<int64_t> chunks(decoding, 1);
  const int64_t count = ceil_div(tokens, settings_.length);
  for (int64_t i = 0; i < count; ++i) chunks.push_back((tokens + i) / count);
  run_dummy_step(chunks);
}

/// Such steps need decoding's workspace on top of activations that a step of few rows fuses away.
void Generator::run_dummy_mixed() {
  const int64_t most = std::min(settings_.sequences - 1, settings_.tokens - 2);
  if (most < 1) return;
  for (const int64_t rows : {int64_t{1}, most})
    run_dummy_prompts(std::min(settings_.tokens - rows, (settings_.sequences - rows) * settings_.length), rows);
}

/// With a shared prefix too, if so many rows can have one that pays.
void Generator::run_dummy_decoding(int64_t rows) {
  const std::vector<int64_t> chunks(rows, 1);
  run_dummy_step(chunks);
  if ((rows - 1) * ((settings_.length - 1) / kPageTokens) < runner_.least_shared()) return;
  run_dummy_step(chunks, ceil_div(runner_.least_shared(), rows - 1) * kPageTokens);
}

void Generator::run_dummy() {
  // Ops may take another path for few rows than for many.
  for (const int64_t tokens : {std::min<int64_t>(2, settings_.tokens), settings_.tokens}) run_dummy_prompts(tokens);
  for (const int64_t rows : {int64_t{1}, settings_.sequences}) run_dummy_decoding(rows);
  run_dummy_mixed();
}

void Generator::warm_up() {
  for (int64_t tokens = settings_.tokens; tokens > 1; tokens /= 2) run_dummy_prompts(tokens);
  run_dummy_mixed();
  for (int64_t rows = 1; rows <= settings_.sequences; rows = runner_.padded_rows(rows) + 1)
    run_dummy_decoding(runner_.padded_rows(rows));
}

}  // namespace onefit
