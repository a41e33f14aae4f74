#include "formulas.h"

namespace onefit::test {

TEST_P(OpTest, ActivationsAndTheirGradients) {
  for (const int64_t cols : {5, 40}) {
    for (const Activation function : {Activation::silu, Activation::relu, Activation::gelu, Activation::gelu_tanh}) {
      for (const bool gated : {false, true}) {
        const Tensor in = random(3, gated ? 2 * cols : cols, 3);
        const Tensor out = blank(3, cols);
        const Tensor d_out = random(3, cols);
        const Table x = get(in);
        run(Activate{out, in, function});
        EXPECT_TRUE(matches(out, activated(x, function, gated)));
        run(ActivateBackward{in, d_out, function});
        EXPECT_TRUE(matches(in, slope(x, get(d_out), [&](const Table& t) { return activated(t, function, gated); })));
      }
    }
  }
}

TEST_P(OpTest, ClampAndItsGradient) {
  for (const int64_t cols : {5, 40}) {
    const Clamp op{blank(3, cols), random(3, cols), records(std::vector{-0.5F}), records(std::vector{0.75F})};
    const Tensor d_out = random(3, cols);
    const Table x = get(op.in), d = get(d_out);
    const Table clamped(3, cols, [&](int64_t i, int64_t j) { return std::clamp(x(i, j), -0.5, 0.75); });
    run(op);
    EXPECT_TRUE(matches(op.out, clamped));
    run(ClampBackward{d_out, op});
    EXPECT_TRUE(
        matches(d_out, {3, cols, [&](int64_t i, int64_t j) { return clamped(i, j) == x(i, j) ? d(i, j) : 0; }}));
  }
}

TEST_P(OpTest, SumRowsAdds) {
  for (const int64_t cols : {3, 64}) {
    const Tensor in = random(150, cols);
    const Tensor out = random(1, cols, 1, DType::f32);
    const Table x = get(in);
    Table expected = get(out);
    for (int64_t i = 0; i < in.count(); ++i) expected(0, i % cols) += x.values[i];
    run(SumRows{out, in});
    EXPECT_TRUE(matches(out, expected));
  }
}

TEST_P(OpTest, SumRowsAddsProducts) {
  for (const int64_t cols : {3, 64}) {
    const Tensor in = random(150, cols), times = random(150, cols);
    const Tensor out = random(1, cols, 1, DType::f32);
    const Table x = get(in), y = get(times);
    Table expected = get(out);
    for (int64_t i = 0; i < in.count(); ++i) expected(0, i % cols) += x.values[i] * y.values[i];
    run(SumRows{out, in, times});
    EXPECT_TRUE(matches(out, expected));
  }
}

TEST_P(OpTest, InverseNormsOfRowsLeaveZeroAlone) {
  const Tensor in = random(5, 700, 1, DType::f32, 0);
  const Tensor out = blank(1, 5, DType::f32);
  run(Fill{in.row_range(4, 1)});
  const Table x = get(in);
  Table squares(1, 5);
  for (int64_t i = 0; i < in.count(); ++i) squares(0, i / 700) += x.values[i] * x.values[i];
  run(SquareRows{out, in});
  EXPECT_TRUE(matches(out, squares));
  run(Power{out, out, -0.5});
  EXPECT_TRUE(matches(out, {1, 5, [&](int64_t, int64_t j) { return j == 4 ? 0 : 1 / std::sqrt(squares(0, j)); }}));
}

TEST_P(OpTest, MultiplyByColumnsOrRows) {
  for (const int64_t cols : {3, 64}) {
    const Tensor in = random(9, cols), out = random(9, cols), bias = random(1, cols);
    const Tensor by_col = random(1, cols, 1, DType::f32), by_row = random(9, 1, 1, DType::f32, 0);
    const Table x = get(in), before = get(out), b = get(bias), c = get(by_col), r = get(by_row);
    run(Multiply{out, in, by_col, out, bias});
    EXPECT_TRUE(
        matches(out, {9, cols, [&](int64_t i, int64_t j) { return x(i, j) * c(0, j) + before(i, j) + b(0, j); }}));
    run(Multiply{in, in, by_row});
    EXPECT_TRUE(matches(in, {9, cols, [&](int64_t i, int64_t j) { return x(i, j) * r(i, 0); }}));
  }
}

TEST_P(OpTest, DropoutFollowsRowKeys) {
  const Tensor ones = put({3, 4000, [](int64_t, int64_t) { return 1; }});
  const Tensor out = blank(3, 4000);
  const Tensor keys = records(std::vector{8, -9, 8});
  run(Dropout{out, ones, keys, 1, 0.75F});
  const Table mask = get(out);
  EXPECT_NEAR(std::ranges::count(mask.values, 4), 3000, 250);
  EXPECT_FALSE(matches(out, {3, 4000, [&](int64_t, int64_t j) { return mask(0, j); }}));
  run(Dropout{out, ones, keys, 1, 0.75F, true});
  EXPECT_TRUE(matches(out, {3, 4000, [&](int64_t i, int64_t j) { return mask(i % 2, j) == 0 ? 0 : 8; }}));
}

TEST_P(OpTest, ActivationIsScaledBeforeRounding) {
  constexpr float kScale = 0x1p-4F;
  const Tensor in = random(9, 64, 250);  // unscaled, the product would overflow fp16
  const Activate op{blank(9, 32), in, Activation::gelu_tanh, kScale};
  const auto formula = [](const Table& in) {
    Table out = activated(in, Activation::gelu_tanh, true);
    for (double& value : out.values) value *= kScale;
    return out;
  };
  const Table x = get(op.in);
  run(op);
  EXPECT_TRUE(matches(op.out, formula(x)));
  const Tensor d_out = random(9, 32);
  run(ActivateBackward{op.in, d_out, op.function, kScale});
  EXPECT_TRUE(matches(op.in, slope(x, get(d_out), formula)));
}

}  // namespace onefit::test
