// Drafts by a smaller model, which generates in the same pool of pages.
#pragma once

#include <unordered_map>

#include "generate/generator.h"

namespace onefit {

/// The settings with which a draft model serves generation under `settings`.
GenerationSettings draft_model_settings(const GenerationSettings& settings, const ModelSpec& draft);

/// Each round of drafts is a batch of short requests to the draft model's generator, whose prefix cache has all but
/// their last tokens. So it holds no page between rounds, catches up only when it is asked, and has nothing to undo.
/// It samples with the model's own random numbers, and thus agrees with it as far as their logits do.
class DraftModelDrafter final : public ModelDrafter {
 public:
  explicit DraftModelDrafter(Generator& generator) : generator_(generator) {}

  void reset() override;
  void remove(const Sequence& sequence) override { read_.erase(sequence.request_id()); }
  std::vector<std::vector<double>> estimate(std::span<Sequence* const> batch, int64_t most) override;
  int64_t backlog(const Sequence& sequence) const override;
  void propose(std::vector<DraftRequest> requests) override;

 private:
  Generator& generator_;
  std::unordered_map<int64_t, std::vector<int64_t>> read_;  // by request and completion: the length that it has seen
};

}  // namespace onefit
