#include <cmath>

#include "base/half.h"
#include "harness.h"
#include "ops/codebooks.h"

namespace onefit::test {
namespace {

AdamSettings adam_at(int step, double rate, double decay, float max_norm) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(rate / (1 - std::pow(0.9, step))),
          narrow(1 / std::sqrt(1 - std::pow(0.999, step))),
          narrow(rate * decay),
          0.1F,
          0.001F,
          1e-8F,
          max_norm};
}

}  // namespace

TEST_P(OpTest, AdamWClipsDecaysAndClears) {
  for (const int64_t count : {7, 100000}) {
    const auto zeros = [&](int64_t cols) { return put({1, cols}, DType::f32, 0); };
    AdamW op{random(1, count, 1, DType::f32), {}, {}, zeros(count), zeros(count), {}, {}};
    Table value = get(op.value);
    Table mean(1, count);
    Table variance(1, count);
    for (int step = 1; step <= 3; ++step) {
      op.grad = random(1, count, step, DType::f32);
      op.sum_squares = zeros(1);
      op.settings = adam_at(step, 0.1, 0.5, 1);
      const Table grad = get(op.grad);
      Table squares(1, 1);
      for (const double g : grad.values) squares(0, 0) += g * g;
      for (int64_t i = 0; i < count; ++i) {
        const double g = grad(0, i) * std::min(1.0, 1 / (std::sqrt(squares(0, 0)) + 1e-6));
        mean(0, i) = 0.9 * mean(0, i) + 0.1 * g;
        variance(0, i) = 0.999 * variance(0, i) + 0.001 * g * g;
        value(0, i) = 0.95 * value(0, i) - 0.1 * mean(0, i) / (1 - std::pow(0.9, step)) /
                                               (std::sqrt(variance(0, i) / (1 - std::pow(0.999, step))) + 1e-8);
      }
      run(SumSquares{op.sum_squares, op.grad});
      run(op);
      EXPECT_TRUE(matches(op.sum_squares, squares));
      EXPECT_TRUE(matches(op.value, value));
      EXPECT_TRUE(matches(op.grad, {1, count}));
    }

    op.grad = blank(1, count, DType::f32);
    run(SumSquares{op.sum_squares, op.grad});
    run(op);
    EXPECT_TRUE(matches(op.value, value)) << "a gradient of NaN changes nothing";
    EXPECT_TRUE(matches(op.grad, {1, count}));
  }
}

TEST_P(OpTest, AdamWInEightBitsStaysNearThatInThirtyTwo) {
  constexpr int64_t kCount = 5000;
  const auto zeros = [&](int64_t cols, DType type = DType::f32) { return put({1, cols}, type, 0); };
  const Tensor codebooks = blank(2, 256, DType::f32, 0);
  device().upload(codebooks, std::array{dynamic_codebook(true), dynamic_codebook(false)});
  AdamW plain{zeros(kCount), {}, zeros(kCount), zeros(kCount), zeros(kCount), zeros(1), {}};
  AdamW compact{zeros(kCount, DType::bf16),
                zeros(kCount, DType::i16),
                zeros(kCount),
                zeros(kCount, DType::u8),
                zeros(kCount, DType::u8),
                zeros(1),
                {},
                zeros(20),
                zeros(20),
                codebooks};
  for (int step = 1; step <= 10; ++step) {
    const Tensor grad = random(1, kCount, 1, DType::f32);
    for (AdamW* op : {&plain, &compact}) {
      op->settings = adam_at(step, 0.1, 0, 0);
      run(Copy{op->grad, grad});
      run(*op);
    }
  }
  const std::vector<double> exact = get(plain.value).values;
  const std::vector<double> found = get(compact.value).values;
  double size = 0;
  double error = 0;
  for (int64_t i = 0; i < kCount; ++i) {
    size += exact[i] * exact[i];
    error += std::pow(found[i] - exact[i], 2);
  }
  EXPECT_LT(std::sqrt(error / size), 0.05);
  EXPECT_TRUE(matches(compact.grad, {1, kCount}));
}

TEST_P(OpTest, SmallUpdatesAddUpIn16Bits) {
  constexpr int64_t kCount = 1000;
  const auto zeros = [&](DType type) { return put({1, kCount}, type, 0); };
  for (const DType type : {DType::bf16, DType::f16}) {
    AdamW split{random(1, kCount, 0.02, type, 0),
                zeros(DType::i16),
                zeros(DType::f32),
                zeros(DType::f32),
                zeros(DType::f32),
                put({1, 1}, DType::f32),
                {}};
    AdamW whole{zeros(DType::f32), {}, zeros(DType::f32), zeros(DType::f32), zeros(DType::f32), split.sum_squares, {}};
    run(Copy{whole.value, split.value});
    const Tensor grad = random(1, kCount, 1, DType::f32);
    for (int step = 1; step <= 100; ++step) {
      for (AdamW* op : {&split, &whole}) {
        op->settings = adam_at(step, 1e-6, 0, 0);
        run(Copy{op->grad, grad});
        run(*op);
      }
    }
    const std::vector<uint16_t> highs = read<uint16_t>(split.value);
    const std::vector<int16_t> lows = read<int16_t>(split.low);
    const Table exact = get(whole.value);
    for (int64_t i = 0; i < kCount; ++i) ASSERT_NEAR(join_float({highs[i], lows[i]}, type), exact(0, i), 1e-8);
    EXPECT_TRUE(matches(split.value, exact));
  }
}

TEST_P(OpTest, AdamWDividesTheLossScaleOut) {
  const auto zeros = [&](int64_t cols) { return put({1, cols}, DType::f32, 0); };
  const Tensor grad = random(1, 300, 1, DType::f32);
  for (const float max_norm : {0.F, 1.F, 100.F}) {
    const auto mean_under = [&](float scale) {
      AdamW op{zeros(300), {}, zeros(300), zeros(300), zeros(300), zeros(1), adam_at(1, 0.1, 0, max_norm)};
      op.settings.unscale = 1 / scale;
      run(Copy{op.grad, grad, scale});
      run(SumSquares{op.sum_squares, op.grad});
      run(op);
      return get(op.mean).values;
    };
    EXPECT_EQ(mean_under(65536), mean_under(1));
  }
}

TEST(SplitFloat, Fp16AndItsRemainderHoldAnFp32Number) {
  for (uint32_t bits = 0; bits < same_bits<uint32_t>(65504.F); bits += 4093) {
    const float value = (bits % 2 == 0 ? 1.F : -1.F) * same_bits<float>(bits);
    const SplitFloat split = split_float(value, DType::f16);
    const float joined = join_float(split, DType::f16);
    ASSERT_LE(std::abs(joined - value), std::abs(value) < 0x1p-16 ? 0x1p-40 : 0) << value;
    ASSERT_LE(std::abs(widen_f16(split.high) - joined), std::max(0x1p-11 * std::abs(value), 0x1p-25)) << value;
    ASSERT_EQ(same_bits<uint32_t>(split_float(joined, DType::f16)), same_bits<uint32_t>(split))
        << "a file gives it back";
  }
}

}  // namespace onefit::test
