// Drafts by the model's own multi-token prediction head.
#pragma once

#include "generate/runner.h"
#include "generate/speculative/drafter.h"

namespace onefit {

/// The head reads the model's hidden state at a position and the token after it, and predicts the token after that.
/// Its keys and values lie in the model's pages, so it follows every step, and shares the prefix cache. A further draft
/// reads the head's own hidden state.
class MtpDrafter final : public ModelDrafter {
 public:
  /// Takes its buffers from the arena, and becomes the runner's follower. `head` is from `read_mtp_spec`.
  MtpDrafter(Runner& runner, const Model& model, const Model& head, const GenerationSettings& settings,
             const Vocabulary& vocabulary, const CacheLayout& cache_layout);
  MtpDrafter(const MtpDrafter&) = delete;
  MtpDrafter& operator=(const MtpDrafter&) = delete;
  ~MtpDrafter() override = default;

  void propose(std::vector<DraftRequest> requests) override;

 private:
  void follow(const StepLayout& layout, const Batch& batch, const Tensor& samples);
  void run_head(Batch batch, const Tensor& next_tokens, const Tensor& hidden);
  void draft(std::span<const DraftRequest> requests, int64_t depth);

  Device& device_;
  Runner& runner_;
  const Model &model_, &head_;
  const Vocabulary& vocabulary_;
  const CacheLayout& cache_layout_;
  Tensor hidden_;                 // [tokens, hidden]: of the last step's rows, the model's and then the head's
  Tensor drafting_;               // [rows, hidden]: the head's, for each sequence's next draft
  Tensor drafts_;                 // i32 [drafts, rows]
  std::vector<int32_t> sampled_;  // the rows of the last step that were sampled from
};

}  // namespace onefit
