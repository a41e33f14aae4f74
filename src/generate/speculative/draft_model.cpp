#include "generate/speculative/draft_model.h"

#include <algorithm>

namespace onefit {

GenerationSettings draft_model_settings(const GenerationSettings& settings, const ModelSpec& draft) {
  constexpr int64_t kMostTokens = 2048;
  const int64_t sequences = settings.most_drafting();
  const int64_t length = std::min(settings.length, draft.max_positions);
  return {.length = length,
          .sequences = sequences,
          .tokens = std::min({settings.tokens, kMostTokens, sequences * length}),
          .pages = settings.pages,
          .cache_offset = settings.cache_offset,
          .owner_length = settings.length};
}

void DraftModelDrafter::reset() {
  ModelDrafter::reset();
  read_.clear();
}

/// The completions of a request share the reading of its prompt.
int64_t DraftModelDrafter::backlog(const Sequence& sequence) const {
  const int64_t own = std::ssize(sequence.completion().tokens);
  const int64_t length = std::ssize(sequence.tokens());
  const auto found = read_.find(sequence.request_id());
  if (found == read_.end()) return own + (length - own) / sequence.params().n;
  return std::clamp<int64_t>(length - found->second[sequence.index()], 0, own);
}

std::vector<std::vector<double>> DraftModelDrafter::estimate(std::span<Sequence* const> batch, int64_t most) {
  std::vector<std::vector<double>> chances = ModelDrafter::estimate(batch, most);
  // Sequences whose pages the pool cannot keep together would evict each other, and be computed anew in each round.
  int64_t pages = 0;
  for (size_t index = 0; index < batch.size(); ++index) {
    const int64_t length = batch[index]->length() + most;
    pages += generator_.layout().least_pages(length);
    if (length > generator_.settings().length || !generator_.has_room_for(pages)) chances[index].clear();
  }
  return chances;
}

void DraftModelDrafter::propose(std::vector<DraftRequest> requests) {
  const Vocabulary& vocabulary = generator_.vocabulary();
  std::deque<Request> own_requests;
  std::deque<Result> results;
  std::deque<Sequence> sequences;
  const std::unique_ptr<Batcher> batcher = generator_.make_batcher({vocabulary.size});
  for (const auto& [sequence, count] : requests) {
    const SamplingParams& given = sequence->params();
    read_.try_emplace(sequence->request_id(), given.n).first->second[sequence->index()] = sequence->length() + count;
    // The draft model's head may be padded less than the model's.
    const auto biases_end = given.logit_bias.lower_bound(static_cast<int32_t>(vocabulary.sampled));
    own_requests.push_back({sequence->tokens(),
                            {.temperature = given.temperature,
                             .top_k = given.top_k,
                             .top_p = given.top_p,
                             .min_p = given.min_p,
                             .logit_bias = {given.logit_bias.begin(), biases_end},
                             .max_tokens = count}});
    add_sequences(sequences, 0, own_requests.back(), results.emplace_back(), vocabulary, generator_.settings().length,
                  0);
    sequences.back().share_noise(*sequence);
    batcher->add(sequences.back());
  }
  while (!batcher->is_idle()) batcher->step([](const Sequence& /*sequence*/) {});
  for (size_t i = 0; i < requests.size(); ++i) requests[i].sequence->drafts = results[i].completions[0].tokens;
}

}  // namespace onefit
