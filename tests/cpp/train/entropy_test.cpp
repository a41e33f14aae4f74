#include "train/methods/entropy.h"

#include <gtest/gtest.h>

#include <cmath>

namespace onefit {
namespace {

TEST(EntropyControl, KeepsAllThatTieAtTheQuantileButForRounding) {
  const float tied = 4.86F;
  std::vector<TokenScore> scores;
  for (const float entropy : {4.859F, std::nextafter(tied, 0.0F), tied, std::nextafter(tied, 5.0F), 4.9F})
    scores.push_back({.logprob = 0, .entropy = entropy, .rank = 1});
  RolloutSample sample{.row = {.input_ids = Tokens(scores.size() + 1, 1), .labels = {}}};
  const EntropyControl control({.top_entropy_quantile = 0.5});
  control.weigh(std::vector{&sample}, std::span(&scores, 1), 1);
  EXPECT_EQ(sample.kept, (std::vector<uint8_t>{0, 1, 1, 1, 1}));
}

}  // namespace
}  // namespace onefit
