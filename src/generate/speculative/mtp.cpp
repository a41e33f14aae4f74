#include "generate/speculative/mtp.h"

#include <algorithm>
#include <limits>

#include "model/mtp.h"
#include "ops/ops.h"

namespace onefit {

MtpDrafter::MtpDrafter(Runner& runner, const Model& model, const Model& head, const GenerationSettings& settings,
                       const Vocabulary& vocabulary, const CacheLayout& cache_layout)
    : device_(model.device()),
      runner_(runner),
      model_(model),
      head_(head),
      vocabulary_(vocabulary),
      cache_layout_(cache_layout) {
  Arena& arena = device_.arena();
  const DType dtype = model.config().compute_dtype;
  const int64_t cols = model.spec().hidden_size;
  hidden_ = arena.take(Purpose::activations, dtype, settings.tokens, cols);
  drafting_ = arena.take(Purpose::activations, dtype, settings.speculation.rows, cols, model.spare_cols());
  drafts_ = arena.take(Purpose::logits, DType::i32, settings.speculation.drafts, settings.speculation.rows);
  runner.set_follower(hidden_, std::bind_front(&MtpDrafter::follow, this));
}

/// In place on `hidden`.
void MtpDrafter::run_head(Batch batch, const Tensor& next_tokens, const Tensor& hidden) {
  const Arena::Scope scope(device_.arena());
  batch.inputs = mtp_inputs(model_, head_, next_tokens, hidden, batch.capacity);
  batch.wanted = batch.adapters = batch.wanted_adapters = batch.final_hidden = {};
  batch.routing = {};
  batch.rope_positions = {};  // the head takes an image for text
  batch.images.reset();
  device_.run(Copy{hidden, ForwardPass(head_, batch, false).hidden().data});
}

/// A row after a rejected draft is as wrong here as it is in the model, and is overwritten likewise.
void MtpDrafter::follow(const StepLayout& layout, const Batch& batch, const Tensor& samples) {
  sampled_.assign(layout.wanted.begin(), layout.wanted.begin() + samples.rows);
  std::vector<int32_t> sources(layout.tokens.size(), -1);
  for (int32_t sample = 0; sample < samples.rows; ++sample) sources[sampled_[sample]] = sample;
  const Arena::Scope scope(device_.arena());
  StagingBuffer staging(device_);
  const Tensor next_tokens = staging.add(layout.next_tokens, batch.capacity);
  const Tensor staged_sources = staging.add(sources, batch.capacity);
  staging.send();
  if (samples.rows > 0) device_.run(GatherRows{next_tokens, samples, staged_sources});
  run_head(batch, next_tokens, batch.final_hidden);
}

/// One more draft for each. The step is that which would decode their last draft.
void MtpDrafter::draft(std::span<const DraftRequest> requests, int64_t depth) {
  Step step;
  for (const auto& [sequence, count] : requests) {
    const int64_t end = sequence->length() + depth;
    step.push_back({sequence, end - 1, end, end});
  }
  const Arena::Scope scope(device_.arena());
  const Runner::Staged staged =
      runner_.stage(StepLayout(std::move(step), cache_layout_, std::numeric_limits<int64_t>::max()), true);
  const int64_t rows = std::ssize(requests);
  const Tensor logits = runner_.logits().head(rows);
  const Tensor tokens = drafts_.view(depth * drafts_.cols, rows, 1);
  compute_logits(model_, logits, drafting_.head(rows), staged.batch.adapters);
  const bool truncate =
      std::ranges::any_of(requests, [](const DraftRequest& each) { return each.sequence->sampler(0).truncates(); });
  device_.run(Sample{tokens, logits.col_range(0, vocabulary_.sampled), staged.samplers, truncate});
  if (depth + 1 < requests.front().count) run_head(staged.batch, tokens, drafting_.head(rows));
}

void MtpDrafter::propose(std::vector<DraftRequest> requests) {
  // If adapters' whole modules split the last step into passes, only the last one's states are left.
  std::erase_if(requests, [this](const DraftRequest& each) {
    return each.sequence->sampled_row() < 0 || each.sequence->sampled_row() >= std::ssize(sampled_);
  });
  if (requests.empty()) return;
  std::ranges::stable_sort(requests, std::greater(), &DraftRequest::count);
  {
    std::vector<int32_t> rows;
    rows.reserve(requests.size());
    for (const DraftRequest& request : requests) rows.push_back(sampled_[request.sequence->sampled_row()]);
    const Arena::Scope scope(device_.arena());
    StagingBuffer staging(device_);
    const Tensor indices = staging.add(rows, drafting_.rows);
    staging.send();
    device_.run(GatherRows{drafting_.head(indices.rows), hidden_, indices});
  }
  for (int64_t depth = 0; depth < requests.front().count; ++depth) {
    const auto rest = std::ranges::find_if(requests, [depth](const DraftRequest& each) { return each.count <= depth; });
    draft({requests.begin(), rest}, depth);
  }
  const Tokens tokens = device_.download<int32_t>(drafts_).get();
  for (int64_t row = 0; const auto& [sequence, count] : requests) {
    for (int64_t depth = 0; depth < count && tokens[depth * drafts_.cols + row] != kNoToken; ++depth)
      sequence->drafts.push_back(tokens[depth * drafts_.cols + row]);
    ++row;
  }
}

}  // namespace onefit
