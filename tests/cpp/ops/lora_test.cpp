#include <array>
#include <cmath>
#include <numeric>

#include "formulas.h"

namespace onefit::test {
namespace {

Table columns_of(const Table& table, int64_t first, int64_t count) {
  return {table.rows, count, [&](int64_t i, int64_t j) { return table(i, first + j); }};
}

Table masked_by(const Table& mask, const Table& x, double scale) {
  return {x.rows, x.cols, [&](int64_t i, int64_t j) { return mask(i, j) == 0 ? 0 : scale * x(i, j); }};
}

}  // namespace

TEST_P(OpTest, GemmsWithDropoutHaveTheMasksOfDropoutByItself) {
  constexpr float kRate = 0.25F;
  constexpr int64_t kFirstCol = 40;
  struct Case {
    int64_t rows, cols;
    std::vector<MaskedRanks> runs;
  };
  for (const Case& each : {Case{5, 72, {{8, 3}}}, {150, 584, {{16, 1}, {40, 2}, {8, 7}}}}) {
    const int64_t rows = each.rows, cols = each.cols, ranks = each.runs.size() == 1 ? 8 : 64;
    std::vector<int> keys(rows);
    std::iota(keys.begin(), keys.end(), -2);
    const Tensor x = random(rows, cols), a = random(ranks, cols), d_ranks = random(rows, ranks),
                 row_keys = records(keys);
    const Tensor shrunk = blank(rows, ranks), d_a = random(ranks, cols, 1, DType::f32);
    const Tensor dx = blank(rows, cols), added = random(rows, cols), mask = blank(rows, cols);
    const Table d_a_before = get(d_a);
    Table sum(rows, cols), sum_added = get(added);
    const auto run_form = [&](const Tensor& out, const Tensor& left, const Tensor& right, Form form, bool adds) {
      const DropoutMatMul op{out, left, right, form, each.runs, row_keys, kRate, kFirstCol, adds};
      ASSERT_EQ(can_fuse(device().target(), op), is_half_precision(dtype()));
      run(op);
    };
    if (GetParam().gpu && !is_half_precision(dtype())) return;
    run_form(shrunk, x, a, Form::nt, false);
    run_form(d_a, d_ranks, x, Form::tn, false);
    run_form(dx, d_ranks, a, Form::nn, false);
    run_form(added, d_ranks, a, Form::nn, true);
    for (int64_t first = 0; const auto& [count, key] : each.runs) {
      run(Dropout{mask, put({rows, cols, [](int64_t, int64_t) { return 1; }}), row_keys, key, kRate, false, kFirstCol});
      const Table dropped = masked_by(get(mask), get(x), 1 / (1 - 1.0 * kRate));
      const Table own_a = get(a.row_range(first, count)), own_d = get(d_ranks.col_range(first, count));
      EXPECT_TRUE(matches(shrunk.col_range(first, count), matmul(dropped, own_a)));
      Table gradient(count, cols, [&](int64_t i, int64_t j) { return d_a_before(first + i, j); });
      add(gradient, matmul(own_d, dropped, Form::tn));
      EXPECT_TRUE(matches(d_a.row_range(first, count), gradient));
      add(sum, masked_by(get(mask), matmul(own_d, own_a, Form::nn), 1 / (1 - 1.0 * kRate)));
      first += count;
    }
    add(sum_added, sum);
    EXPECT_TRUE(matches(dx, sum, 3));
    EXPECT_TRUE(matches(added, sum_added, 3));
  }
}

TEST_P(OpTest, DropoutsDrawsAreIndependent) {
  constexpr int64_t kRows = 200, kCols = 1024;
  std::vector<int> keys(kRows);
  std::iota(keys.begin(), keys.end(), 0);
  const Tensor ones = put({kRows, kCols, [](int64_t, int64_t) { return 1; }}), out = blank(kRows, kCols);
  run(Dropout{out, ones, records(keys), 1, 0.5F});
  const Table mask = get(out);
  run(Dropout{out, ones, records(keys), 2, 0.5F});
  const Table other = get(out);
  const auto correlation = [&mask](const Table& with, int64_t down, int64_t right) {
    double sum = 0;
    for (int64_t i = 0; i < kRows * kCols; ++i)
      sum += (mask.values[i] - 1) * (with((i / kCols + down) % kRows, (i + right) % kCols) - 1);
    return sum / std::sqrt(kRows * kCols);  // in standard deviations
  };
  EXPECT_LT(std::abs(correlation(other, 0, 0)), 4);
  for (const int64_t shift : {1, 2, 3, 4, 8, 16, 64}) {
    EXPECT_LT(std::abs(correlation(mask, 0, shift)), 4) << shift;
    EXPECT_LT(std::abs(correlation(mask, shift, 0)), 4) << shift;
  }
}

TEST_P(OpTest, LoraExpandBackwardEqualsItsGemms) {
  if (GetParam().gpu && (!is_half_precision(dtype()) || device().target().sm < 80)) return;
  constexpr int64_t kRows = 150, kOutputs = 704, kRanks = 56;
  const std::vector<LoraBlock> blocks{{random(584, 16, 1, DType::f32), 0, 0, 2},
                                      {random(40, 32, 1, DType::f32), 584, 16, 0.5F},
                                      {random(64, 8, 1, DType::f32), 640, 48, 1}};
  const Table full = get(random(kOutputs, kRanks));
  Table b(kOutputs, kRanks);
  for (const LoraBlock& block : blocks) {
    for (int64_t i = 0; i < block.d_b.count(); ++i) {
      const int64_t row = block.first_output + i / block.d_b.cols, rank = block.first_rank + i % block.d_b.cols;
      b(row, rank) = full(row, rank);
    }
  }
  const LoraExpandBackward op{random(kRows, kRanks, 1, DType::f32), random(kRows, kOutputs), random(kRows, kRanks),
                              put(b), blocks};
  ASSERT_EQ(can_fuse(device().target(), op), GetParam().gpu);
  Table d_ranks = get(op.d_ranks);
  add(d_ranks, matmul(get(op.d_out), b, Form::nn));
  std::vector<Table> d_bs;
  for (const LoraBlock& block : blocks) {
    Table& d_b = d_bs.emplace_back(matmul(columns_of(get(op.d_out), block.first_output, block.d_b.rows),
                                          columns_of(get(op.ranks), block.first_rank, block.d_b.cols), Form::tn));
    for (double& value : d_b.values) value *= block.scale;
    add(d_b, get(block.d_b));
  }
  run(op);
  EXPECT_TRUE(matches(op.d_ranks, d_ranks));
  for (size_t i = 0; i < blocks.size(); ++i) EXPECT_TRUE(matches(blocks[i].d_b, d_bs[i])) << i;
}

}  // namespace onefit::test
