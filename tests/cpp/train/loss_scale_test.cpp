#include "train/optimizer/loss_scale.h"

#include <gtest/gtest.h>

namespace onefit {
namespace {

TEST(LossScale, TheFirstWeightChoosesIt) {
  LossScale scale;
  EXPECT_EQ(scale.scale_for(0), 1);
  scale.after_update();
  EXPECT_EQ(scale.scale_for(1.0 / 3000), 16384);
  EXPECT_EQ(scale.scale_for(1), 16384) << "a step's gradients add up under one scale";
  EXPECT_EQ(LossScale().scale_for(100), 1.0 / 16);
}

TEST(LossScale, OverflowsInARowLowerItEverFasterUntilNothingWouldBeLearned) {
  LossScale scale;
  for (const double expected : {8192, 4096, 1024, 128}) {
    EXPECT_EQ(scale.scale_for(0x1p-10), expected);
    EXPECT_TRUE(scale.after_overflow());
  }
  scale.after_update();
  EXPECT_EQ(scale.scale_for(0x1p-10), 8);
  EXPECT_TRUE(scale.after_overflow());
  EXPECT_EQ(scale.scale_for(0x1p-10), 4);
  EXPECT_FALSE(scale.after_overflow());
}

TEST(LossScale, AnOverflowInTheForwardPassLeavesItAlone) {
  LossScale scale({.scale = 64});
  const auto overflow = [&scale] {
    scale.note_forward_overflow();
    return scale.after_overflow();
  };
  EXPECT_TRUE(overflow());
  scale.after_update();
  for (int64_t step = 1; step < LossScale::kMostForwardOverflows; ++step) EXPECT_TRUE(overflow());
  EXPECT_FALSE(overflow());
  EXPECT_EQ(scale.value(), 64);
}

TEST(LossScale, ItDoublesAfterManyCleanStepsAndStaysFinite) {
  LossScale scale({.scale = 64});
  for (int64_t step = 1; step < LossScale::kGrowthInterval; ++step) scale.after_update();
  EXPECT_EQ(scale.value(), 64);
  LossScale resumed(scale.state());
  resumed.after_update();
  EXPECT_EQ(resumed.value(), 128);
  for (int step = 0; step < 100000; ++step) resumed.after_update();
  EXPECT_EQ(resumed.value(), 0x1p32);
}

}  // namespace
}  // namespace onefit
