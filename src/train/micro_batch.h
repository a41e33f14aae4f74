// From a step's sequences to micro-batches within the plan's limits.
#pragma once

#include <span>
#include <vector>

#include "train/step.h"

namespace onefit {

/// Consecutive sequences that start with the same prompt.
struct Group {
  int64_t first = 0;                ///< The first one's place in the step.
  int64_t common = 0;               ///< The rows that are the same in all, and that predict no target.
  std::vector<int64_t> rows;        ///< Of each, the common ones included.
  std::vector<ImageLoad> images{};  ///< Likewise, if the data has any,
  ImageLoad common_images{};        ///< and those among the common rows.
};

std::vector<Group> find_groups(const std::vector<TrainingSequence>& sequences, const ImageTable* images = nullptr);

/// The sequences of a group, from `begin` to `end`, that go into one micro-batch.
struct Part {
  const Group* group = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t shared = 0;  ///< The rows that are computed once for them all.

  Load load() const;
};

/// A group is cut only if no micro-batch could hold it, and each part then computes the prompt again.
std::vector<std::vector<Part>> split_groups(std::span<const Group> groups, const StepSettings& settings);

/// A micro-batch as the arrays that the device reads.
struct MicroBatch {
  static constexpr int64_t kNoSequence = -1;

  /// Dropout and noise depend on `key`, the sequence and the position; in a common prompt, on the group in place of the
  /// sequence.
  MicroBatch(const std::vector<TrainingSequence>& sequences, std::span<const Part> parts, bool gather_targets,
             uint64_t key);

  // One a row.
  std::vector<int32_t> tokens, positions;
  std::vector<uint32_t> dropout_keys;
  Segments segments;
  std::vector<Noise> noises;
  std::vector<std::pair<int32_t, std::span<const int16_t>>> replayed;  ///< Rows with `Row::routed_experts`.
  // One for each row that reaches the head.
  std::vector<int32_t> wanted, targets;
  std::vector<uint32_t> wanted_dropout_keys;
  std::vector<float> weights;
  std::vector<float> entropy_weights;  ///< Empty unless the sequences have them.
  std::vector<int64_t> owners;         ///< The sequence whose target the row predicts. This stays on the host.
};

}  // namespace onefit
