#include "generate/runner.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "generate/shared_prefixes.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// The most top tokens that any of the positions asks for; -1 if none asks for log-probabilities at all.
int64_t most_asked(const std::vector<LogitPosition>& positions, std::optional<int> SamplingParams::*field) {
  int most = -1;
  for (const LogitPosition& position : positions)
    most = std::max(most, (position.sequence->params().*field).value_or(-1));
  return most;
}

/// The most entries that the page tables of a step have together.
int64_t most_entries(const CacheLayout& cache, const GenerationSettings& settings) {
  int64_t entries = 0;
  for (const PageGroup& group : cache.groups()) {
    const int64_t windows = settings.sequences * group.most_blocks(settings.length, 1) + pages_for(settings.tokens);
    entries += group.width * std::min(windows, settings.sequences * pages_for(settings.length));
  }
  return entries;
}

}  // namespace

Runner::Runner(Device& device, const Model& model, const GenerationSettings& settings, const Vocabulary& vocabulary,
               const CacheLayout& cache_layout, const Tensor& pool)
    : device_(device),
      model_(model),
      settings_(settings),
      vocabulary_(vocabulary),
      cache_layout_(cache_layout),
      least_shared_(device.target().is_gpu() && settings.prefix_caching ? least_shared_pages(cache_layout)
                                                                        : std::numeric_limits<int64_t>::max()),
      pool_(pool) {
  Arena& arena = device.arena();
  edits_ = arena.take(Purpose::logits, DType::i32, settings.tokens, kWords<LogitEdit>);
  logits_ = arena.take(Purpose::logits, model.config().compute_dtype, settings.logit_rows(), logit_cols(model));
  samples_ = arena.take(Purpose::logits, DType::i32, settings.rows(), 1);
  scores_ = arena.take(Purpose::logits, DType::i32, settings.tokens, kWords<TokenScore>);
  top_ = arena.take(Purpose::logits, DType::i32, settings.tokens, settings.top_tokens * kWords<TopToken>);
  if (const MixtureSpec& mixture = model.spec().mixture; mixture.layers > 0)
    choices_ = arena.take(Purpose::activations, DType::i32, mixture.layers * settings.tokens, mixture.top_k);
  if (model.spec().vision) images_.emplace(model, settings);
}

void Runner::set_follower(const Tensor& hidden, Follower follower) {
  hidden_ = hidden;
  follower_ = std::move(follower);
}

/// A trainer has two sets of settings, of different lengths, and each has its own addresses. A draft model may
/// have the same length in both, so its owner's tells them apart.
int64_t Runner::graph_key(const StepLayout& layout) const {
  const int64_t set = settings_.is_of_draft_model() ? settings_.owner_length : settings_.length;
  return set << 32 | std::ssize(layout.tokens) << 3 | (settings_.is_of_draft_model() ? 4 : 0) |
         (layout.has_drafts ? 2 : 0) | (layout.shared.empty() ? 0 : 1);
}

int64_t Runner::padded_rows(int64_t rows, bool has_drafts) const {
  if (!device_.target().is_gpu()) return rows;
  // 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ...
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
  return std::min(has_drafts ? settings_.speculation.rows : settings_.sequences,
                  rows <= 16 ? power : round_up(rows, power / 4));
}

/// The page tables' entries are the last that a CUDA graph reads, since only they vary in number.
CacheAccess Runner::stage_cache(const StepLayout& layout, StagingBuffer& staging) const {
  const int64_t sequences = settings_.rows();
  const auto add_states = [&](const PageTable& read, const PageTable& write) {
    const int64_t pages = cache_layout_.state_pages();
    if (pages == 0) return StateTables{};
    const auto add = [&](const PageTable& table) {
      return staging.add(table, sequences * pages).view(0, std::ssize(table) / pages, pages);
    };
    return StateTables{add(read), add(write)};
  };

  CacheAccess cache{
      .layout = &cache_layout_, .pool = pool_, .max_length = settings_.length, .has_drafts = layout.has_drafts};
  const Tensor shared = staging.add(layout.shared, sequences);
  cache.tables.reserve(layout.tables.size());
  for (const StepLayout::Table& table : layout.tables) {
    KvAccess& access = cache.tables.emplace_back();
    access.slots = staging.add(table.slots, settings_.tokens);
    access.decode_starts = staging.add(table.decode_starts, sequences);
    access.prefill_starts = staging.add(table.prefill_starts, sequences);
    if (shared.rows > 0 && std::ssize(cache.tables) <= cache_layout_.groups().front().width) access.shared = shared;
  }
  cache.decode_states = add_states(layout.decode_reads, layout.decode_writes);
  cache.prefill_states = add_states(layout.prefill_reads, layout.prefill_writes);
  const Tensor pages = staging.add(layout.pages, most_entries(cache_layout_, settings_));
  for (KvAccess& access : cache.tables) access.pages = pages;
  return cache;
}

Runner::Staged Runner::stage(const StepLayout& layout, bool is_graph) {
  const int64_t tokens = settings_.tokens;
  const int64_t sequences = settings_.rows();
  const bool has_slots = model_.config().slots.count > 0;
  StagingBuffer staging(device_);

  // What a CUDA graph reads comes first, where its place depends on the graph's key alone.
  Staged staged;
  Batch& batch = staged.batch;
  batch.capacity = tokens;
  batch.tokens = staging.add(layout.tokens, tokens);
  batch.positions = staging.add(layout.positions, tokens);
  if (images_) images_->stage(layout.images, staging, batch);
  staged.sources = staging.add(layout.sources, sequences);
  if (has_slots) batch.adapters = staging.add(layout.adapters, tokens);
  batch.cache = stage_cache(layout, staging);
  if (hidden_) batch.final_hidden = hidden_.head(batch.tokens.rows);
  batch.routing.choices = choices_.head(model_.spec().mixture.layers * batch.tokens.rows);

  batch.sequences = {staging.add(layout.query_starts, sequences + 1), {}, settings_.attention()};
  const Tensor wanted = staging.add(layout.wanted, tokens);
  const Tensor wanted_adapters = has_slots ? staging.add(layout.wanted_adapters, tokens) : Tensor{};
  if (!is_graph) {
    batch.wanted = wanted;
    batch.wanted_adapters = wanted_adapters;
  }
  if (model_.first_stateless_layer() < std::ssize(model_.spec().layers)) {
    const bool skips_rows = !is_graph && !layout.only_decodes() && layout.scored.empty();
    const Tensor starts = staging.add(skips_rows ? layout.wanted_starts() : std::vector<int32_t>(),
                                      sequences * std::ssize(layout.tables));
    batch.wanted_positions = staging.add(skips_rows ? layout.wanted_positions() : std::vector<int32_t>(), sequences);
    if (skips_rows) batch.wanted_starts = starts;
  }
  staged.targets = staging.add(layout.targets, tokens);
  staged.samplers = staging.add(layout.samplers, sequences);
  staging.send();
  return staged;
}

StepInFlight Runner::launch(Step step, Distribution reported, const Model& model,
                            const std::function<void()>& accept_last, const DraftCheck& check) {
  StepLayout layout(std::move(step), cache_layout_, least_shared_);
  const int64_t samples = std::ssize(layout.sampled);
  const bool is_graph = layout.only_decodes() && &model == &model_;
  if (is_graph) layout.pad(padded_rows(samples, layout.has_drafts));
  if (images_) images_->encode(layout.images, model);
  std::vector<Sequence*> open;
  for (int32_t row = 0; row < samples; ++row) {
    Sequence* sequence = layout.sampled[row].sequence;
    if (open.empty() || open.back() != sequence) open.emplace_back(sequence)->await_sample(row);
  }
  const Arena::Scope step_scope(device_.arena());
  const Staged staged = stage(layout, is_graph);
  const Batch& batch = staged.batch;

  StepInFlight launched;
  const auto run_model = [&] {
    const Arena::Scope scope(device_.arena());
    if (staged.sources.rows > 0)
      device_.run(GatherRows{batch.tokens.head(staged.sources.rows), samples_, staged.sources});
    const ForwardPass pass(model, batch, false);
    if (staged.targets.rows > 0) launched.prompt_scores = score_prompts(layout, pass, staged.targets);
    if (const int64_t rows = is_graph ? batch.tokens.rows : samples; rows > 0)
      compute_logits(pass, logits_.head(rows), 0);
  };
  is_graph ? device_.replay(graph_key(layout), run_model) : run_model();
  launched.choices = download_choices(layout, batch);
  if (accept_last) accept_last();
  while (!open.empty()) {
    sample(layout, open, staged.samplers, reported, launched);
    check ? check(launched, open) : open.clear();
  }
  if (follower_) follower_(layout, batch, samples_.head(samples));
  launched.sampled = std::move(layout.sampled);
  launched.scored = std::move(layout.scored);
  return launched;
}

ScoresInFlight Runner::score_prompts(const StepLayout& layout, const ForwardPass& pass, const Tensor& targets) {
  const int64_t top = most_asked(layout.scored, &SamplingParams::prompt_logprobs);
  for (int64_t first = 0; first < targets.rows; first += logits_.rows) {
    const int64_t rows = std::min(logits_.rows, targets.rows - first);
    compute_logits(pass, logits_.head(rows), std::ssize(layout.sampled) + first);
    score(logits_.head(rows), targets.row_range(first, rows), first, top, {vocabulary_.size});
  }
  return download_scores(targets.rows, top);
}

/// Samples from all rows. One that an earlier call has steered keeps its logits, and so its token.
void Runner::sample(const StepLayout& layout, const std::vector<Sequence*>& steered, const Tensor& samplers,
                    Distribution reported, StepInFlight& step) {
  const Tensor logits = logits_.head(samplers.rows);
  const Tensor tokens = samples_.head(samplers.rows);
  const int64_t top = most_asked(layout.sampled, &SamplingParams::logprobs);
  std::vector<LogitEdit> all_edits;
  std::vector<uint32_t> all_masks;
  for (Sequence* sequence : steered) sequence->steer(all_edits, all_masks);

  const Arena::Scope scope(device_.arena());
  const Tensor spare =
      device_.arena().take(Purpose::logits, logits.dtype, samples_.rows, logits.cols).head(logits.rows);
  const Tensor unedited = top >= 0 && !(all_edits.empty() && all_masks.empty()) ? spare : logits;
  if (unedited.data != logits.data) device_.run(Copy{unedited, logits});
  for (std::span rest(all_edits); !rest.empty();) {
    const Tensor edits = edits_.head(std::min(edits_.rows, std::ssize(rest)));
    device_.upload(edits, rest.first(edits.rows));
    device_.run(EditLogits{logits, edits});
    rest = rest.subspan(edits.rows);
  }
  const Tensor sampled = logits.col_range(0, vocabulary_.sampled);
  const Tensor masks =
      device_.arena().take(Purpose::logits, DType::i32, samples_.rows, MaskLogits::words(sampled.cols));
  if (!all_masks.empty()) {
    device_.upload(masks, all_masks);
    device_.run(MaskLogits{sampled, masks.head(std::ssize(all_masks) / masks.cols)});
  }

  const bool truncate = std::ranges::any_of(layout.samplers, [](const Sampler& each) { return each.truncates(); });
  device_.run(Sample{tokens, sampled, samplers, truncate});
  step.tokens = device_.download<int32_t>(tokens);
  if (top < 0) return;
  score(unedited, tokens, 0, top, reported);
  step.sampled_scores = download_scores(logits.rows, top);
}

void Runner::score(const Tensor& logits, const Tensor& targets, int64_t first_row, int64_t top,
                   Distribution distribution) {
  device_.run(ScoreLogits{scores_.row_range(first_row, logits.rows),
                          logits,
                          targets,
                          {},
                          distribution.vocabulary,
                          distribution.temperature});
  if (top == 0) return;
  const int64_t words = top * kWords<TopToken>;
  device_.run(TopLogits{top_.view(first_row * words, logits.rows, words), logits.col_range(0, vocabulary_.size)});
}

ChoicesInFlight Runner::download_choices(const StepLayout& layout, const Batch& batch) {
  const auto asks = [](const LogitPosition& position) { return position.sequence->params().routed_experts; };
  if (!choices_ || std::ranges::none_of(layout.sampled, asks)) return {};
  return {device_.download<int32_t>(batch.routing.choices),
          {layout.wanted.begin(), layout.wanted.begin() + std::ssize(layout.sampled)},
          batch.tokens.rows,
          choices_.cols};
}

void ChoicesInFlight::report(size_t sample, Sequence& sequence) {
  if (rows.empty() || !sequence.params().routed_experts) return;
  if (coming) all = coming.get();
  std::vector<int16_t>& own = sequence.completion().routed_experts.emplace_back();
  for (int64_t first = rows[sample] * top_k; first < std::ssize(all); first += step_rows * top_k)
    own.insert(own.end(), all.begin() + first, all.begin() + first + top_k);
}

ScoresInFlight Runner::download_scores(int64_t rows, int64_t top) {
  return {device_.download<TokenScore>(scores_.head(rows)),
          top > 0 ? device_.download<TopToken>(top_.view(0, rows, top * kWords<TopToken>)) : Download<TopToken>()};
}

}  // namespace onefit
