#include "backends/cuda/runtime/compatibility.h"

#include <gtest/gtest.h>

namespace onefit::cuda {
namespace {

TEST(Compatibility, AnOldNcclIsRefused) {
  EXPECT_NO_THROW(check_nccl(22809));
  EXPECT_THROW(check_nccl(22705), Error);
}

TEST(Compatibility, ACardWithKernelsForTuringAloneRunsAsOne) {
  EXPECT_EQ(usable_capability(90, {75}), 75);
  EXPECT_EQ(usable_capability(86, {75, 90}), 75);
  EXPECT_EQ(usable_capability(120, {75, 80}), 120);
  EXPECT_EQ(usable_capability(86, {90}), 86) << "its refusal names the architecture to build";
  EXPECT_EQ(usable_capability(70, {75, 80}), 70);
}

TEST(Compatibility, KernelsThatLackTheCardsInstructionsAreRefused) {
  EXPECT_NO_THROW(check_kernels(named_target("t4"), 75));
  EXPECT_THROW(check_kernels(named_target("t4"), 0), Error);
  for (const char* card : {"a100-80gb", "rtx4090", "h100"}) {
    EXPECT_NO_THROW(check_kernels(named_target(card), 80));
    EXPECT_THROW(check_kernels(named_target(card), 75), Error);
  }
}

}  // namespace
}  // namespace onefit::cuda
