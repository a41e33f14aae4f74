#include "generate/dispatcher.h"

#include <algorithm>

namespace onefit {

Dispatcher::Dispatcher(std::deque<Generator>& generators, Distribution reported) {
  for (Generator& generator : generators) batchers_.push_back(generator.make_batcher(reported));
}

void Dispatcher::add(std::deque<Sequence>& completions) {
  const auto load = [](const auto& batcher) { return batcher->scheduler().running() + batcher->scheduler().waiting(); };
  Batcher* home = homes_[completions.front().request_id()] = std::ranges::min_element(batchers_, {}, load)->get();
  for (Sequence& sequence : completions) home->add(sequence);
}

void Dispatcher::remove(std::deque<Sequence>& completions) {
  Batcher* home = homes_.extract(completions.front().request_id()).mapped();
  for (Sequence& sequence : completions) home->remove(sequence);
}

bool Dispatcher::is_idle() const { return std::ranges::all_of(batchers_, &Batcher::is_idle); }

void Dispatcher::step(const Batcher::Listener& listener) {
  for (const auto& batcher : batchers_) {
    if (!batcher->is_idle()) batcher->step(listener);
  }
}

void Dispatcher::drain(const Batcher::Listener& listener) {
  for (const auto& batcher : batchers_) batcher->drain(listener);
}

template <class Count>
int64_t Dispatcher::total(const Count& count) const {
  int64_t sum = 0;
  for (const auto& batcher : batchers_) sum += count(*batcher);
  return sum;
}

int64_t Dispatcher::running() const {
  return total([](const Batcher& each) { return each.scheduler().running(); });
}

int64_t Dispatcher::preemptions() const {
  return total([](const Batcher& each) { return each.scheduler().preemptions(); });
}

int64_t Dispatcher::held_pages() const { return total(std::mem_fn(&Batcher::held_pages)); }

std::vector<Result> generate(std::deque<Generator>& generators, Distribution reported,
                             const std::vector<Request>& requests, const Vocabulary& vocabulary, int64_t max_length,
                             uint64_t key, const TokenListener& listener, Continuation continuation) {
  std::vector<Result> results = std::move(continuation.results);
  results.resize(requests.size());
  std::vector<std::deque<Sequence>> sequences(requests.size());
  Dispatcher dispatcher(generators, reported);
  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    add_sequences(sequences[i], i, requests[i], results[i], vocabulary, max_length, key);
    dispatcher.add(sequences[i]);
  }
  std::vector<NewToken> news;
  const Batcher::Listener collect = [&news](const Sequence& sequence) {
    const std::string& error = sequence.completion().error;
    if (!error.empty()) fail("Prompt ", sequence.request_id(), ": ", error);
    news.push_back({sequence.request_id(), sequence.index(), sequence.tokens().back(), sequence.finished()});
  };
  size_t finished = 0;
  for (int64_t steps = 0; !dispatcher.is_idle(); ++steps) {
    while (finished < results.size() && is_finished(results[finished])) ++finished;
    const bool ends_early = finished >= continuation.awaited && steps >= continuation.least_steps;
    news.clear();
    ends_early ? dispatcher.drain(collect) : dispatcher.step(collect);
    if (listener) listener(news);
    if (ends_early) break;
  }
  return results;
}

}  // namespace onefit
