#include <array>

#include "formulas.h"

namespace onefit::test {

TEST_P(OpTest, NormAndItsGradient) {
  for (const auto& [rows, groups, width] : {std::array{3, 1, 6}, {35, 3, 8}, {2, 1, 1032}}) {
    for (const bool layer_norm : {false, true}) {
      const int64_t cols = int64_t{groups} * width;
      const Norm op{blank(rows, cols),
                    random(rows, cols),
                    random(1, width),
                    layer_norm ? random(1, width) : Tensor{},
                    blank(rows, int64_t{2} * groups, DType::f32, 0),
                    1e-3F,
                    layer_norm,
                    layer_norm ? 0.F : 1.F};
      const Table x = get(op.in);
      Table weight = get(op.weight);
      for (double& gain : weight.values) gain += op.gain_offset;
      Table expected = normalised(x, weight, layer_norm);
      if (layer_norm) add(expected, get(op.bias));
      run(op);
      EXPECT_TRUE(matches(op.out, expected));

      const Tensor d_out = random(rows, cols);
      const auto zeros = [&] { return put({1, weight.cols}, DType::f32); };
      const NormBackward back{layer_norm ? d_out : random(rows, cols),
                              zeros(),
                              zeros(),
                              d_out,
                              op.in,
                              op.weight,
                              op.stats,
                              layer_norm,
                              !layer_norm,
                              op.gain_offset};
      const Table d = get(d_out);
      Table d_in = slope(x, d, [&](const Table& t) { return normalised(t, weight, layer_norm); });
      if (back.add) add(d_in, get(back.d_in));
      Table d_bias(1, width);
      for (int64_t i = 0; i < d_out.count(); ++i) d_bias(0, i % width) += d.values[i];
      run(back);
      EXPECT_TRUE(matches(back.d_in, d_in));
      EXPECT_TRUE(
          matches(back.d_weight, slope(weight, d, [&](const Table& t) { return normalised(x, t, layer_norm); })));
      EXPECT_TRUE(matches(back.d_bias, d_bias));
    }
  }
}

TEST_P(OpTest, NormAddsToTheStreamAndScalesTheSum) {
  for (const auto& [groups, width] : {std::array{1, 6}, {5, 8}, {1, 2560}}) {
    for (const DType of_stream : {dtype(), DType::f32}) {
      const Tensor stream = random(9, int64_t{groups} * width, 1, of_stream);
      const Norm op{.out = stream,
                    .in = random(9, stream.cols),
                    .weight = random(1, width),
                    .bias = {},
                    .stats = {},
                    .epsilon = 1e-3F,
                    .addend = stream,
                    .factor = records(std::vector{0.25F})};
      Table expected = normalised(get(op.in), get(op.weight), false);
      add(expected, get(stream));
      for (double& value : expected.values) value /= 4;
      run(op);
      EXPECT_TRUE(matches(stream, expected));
    }
  }
}

TEST_P(OpTest, NormAlsoNormalisesItsSum) {
  for (const auto& [rows, width] : {std::array{9, 6}, {9, 2568}, {300, 64}}) {
    const Tensor stream = random(rows, width);
    const Norm op{.out = stream,
                  .in = random(rows, width),
                  .weight = random(1, width),
                  .bias = {},
                  .stats = {},
                  .epsilon = 1e-3F,
                  .addend = stream,
                  .next_out = blank(rows, width),
                  .next_weight = random(1, width)};
    Table sum = normalised(get(op.in), get(op.weight), false);
    add(sum, get(stream));
    run(op);
    EXPECT_TRUE(matches(stream, sum));
    EXPECT_TRUE(matches(op.next_out, normalised(get(stream), get(op.next_weight), false)));
  }
}

TEST_P(OpTest, NormOfManyRowsInPlace) {
  const Tensor x = random(600, 896);
  const Tensor weight = random(1, 896);
  const Table expected = normalised(get(x), get(weight), false);
  run(Norm{x, x, weight, {}, {}, 1e-3F});
  EXPECT_TRUE(matches(x, expected));
}

TEST_P(OpTest, NormReadsAWideStream) {
  for (const int64_t cols : {12, 896}) {
    const Norm op{blank(20, cols), random(20, cols, 1, DType::f32), random(1, cols), {}, {}, 1e-3F};
    run(op);
    EXPECT_TRUE(matches(op.out, normalised(get(op.in), get(op.weight), false)));
  }
}

TEST_P(OpTest, NormScalesItsOutputBeforeRounding) {
  constexpr float kScale = 0x1p-6F;
  const Tensor weight = put({1, 64, [](int64_t, int64_t j) { return 900 * j; }});  // unscaled, it would overflow fp16
  const Norm op{.out = blank(5, 64),
                .in = random(5, 64),
                .weight = weight,
                .stats = blank(5, 2, DType::f32, 0),
                .epsilon = 1e-3F,
                .scale = kScale};
  const auto formula = [](const Table& x, Table gains) {
    for (double& gain : gains.values) gain *= kScale;
    return normalised(x, gains, false);
  };
  const Table x = get(op.in), gains = get(weight);
  run(op);
  EXPECT_TRUE(matches(op.out, formula(x, gains)));

  const NormBackward back{.d_in = blank(5, 64),
                          .d_weight = put({1, 64}, DType::f32),
                          .d_out = random(5, 64),
                          .in = op.in,
                          .weight = weight,
                          .stats = op.stats,
                          .scale = kScale};
  const Table d = get(back.d_out);
  run(back);
  EXPECT_TRUE(matches(back.d_in, slope(x, d, [&](const Table& t) { return formula(t, gains); })));
  EXPECT_TRUE(matches(back.d_weight, slope(gains, d, [&](const Table& t) { return formula(x, t); }), 10));
}

}  // namespace onefit::test
