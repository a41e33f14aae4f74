#include "generate/scheduler.h"

#include <algorithm>

namespace onefit {
namespace {

/// Those of the first so many that the host has read.
std::span<const int32_t> known_tokens(const Sequence& sequence, int64_t positions) {
  return std::span(sequence.images().cache_keys(sequence.tokens()))
      .first(std::min(positions, std::ssize(sequence.tokens())));
}

/// The last position is always computed, for its logits, and so is any that has yet to be scored.
std::span<const int32_t> reusable_tokens(const Sequence& sequence) {
  const bool scoring = sequence.furthest < sequence.positions_to_score();
  return known_tokens(sequence, scoring ? sequence.furthest : sequence.length() - 1);
}

int64_t adapter_of(const Sequence& sequence) { return sequence.adapter() != nullptr ? sequence.adapter()->id : 0; }

}  // namespace

Scheduler::~Scheduler() {
  for (Sequence* sequence : running_) release(*sequence);
}

void Scheduler::release(Sequence& sequence) {
  const std::span<const int32_t> tokens = known_tokens(sequence, sequence.computed);
  cache_.publish(sequence.held, tokens);
  if (std::ssize(tokens) == sequence.computed) cache_.publish_ending(sequence.held, tokens);
  cache_.release(sequence.held);
  slots_.release(std::exchange(sequence.slot, kNoSlot));
  sequence.computed = 0;
}

int64_t Scheduler::reserve_drafts(Sequence& sequence, int64_t count) {
  return cache_.reserve_drafts(sequence.held, sequence.computed, count);
}

void Scheduler::accept_draft(Sequence& sequence) {
  sequence.drafts.erase(sequence.drafts.begin());
  sequence.furthest = std::max(sequence.furthest, ++sequence.computed);
  cache_.accept_draft(sequence.held);
}

void Scheduler::discard_drafts(Sequence& sequence) {
  sequence.drafts.clear();
  cache_.discard_drafts(sequence.held);
}

void Scheduler::remove(Sequence& sequence) {
  if (std::erase(running_, &sequence) == 0) std::erase(waiting_, &sequence);
  release(sequence);
}

bool Scheduler::extend(Sequence& sequence) {
  return cache_.extend(sequence.held, sequence.length()) ||
         (slots_.reclaim_pages() && cache_.extend(sequence.held, sequence.length()));
}

/// False if the sequence itself had to go.
bool Scheduler::make_room(Sequence& sequence) {
  const int64_t least = sequence.images().end_after(sequence.computed);
  while (!extend(sequence) || (least > sequence.computed + 1 && cache_.stretch(sequence.held, least) < least)) {
    ++preemptions_;
    Sequence* youngest = running_.back();
    running_.pop_back();
    release(*youngest);
    waiting_.push_front(youngest);
    if (youngest == &sequence) return false;
  }
  return true;
}

bool Scheduler::must_wait(const Sequence& sequence) const {
  return (sequence.adapter() != nullptr && !slots_.has_slot_for(*sequence.adapter())) ||
         cache_.is_worth_waiting(adapter_of(sequence), reusable_tokens(sequence));
}

bool Scheduler::admit(Sequence& sequence) {
  if (const Adapter* adapter = sequence.adapter()) {
    sequence.slot = slots_.hold(*adapter);
    if (sequence.slot == kNoSlot) return false;
  }
  const int64_t cached =
      cache_.reuse(sequence.held, adapter_of(sequence), reusable_tokens(sequence), sequence.common_tokens());
  if (!extend(sequence)) {
    release(sequence);
    return false;
  }
  if (sequence.index() == 0 && sequence.furthest == 0) sequence.result().cached_tokens = cached;
  sequence.computed = cached;
  running_.push_back(&sequence);
  return true;
}

/// False if it must go on waiting.
bool Scheduler::start(Step& step, Sequence& sequence) {
  if (!sequence.wants_more()) return true;
  try {
    if (admit(sequence)) {
      append(step, sequence, tokens_left_);
      return true;
    }
    require(!running_.empty(), "The device has no memory left for this adapter's modules_to_save.");
    return false;
  } catch (const Error& error) {
    sequence.fail(error.what());
    failed_.push_back(&sequence);
    return true;
  }
}

void Scheduler::append(Step& step, Sequence& sequence, int64_t most_tokens) {
  const int64_t wanted = cache_.stop_within(sequence.held, sequence.computed,
                                            std::min(sequence.length(), sequence.computed + most_tokens));
  const int64_t reach = cache_.stretch(sequence.held, wanted);
  lacks_pages_ = lacks_pages_ || reach < wanted;
  const int64_t end = sequence.images().end_before(reach);
  if (end <= sequence.computed) return;  // until a step has room for its next image
  const ScheduledChunk chunk{&sequence, sequence.computed, end, std::max(sequence.computed, sequence.furthest)};
  step.push_back(chunk);
  tokens_left_ -= chunk.size();
  sequence.computed = chunk.end;
  sequence.furthest = std::max(sequence.furthest, chunk.end);
  // A prompt's keys are stored before any attention runs, so this very step can share them. A decoding row's key is
  // stored by the attention kernel itself, so only later steps can.
  cache_.publish(sequence.held, known_tokens(sequence, chunk.decodes() ? chunk.begin : chunk.end));
  cache_.promise(sequence.held, chunk.end);
}

Step Scheduler::next() {
  std::erase_if(running_, [this](Sequence* sequence) {
    if (!sequence->wants_more()) release(*sequence);
    return !sequence->wants_more();
  });
  cache_.begin_step();
  for (Sequence* sequence : running_) cache_.advance(sequence->held, known_tokens(*sequence, sequence->computed));
  const size_t before = running_.size();
  for (size_t at = 0; at < running_.size() && make_room(*running_[at]);) ++at;
  for (Sequence* sequence : running_) cache_.snapshot(sequence->held, sequence->computed);

  Step step;
  tokens_left_ = settings_.tokens;
  lacks_pages_ = false;
  for (Sequence* sequence : running_) {
    const int64_t younger = running() - std::ssize(step) - 1;  // each gets at least one token
    append(step, *sequence, tokens_left_ - younger);
  }
  if (running_.size() < before) return step;

  constexpr int64_t kLookAhead = 1024;
  for (int64_t at = 0; at < std::min(waiting(), kLookAhead) && tokens_left_ > 0 && running() < settings_.sequences;) {
    if (lacks_pages_ || (at > 0 && overtakers_ >= settings_.sequences)) break;
    Sequence& sequence = *waiting_[at];
    if (must_wait(sequence)) {
      ++at;
      continue;
    }
    if (!start(step, sequence)) break;
    overtakers_ = at > 0 ? overtakers_ + 1 : 0;
    waiting_.erase(waiting_.begin() + at);
  }
  return step;
}

}  // namespace onefit
