// Runs the steps that the scheduler makes, without waiting for them.
#pragma once

#include <functional>
#include <vector>

#include "generate/layout.h"
#include "model/heads/language.h"

namespace onefit {

/// Log-probabilities of some rows, on their way to the host.
struct ScoresInFlight {
  Download<TokenScore> own;  ///< Absent if no row asked.
  Download<TopToken> top;    ///< The same number for each row; absent if that is zero.
};

/// The routers' choices in a step, on their way to the host.
struct ChoicesInFlight {
  Download<int32_t> coming;   ///< See `Routing::choices`. Absent if no sequence asked.
  std::vector<int32_t> rows;  ///< Of the sampled positions.
  int64_t step_rows = 0;
  int64_t top_k = 0;
  std::vector<int32_t> all{};  ///< Once they are here.

  /// Appends those of a sampled position to its sequence's, if that asks for them.
  void report(size_t sample, Sequence& sequence);
};

/// A step that the device may still be running.
struct StepInFlight {
  std::vector<LogitPosition> sampled, scored;
  Download<int32_t> tokens;  ///< One for each of `sampled`.
  ScoresInFlight sampled_scores, prompt_scores;
  ChoicesInFlight choices{};
};

class Runner {
 public:
  /// Reads the samples of a step with drafts for the given sequences, each from its `sampled_row` on. It leaves in the
  /// list those whose next row has yet to be steered, and is called again once that has been sampled.
  using DraftCheck = std::function<void(StepInFlight&, std::vector<Sequence*>&)>;

  /// Runs after each step's sampling, on its batch. It is given the samples, [sampled rows, 1].
  using Follower = std::function<void(const StepLayout&, const Batch&, const Tensor&)>;

  /// A step's arrays on the device.
  struct Staged {
    Batch batch;
    Tensor sources, targets, samplers;
  };

  /// Takes its buffers from the arena. CUDA graphs hold their addresses, so it must always be made at the same top.
  Runner(Device& device, const Model& model, const GenerationSettings& settings, const Vocabulary& vocabulary,
         const CacheLayout& cache_layout, const Tensor& pool);

  /// `reported` is the distribution under which a sampled token's log-probability is given. `model` is the runner's
  /// own, or a view of it for an adapter with whole modules. Penalties and masks depend on the tokens of the step
  /// before: `accept_last` is called for those once the forward pass is queued, and so leaves the device no gap.
  StepInFlight launch(Step step, Distribution reported, const Model& model,
                      const std::function<void()>& accept_last = {}, const DraftCheck& check = {});

  /// Each step then leaves its final hidden states in `hidden`, [tokens, hidden size], for the follower.
  void set_follower(const Tensor& hidden, Follower follower);

  /// Uploads the arrays to the top of the arena.
  Staged stage(const StepLayout& layout, bool is_graph);

  /// [rows, padded vocabulary]. Between steps they are free for other use.
  const Tensor& logits() const { return logits_; }

  /// The rows with which a step that only decodes is run. A GPU replays one CUDA graph for each such size.
  int64_t padded_rows(int64_t rows, bool has_drafts = false) const;

  /// The reads of a page that shared prefixes must save for a step to use them. Such steps have graphs of their own.
  int64_t least_shared() const { return least_shared_; }

  /// Null if the model takes no images.
  ImageEncoder* images() { return images_ ? &*images_ : nullptr; }

 private:
  int64_t graph_key(const StepLayout& layout) const;
  CacheAccess stage_cache(const StepLayout& layout, StagingBuffer& staging) const;
  ScoresInFlight score_prompts(const StepLayout& layout, const ForwardPass& pass, const Tensor& targets);
  void sample(const StepLayout& layout, const std::vector<Sequence*>& steered, const Tensor& samplers,
              Distribution reported, StepInFlight& step);
  void score(const Tensor& logits, const Tensor& targets, int64_t first_row, int64_t top, Distribution distribution);
  ChoicesInFlight download_choices(const StepLayout& layout, const Batch& batch);
  ScoresInFlight download_scores(int64_t rows, int64_t top);

  Device& device_;
  const Model& model_;
  const GenerationSettings& settings_;
  const Vocabulary& vocabulary_;
  const CacheLayout& cache_layout_;
  int64_t least_shared_;
  Tensor pool_;
  Tensor edits_;    // [tokens] LogitEdit
  Tensor logits_;   // [logit rows, padded vocabulary]
  Tensor samples_;  // [rows]
  Tensor scores_;   // [tokens] TokenScore
  Tensor top_;      // [tokens, top_tokens] TopToken
  Tensor hidden_;
  Follower follower_;
  Tensor choices_;  // [expert blocks x tokens, top k], if there are experts
  std::optional<ImageEncoder> images_;
};

}  // namespace onefit
