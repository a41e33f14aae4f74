#include "train/batching.h"

#include <algorithm>
#include <numeric>

#include "base/random.h"

namespace onefit {

std::vector<int64_t> Batching::order(int64_t epoch, std::optional<uint64_t> seed) const {
  std::vector<int64_t> indices(examples);
  std::iota(indices.begin(), indices.end(), 0);
  if (seed) {
    // Fisher-Yates by hand, since std::shuffle differs between standard libraries.
    const uint64_t key = derive_key(derive_key(*seed, Stream::order), epoch);
    for (uint64_t left = examples; left > 1; --left)
      std::swap(indices[left - 1], indices[derive_key(key, left) % left]);
  }
  indices.resize(std::min(examples, batches() * batch_size));
  return indices;
}

std::span<const int64_t> Batching::of_step(std::span<const int64_t> order, int64_t step) const {
  const std::span rest = order.subspan(step * examples_per_step());
  return rest.first(std::min(examples_per_step(), std::ssize(rest)));
}

double Batching::progress(int64_t steps) const {
  return std::min(1.0, static_cast<double>(steps * accumulation) / static_cast<double>(batches()));
}

}  // namespace onefit
