// A prompt's rows must get the same bits in a small prefill as in a large training batch.
#include <array>
#include <numeric>

#include "harness.h"

namespace onefit::test {
namespace {

constexpr int64_t kAllRows = 2300;

class BatchInvarianceTest : public OpTest {
 protected:
  void SetUp() override {
    if (!GetParam().gpu || dtype() == DType::f32) GTEST_SKIP() << "only 16 bits magnify the order of a sum";
    restart(512 * kMiB);
  }

  /// `compute(out)` fills the first rows of a result, as many as `out` has.
  void expect_invariance(int64_t cols, const std::function<void(const Tensor&)>& compute) {
    const Arena::Scope scope(device().arena());
    const Tensor whole = blank(kAllRows, cols);
    compute(whole);
    for (const int64_t rows : {70, 256, 280, 600}) {
      const Tensor part = blank(rows, cols);
      compute(part);
      const std::vector<double> found = get(part).values, expected = get(whole.head(rows)).values;
      EXPECT_EQ(std::inner_product(found.begin(), found.end(), expected.begin(), 0, std::plus(), std::not_equal_to()),
                0)
          << "elements differ in " << rows << " x " << cols;
    }
  }

  Sequences one_segment(int64_t rows) {
    return {records(std::vector{0, static_cast<int>(rows)}), {}, {1, kAllRows, kAllRows}};
  }
};

TEST_P(BatchInvarianceTest, Norm) {
  for (const int64_t cols : {256, 896, 2560}) {
    const Tensor x = random(kAllRows, cols), stream = random(kAllRows, cols), weight = random(1, cols);
    for (const bool adds : {false, true}) {
      expect_invariance(cols, [&](const Tensor& out) {
        run(Norm{.out = out,
                 .in = x.head(out.rows),
                 .weight = weight,
                 .bias = {},
                 .stats = out.rows == kAllRows ? blank(kAllRows, 2, DType::f32, 0) : Tensor{},
                 .epsilon = 1e-6F,
                 .addend = adds ? stream.head(out.rows) : Tensor{}});
      });
    }
  }
}

TEST_P(BatchInvarianceTest, Gemm) {
  for (const auto& [cols, k] : {std::array{16, 4096}, {256, 2576}, {1024, 3600}}) {
    const Tensor x = random(kAllRows, k), weight = random(cols, k, 0.02), stream = random(kAllRows, cols);
    for (const bool adds : {false, true}) {
      expect_invariance(cols, [&](const Tensor& out) {
        run(MatMul{.out = out,
                   .a = x.head(out.rows),
                   .b = weight,
                   .addend = adds ? stream.head(out.rows) : Tensor{},
                   .b_is_ready = true,
                   .batch_invariant = true});
      });
    }
  }
}

TEST_P(BatchInvarianceTest, GemmWithGluEpilogue) {
  constexpr int64_t kCols = 4096, kSizeK = 1040;
  const Tensor x = random(kAllRows, kSizeK), weight = random(2 * kCols, kSizeK, 0.03);
  const Tensor product = blank(kAllRows, 2 * kCols);
  for (const Activation function : {Activation::silu, Activation::gelu_tanh}) {
    expect_invariance(kCols, [&](const Tensor& out) {
      const MatMul gemm{.out = product.head(out.rows), .a = x.head(out.rows), .b = weight, .batch_invariant = true};
      run(GemmEpilogue<Activate>{gemm, {out, gemm.out, function}, true});
    });
  }
}

TEST_P(BatchInvarianceTest, Attention) {
  for (const int dim : {64, 128, 256, 512}) {
    const Heads heads{2, 1, dim};
    // Scores so far apart that rows often pass the threshold of a rescale.
    const Tensor q = random(kAllRows, heads.query_cols(), 6), k = random(kAllRows, dim), v = random(kAllRows, dim);
    expect_invariance(q.cols, [&](const Tensor& out) {
      const int64_t rows = out.rows;
      run(Attention{out, blank(rows, heads.query, DType::f32, 0), q.head(rows), k.head(rows), v.head(rows),
                    one_segment(rows), heads});
    });
  }
}

TEST_P(BatchInvarianceTest, GatedDeltaNet) {
  const DeltaHeads heads{1, 2, 128, 128, 4};
  const Tensor in = random(kAllRows, heads.projected_cols(), 1, dtype(), 12);
  const DeltaNetWeights weights{random(heads.channels(), heads.taps, 0.5, dtype(), 0),
                                records(std::vector{-4.F, -1.F}).view(0, 1, 2), random(1, 2, 0.5, DType::f32),
                                random(1, heads.value_dim)};
  expect_invariance(heads.value_cols(), [&](const Tensor& out) {
    const Tensor readout = out.rows == kAllRows ? blank(out.rows, out.cols) : out;
    run(GatedDeltaNet{out, readout, in.head(out.rows), weights, heads, 1e-6F, one_segment(out.rows)});
  });
}

INSTANTIATE_TEST_SUITE_P(, BatchInvarianceTest, testing::ValuesIn(settings()), name_of_setting);

}  // namespace
}  // namespace onefit::test
