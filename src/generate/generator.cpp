#include "generate/generator.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace onefit {
namespace {

Tensor open_cache(Arena& arena, const Blueprint& blueprint, const GenerationSettings& settings) {
  const int64_t cols = page_bytes(blueprint) / size_of(blueprint.arithmetic);
  return {arena.open_tail(settings.cache_offset), blueprint.arithmetic, settings.pages, cols, cols};
}

/// `ScoresInFlight`, once they are here.
class Scores {
 public:
  explicit Scores(ScoresInFlight& coming) {
    if (coming.own) own_ = coming.own.get();
    if (coming.top) top_ = coming.top.get();
  }

  /// The row's own token and its `count` likeliest; nothing if there is no count.
  LogProbs of(size_t row, int32_t token, std::optional<int> count) const {
    if (!count) return {};
    LogProbs position{{token, own_[row].logprob, own_[row].rank}};
    const size_t first = row * (top_.size() / own_.size());
    for (int rank = 0; rank < *count; ++rank) {
      position.push_back({top_[first + rank].token, top_[first + rank].logprob, rank + 1});
    }
    return position;
  }

 private:
  std::vector<TokenScore> own_;
  std::vector<TopToken> top_;
};

/// Waits for the step and hands its results to the sequences.
std::vector<NewToken> collect(StepInFlight& step, const std::vector<Result>& results) {
  const Scores prompt_scores(step.prompt_scores);
  for (size_t row = 0; row < step.scored.size(); ++row) {
    const auto [sequence, position] = step.scored[row];
    sequence->result().prompt_logprobs.push_back(
        prompt_scores.of(row, sequence->tokens()[position + 1], sequence->params().prompt_logprobs));
  }
  if (!step.tokens) return {};
  const Tokens tokens = step.tokens.get();
  const Scores scores(step.drawn_scores);
  std::vector<NewToken> news;
  for (size_t row = 0; row < tokens.size(); ++row) {
    Sequence& sequence = *step.drawn[row].sequence;
    if (sequence.finished()) continue;  // it ended while this step was already queued
    sequence.accept(tokens[row], scores.of(row, tokens[row], sequence.params().logprobs));
    news.push_back({&sequence.result() - results.data(), sequence.index(), tokens[row], sequence.finished()});
  }
  return news;
}

}  // namespace

int64_t page_bytes(const Blueprint& blueprint) {
  int64_t elements = 0;
  for (const LayerSpec& layer : blueprint.spec.layers) elements += layer.heads.page_size();
  return elements * size_of(blueprint.arithmetic);
}

Generator::Generator(Device& device, const Model& model, const GenerationSettings& settings,
                     const Vocabulary& vocabulary)
    : device_(device),
      settings_(settings),
      vocabulary_(vocabulary),
      page_bytes_(page_bytes(model.blueprint())),
      scope_(device.arena()),
      runner_(device, model, settings, vocabulary, open_cache(device.arena(), model.blueprint(), settings)),
      pool_(settings.pages, [this](int64_t pages) { return commit(pages); }) {
  pool_.grow_to(std::clamp<int64_t>((device.committed() - settings.cache_offset) / page_bytes_, 0, settings.pages));
}

Generator::~Generator() { device_.arena().close_tail(); }

bool Generator::commit(int64_t pages) {
  if (!device_.commit(settings_.cache_offset + pages * page_bytes_)) return false;
  device_.arena().resize_tail(pages * page_bytes_);
  return true;
}

std::vector<Result> Generator::generate(const std::vector<Request>& requests, uint64_t key, Distribution reported,
                                        const TokenListener& listener) {
  std::vector<Result> results(requests.size());
  std::deque<Sequence> sequences;
  Scheduler scheduler(pool_, settings_);
  for (size_t i = 0; i < requests.size(); ++i) {
    const SamplingParams& params = requests[i].params;
    const uint64_t own_key = params.seed ? derive_key(*params.seed, Stream::requests) : derive_key(key, i);
    results[i].completions.resize(params.n);
    for (int index = 0; index < params.n; ++index) {
      scheduler.add(sequences.emplace_back(requests[i], results[i], index, vocabulary_, settings_.length, own_key));
    }
  }

  std::optional<StepInFlight> running;
  const auto finish_running = [&] {
    if (!running) return;
    const std::vector<NewToken> news = collect(*running, results);
    running.reset();
    if (listener) listener(news);
  };
  // A step is queued before the tokens of the one before are read, so that the device never waits for the host.
  for (Step step = scheduler.next(); !step.empty(); step = scheduler.next()) {
    StepInFlight queued = runner_.launch(std::move(step), reported);
    finish_running();
    running = std::move(queued);
    if (std::ranges::any_of(running->drawn, &Sequence::is_penalised, &Spot::sequence)) finish_running();
  }
  finish_running();
  return results;
}

/// One step of that many tokens, shared evenly among `count` new sequences.
void Generator::run_made_up(int64_t count, int64_t tokens) {
  SamplingParams params;
  params.top_p = 0.5;
  params.logit_bias = {{0, 1}};
  params.logprobs = params.prompt_logprobs = static_cast<int>(settings_.top_tokens);
  std::vector<Result> results(count, {std::vector<Completion>(1), {}});
  std::deque<Request> requests;
  std::deque<Sequence> sequences;
  Step step;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = (tokens + i) / count;
    requests.push_back({Tokens(size), params});
    Sequence& sequence = sequences.emplace_back(requests.back(), results[i], 0, vocabulary_, settings_.length, 0);
    sequence.held.pages.resize(pages_for(size));
    step.push_back({&sequence, 0, size});
  }
  runner_.launch(std::move(step), {vocabulary_.size});
}

void Generator::rehearse_prompts(int64_t tokens) { run_made_up(ceil_div(tokens, settings_.length), tokens); }

void Generator::rehearse() {
  // Ops may take another path for few rows than for many.
  for (const int64_t tokens : {std::min<int64_t>(2, settings_.tokens), settings_.tokens}) rehearse_prompts(tokens);
  for (const int64_t rows : {int64_t{1}, settings_.sequences}) run_made_up(rows, rows);
}

void Generator::warm_up() {
  for (int64_t tokens = settings_.tokens; tokens > 1; tokens /= 2) rehearse_prompts(tokens);
  for (int64_t rows = 1; rows <= settings_.sequences; rows = runner_.padded_rows(rows) + 1) run_made_up(rows, rows);
}

}  // namespace onefit
