// The rollouts that GRPO or RLOO sampled together, kept for as long as it trains on them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "onefit/training.h"

namespace onefit {

struct RolloutSample {
  Row row;
  double advantage = 0;
  bool masked = false;  ///< It stays out of the loss.
  // One for each target.
  std::vector<float> sampled{};    ///< The sampler's log-probabilities, until the trainer's are compared with them.
  std::vector<float> old{};        ///< The policy's at the time, if a later step will train on this.
  std::vector<float> reference{};  ///< If the loss has a KL term.
  std::vector<float> stale{};      ///< With `max_staleness`: the sampler's, by which the loss corrects each token.
  // These are set anew in each step, by `EntropyControl`.
  std::vector<uint8_t> kept{};
  std::vector<float> entropy_weights{};
};

struct Experience {
  int64_t serial = 0;  ///< How many were sampled before it in the run.
  int64_t step = 0;    ///< The optimiser step that sampled it.
  std::vector<RolloutSample> samples;
};

/// Writes rollouts.json into a checkpoint.
void save_experience(const std::filesystem::path& checkpoint, const Experience& experience);

/// What the experience of a run must be like.
struct ExperienceShape {
  int64_t samples = 0;
  int64_t length = 0;
  int64_t vocabulary = 0;
  bool has_reference = false;
};

/// Nothing if the checkpoint has none. One of another shape is refused.
std::optional<Experience> load_experience(const std::filesystem::path& checkpoint, const ExperienceShape& shape);

}  // namespace onefit
