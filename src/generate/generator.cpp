#include "generate/generator.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "generate/speculative/draft_model.h"
#include "generate/speculative/mtp.h"
#include "generate/speculative/ngram.h"
#include "ops/gemm.h"

namespace onefit {
namespace {

/// The rows at which a kind of step may need most memory. Ops take another path for few rows than for many, and a fused
/// linear module's workspace grows with them.
std::set<int64_t> peak_sizes(int64_t least, int64_t most) {
  return {std::min(least, most), std::min(kFusedQuantizedRows, most), most};
}

}  // namespace

Generator::Generator(Device& device, const Model& model, const GenerationSettings& settings,
                     const Vocabulary& vocabulary, const Model* draft, Generator* owner)
    : device_(device),
      settings_(settings),
      vocabulary_(vocabulary),
      layout_(model.config().cache_layout(owner != nullptr ? owner->layout_.page_bytes() : 0)),
      scope_(device.arena()),
      pages_(layout_.pool_at(owner != nullptr ? owner->pages_.data : device.arena().open_tail(settings.cache_offset),
                             settings.pages)),
      runner_(device, model, settings, vocabulary, layout_, pages_),
      own_pool_(settings.pages, [this](int64_t pages) { return commit(pages); }),
      pool_(owner != nullptr ? owner->pool_ : own_pool_),
      cache_(pool_, layout_, settings.prefix_caching, settings.is_of_draft_model()),
      slots_(device, model, pool_, pages_),
      drafter_(make_drafter(model, draft)) {
  if (owner != nullptr) return;
  pool_.grow_to(
      std::clamp<int64_t>((device.committed() - settings.cache_offset) / layout_.page_bytes(), 0, settings.pages));
}

Generator::~Generator() {
  if (&pool_ == &own_pool_) device_.arena().close_tail();
}

std::unique_ptr<Drafter> Generator::make_drafter(const Model& model, const Model* draft) {
  switch (settings_.speculation.method) {
    case DraftMethod::ngram:
      return std::make_unique<NgramDrafter>(settings_.speculation);
    case DraftMethod::mtp:
      return std::make_unique<MtpDrafter>(runner_, model, *draft, settings_, vocabulary_, layout_);
    case DraftMethod::draft_model:
      draft_settings_ = draft_model_settings(settings_, draft->spec());
      draft_vocabulary_ = {.size = draft->spec().vocabulary, .sampled = vocabulary_.sampled};
      draft_generator_ =
          std::make_unique<Generator>(device_, *draft, draft_settings_, draft_vocabulary_, nullptr, this);
      return std::make_unique<DraftModelDrafter>(*draft_generator_);
    case DraftMethod::none:
      break;
  }
  return nullptr;
}

bool Generator::commit(int64_t pages) {
  if (!device_.commit(settings_.cache_offset + pages * layout_.page_bytes())) return false;
  device_.arena().resize_tail(pages * layout_.page_bytes());
  return true;
}

std::unique_ptr<Batcher> Generator::make_batcher(Distribution reported) {
  return std::make_unique<Batcher>(runner_, cache_, slots_, settings_, reported, drafter_.get());
}

struct Generator::DummyStep {
  std::vector<Result> results;
  std::deque<Request> requests{};
  std::deque<Sequence> sequences{};
  Step step{};
};

/// With chunks of these sizes, whose sequences have `cached` tokens in common, and so many `drafts` in all.
Generator::DummyStep Generator::make_dummy_step(const std::vector<int64_t>& chunks, int64_t cached, int64_t drafts,
                                                bool is_plain) const {
  SamplingParams params;
  if (!is_plain) {
    params.top_p = 0.5;
    params.logit_bias = {{0, 1}};
    params.logprobs = params.prompt_logprobs = static_cast<int>(settings_.top_tokens);
  }
  DummyStep dummy{std::vector<Result>(chunks.size(), {std::vector<Completion>(1), {}})};
  auto& [results, requests, sequences, step] = dummy;
  for (int64_t i = 0; i < std::ssize(chunks); ++i) {
    const int64_t size = cached + chunks[i];
    requests.push_back({Tokens(size), params});
    Sequence& sequence = sequences.emplace_back(i, requests.back(), results[i], 0, vocabulary_, settings_.length, 0);
    sequence.drafts.resize((drafts + i) / std::ssize(chunks));
    const int64_t blocks = pages_for(size + std::ssize(sequence.drafts));
    for (const PageGroup& group : layout_.groups()) {
      const int64_t first = group.first_visible(cached / kPageTokens);
      sequence.held.kv.push_back({first, PageTable((blocks - first) * group.width)});
    }
    sequence.held.state.resize(layout_.state_pages());
    sequence.held.draft_states.resize(sequence.drafts.size() * layout_.state_pages());
    step.push_back({&sequence, cached, size, cached});
  }
  return dummy;
}

void Generator::run_dummy_step(const std::vector<int64_t>& chunks, int64_t cached, int64_t drafts) {
  runner_.launch(make_dummy_step(chunks, cached, drafts).step, {vocabulary_.size}, slots_.model_of(kNoSlot));
}

void Generator::run_plain_step(const std::vector<int64_t>& chunks) {
  runner_.launch(make_dummy_step(chunks, 0, 0, true).step, {vocabulary_.size}, slots_.model_of(kNoSlot));
}

int64_t Generator::run_dummy_check(int64_t rows) {
  const int64_t sequences = ceil_div(rows, 1 + settings_.speculation.drafts);
  run_dummy_step(std::vector<int64_t>(sequences, 1), 0, rows - sequences);
  return runner_.padded_rows(rows, true);
}

void Generator::run_dummy_drafts(int64_t sequences) {
  const int64_t drafts = settings_.speculation.drafts;
  const std::vector<int64_t> chunks(sequences, 1);
  for (int64_t depth = 0; draft_generator_ && depth < drafts; ++depth) draft_generator_->run_dummy_step(chunks);
  if (settings_.speculation.method != DraftMethod::mtp) return;
  DummyStep dummy = make_dummy_step(chunks, 0, sequences * drafts);
  std::vector<DraftRequest> requests;
  for (Sequence& sequence : dummy.sequences) {
    sequence.drafts.clear();
    sequence.await_sample(0);
    sequence.accept(0, {});
    requests.push_back({&sequence, drafts});
  }
  drafter_->propose(std::move(requests));
}

int64_t Generator::run_dummy_draft_prompt() {
  constexpr int64_t kUsualPrompt = 512;
  if (!draft_generator_) return 0;
  const int64_t tokens = std::min({kUsualPrompt, draft_settings_.tokens, draft_settings_.length});
  draft_generator_->run_plain_step({tokens});
  return tokens;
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
void Generator::run_dummy_decoding(int64_t rows, bool has_drafts) {
  const int64_t each = 1 + (has_drafts ? settings_.speculation.drafts : 0);
  const std::vector<int64_t> chunks(ceil_div(rows, each), 1);
  const int64_t drafts = rows - std::ssize(chunks);
  run_dummy_step(chunks, 0, drafts);
  if ((rows - 1) * ((settings_.length - each) / kPageTokens) < runner_.least_shared()) return;
  run_dummy_step(chunks, ceil_div(runner_.least_shared(), rows - 1) * kPageTokens, drafts);
}

void Generator::run_dummy() {
  for (const int64_t tokens : peak_sizes(2, settings_.tokens)) run_dummy_prompts(tokens);
  for (const int64_t rows : peak_sizes(1, settings_.sequences)) run_dummy_decoding(rows);
  run_dummy_mixed();
  if (ImageEncoder* images = runner_.images()) images->run_dummy(1);
  if (!drafter_) return;
  for (const int64_t rows : peak_sizes(2, settings_.speculation.rows)) run_dummy_decoding(rows, true);
  run_dummy_drafts(settings_.most_drafting());
  if (draft_generator_) draft_generator_->run_dummy();
}

void Generator::warm_up() {
  if (ImageEncoder* images = runner_.images()) {
    for (int64_t tokens = settings_.tokens; tokens > 0; tokens /= 2) images->run_dummy(tokens);
  }
  for (int64_t tokens = settings_.tokens; tokens > 1; tokens /= 2) run_dummy_prompts(tokens);
  run_dummy_mixed();
  for (int64_t rows = 1; rows <= settings_.sequences; rows = runner_.padded_rows(rows) + 1)
    run_dummy_decoding(runner_.padded_rows(rows));
  for (int64_t rows = 2; rows <= settings_.speculation.rows; rows = runner_.padded_rows(rows, true) + 1)
    run_dummy_decoding(runner_.padded_rows(rows, true), true);
  if (draft_generator_) return draft_generator_->warm_up();
  for (int64_t sequences = settings_.most_drafting(); sequences > 0; sequences /= 2) run_dummy_drafts(sequences);
}

}  // namespace onefit
