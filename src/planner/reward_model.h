// A sequence classifier that lives in a trainer's arena.
#pragma once

#include <vector>

#include "planner/frozen_model.h"

namespace onefit {

class RewardModel : public FrozenModel {
 public:
  /// Takes memory for the weights, and runs no op. `policy_length` is the most tokens in a sequence of the policy.
  RewardModel(Device& device, FrozenSource classifier, int64_t policy_length);

  /// Refuses a run whose sequences it could not take.
  void check_length() const;

  /// The most tokens in a sequence. A longer one is refused.
  int64_t length() const { return length_; }

  /// As transformers does, it reads each sequence's value at the last token that is not padding.
  std::vector<double> score(const std::vector<Tokens>& sequences) const;

  /// Scores made-up batches of every order of size.
  void run_dummy() const;

 private:
  void score_batch(const std::vector<std::span<const int32_t>>& sequences, const std::vector<int64_t>& chosen,
                   std::vector<double>& values) const;

  Device& device_;
  int64_t length_;
};

}  // namespace onefit
