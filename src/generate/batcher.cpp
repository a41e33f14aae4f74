#include "generate/batcher.h"

#include <algorithm>
#include <utility>

namespace onefit {
namespace {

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

}  // namespace

Batcher::Batcher(Runner& runner, PrefixCache& cache, SlotTable& slots, const GenerationSettings& settings,
                 Distribution reported, Drafter* drafter)
    : runner_(runner), cache_(cache), slots_(slots), reported_(reported), scheduler_(cache, slots, settings) {
  if (drafter != nullptr) speculator_.emplace(*drafter, scheduler_, settings.speculation);
}

void Batcher::add(Sequence& sequence) {
  scheduler_.add(sequence);
  if (speculator_) speculator_->drafter().add(sequence);
}

void Batcher::remove(Sequence& sequence) {
  scheduler_.remove(sequence);
  if (speculator_) speculator_->drafter().remove(sequence);
  if (!running_) return;
  for (std::vector<LogitPosition>* positions : {&running_->sampled, &running_->scored}) {
    for (LogitPosition& position : *positions) {
      if (position.sequence == &sequence) position.sequence = nullptr;
    }
  }
}

void Batcher::drain(const Listener& listener) {
  if (!running_) return;
  StepInFlight step = std::move(*running_);
  running_.reset();
  const Scores prompt_scores(step.prompt_scores);
  for (size_t row = 0; row < step.scored.size(); ++row) {
    const auto [sequence, position] = step.scored[row];
    if (sequence == nullptr) continue;
    sequence->result().prompt_logprobs.push_back(
        prompt_scores.of(row, sequence->tokens()[position + 1], sequence->params().prompt_logprobs));
  }
  if (!step.tokens) return;
  const Tokens tokens = step.tokens.get();
  const Scores scores(step.sampled_scores);
  for (size_t row = 0; row < tokens.size(); ++row) {
    Sequence* sequence = step.sampled[row].sequence;
    if (sequence == nullptr || sequence->finished()) continue;  // it ended while this step was already queued
    step.choices.report(row, *sequence);
    sequence->accept(tokens[row], scores.of(row, tokens[row], sequence->params().logprobs));
    listener(*sequence);
  }
}

/// Each token is the model's own sample. A draft only decides whether the row after it was computed on the right one.
void Batcher::check_drafts(StepInFlight& step, std::vector<Sequence*>& open, const Listener& listener) {
  const Tokens tokens = step.tokens.get();
  const Scores scores(step.sampled_scores);
  for (Sequence* sequence : std::exchange(open, {})) {
    for (bool goes_on = true; goes_on;) {
      const int32_t row = sequence->sampled_row();
      step.choices.report(row, *sequence);
      sequence->accept(tokens[row], scores.of(row, tokens[row], sequence->params().logprobs));
      goes_on = speculator_->check(*sequence);
      listener(*sequence);
      if (goes_on) sequence->await_sample(row + 1);
      if (goes_on && sequence->is_steered()) {
        open.push_back(sequence);
        break;
      }
    }
  }
}

/// A pass for each model. Each overwrites the samples of the one before, so the host reads them in between.
void Batcher::run_apart(Step step, const Listener& listener) {
  drain(listener);
  while (!step.empty()) {
    const Model& model = slots_.model_of(step.back().sequence->slot);
    const auto own = std::ranges::stable_partition(
        step, [&](const ScheduledChunk& chunk) { return &slots_.model_of(chunk.sequence->slot) != &model; });
    if (std::ranges::any_of(own, [](const ScheduledChunk& chunk) { return chunk.rows() > chunk.size(); })) {
      runner_.launch(
          {own.begin(), own.end()}, reported_, model, {},
          [&](StepInFlight& sampled, std::vector<Sequence*>& open) { check_drafts(sampled, open, listener); });
    } else {
      running_ = runner_.launch({own.begin(), own.end()}, reported_, model);
    }
    step.erase(own.begin(), own.end());
    drain(listener);
  }
}

void Batcher::step(const Listener& listener) {
  if (running_ && speculator_ && speculator_->would_draft()) drain(listener);
  Step step = scheduler_.next();
  for (const Sequence* failed : scheduler_.take_failed()) listener(*failed);
  if (!running_ && speculator_ && speculator_->add_drafts(step)) return run_apart(std::move(step), listener);
  const Model& base = slots_.model_of(kNoSlot);
  const auto is_on_base = [&](const ScheduledChunk& chunk) { return &slots_.model_of(chunk.sequence->slot) == &base; };
  if (step.empty() || !std::ranges::all_of(step, is_on_base)) return run_apart(std::move(step), listener);

  running_ = runner_.launch(std::move(step), reported_, base, [&] { drain(listener); });
}

}  // namespace onefit
