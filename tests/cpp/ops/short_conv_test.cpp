#include <array>

#include "formulas.h"

namespace onefit::test {
namespace {

/// `history[r]` lists the rows of row r's sequence, up to and including r.
Table convolved(const Table& in, const Table& weight, const Table& bias, const std::vector<std::vector<int>>& history) {
  const int64_t channels = weight.rows;
  return {in.rows, channels, [&](int64_t row, int64_t col) {
            double sum = bias(0, col);
            auto seen = history[row].rbegin();
            for (int64_t tap = weight.cols - 1; tap >= 0 && seen != history[row].rend(); --tap, ++seen)
              sum += weight(col, tap) * in(*seen, col) * in(*seen, 2 * channels + col);
            return sum * in(row, channels + col);
          }};
}

struct ConvPacking {
  std::vector<int32_t> starts{0}, parents, positions;
  std::vector<std::vector<int>> history;

  void add(int rows, int parent) {
    std::vector<int> seen = parent < 0 ? std::vector<int>() : history[starts[parent + 1] - 1];
    for (int row = starts.back(); row < starts.back() + rows; ++row) {
      positions.push_back(static_cast<int32_t>(seen.size()));
      seen.push_back(row);
      history.push_back(seen);
    }
    starts.push_back(starts.back() + rows);
    parents.push_back(parent);
  }
};

}  // namespace

TEST_P(OpTest, ShortConvAndItsGradientOverPackedRowsAndSharedPrompts) {
  for (const auto& [channels, taps, longest] : {std::array{8, 3, 70}, {3, 4, 5}, {16, 2, 2}}) {
    ConvPacking packing;
    for (const auto& [rows, parent] :
         {std::pair{longest, -1}, {1, -1}, {3, 1}, {1, 1}, {4, -1}, {1, 4}, {2, 4}, {5, 4}, {2, -1}}) {
      packing.add(rows, parent);
    }
    const int64_t rows = std::ssize(packing.positions);
    const ShortConv op{blank(rows, channels),   random(rows, 3 * channels), random(channels, taps, 1, dtype(), 0),
                       random(1, channels),     records(packing.positions), records(packing.starts),
                       records(packing.parents)};
    const Table in = get(op.in), weight = get(op.weight), bias = get(op.bias);
    run(op);
    EXPECT_TRUE(matches(op.out, convolved(in, weight, bias, packing.history), 4));

    const ShortConvBackward back{blank(rows, 3 * channels), put({channels, taps}, DType::f32, 0),
                                 put({1, channels}, DType::f32), random(rows, channels), op};
    const Table d = get(back.d_out);
    run(back);
    const auto& history = packing.history;
    EXPECT_TRUE(
        matches(back.d_in, slope(in, d, [&](const Table& t) { return convolved(t, weight, bias, history); }), 4));
    const double slack = dtype() == DType::f32 ? 4 : 1600;  // It is fp32, but B * x is rounded.
    EXPECT_TRUE(matches(back.d_weight,
                        slope(weight, d, [&](const Table& t) { return convolved(in, t, bias, history); }), slack));
    EXPECT_TRUE(
        matches(back.d_bias, slope(bias, d, [&](const Table& t) { return convolved(in, weight, t, history); }), 4));
  }
}

TEST_P(OpTest, ShortConvInChunksThroughPagesEqualsTheWhole) {
  for (const auto& [channels, taps] : {std::array{16, 3}, {5, 4}}) {
    ConvPacking packing;
    packing.add(12, -1);
    const ShortConv whole{blank(12, channels), random(12, 3 * channels), random(channels, taps, 1, dtype(), 0),
                          random(1, channels), records(packing.positions)};
    // The state straddles pages, and each step but the decoding ones forks to the other set of them.
    const Tensor pool = blank(8, 16, dtype(), 0);
    std::array tables{records<int32_t>({5, 0, 3}).view(0, 1, 3), records<int32_t>({2, 7, 1}).view(0, 1, 3)};
    int32_t first = 0;
    for (const int32_t rows : {1, 2, 1, 5, 1, 2}) {
      ShortConv op = whole;
      for (Tensor* t : {&op.out, &op.in, &op.positions}) *t = t->row_range(first, rows);
      op.state = {pool, tables[0], tables[0], 8};
      if (rows > 1) {
        op.starts = records<int32_t>({0, rows});
        op.state.write = tables[1];
        std::swap(tables[0], tables[1]);
      }
      run(op);
      first += rows;
    }
    EXPECT_TRUE(matches(whole.out, convolved(get(whole.in), get(whole.weight), get(whole.bias), packing.history), 4));
  }
}

TEST_P(OpTest, ShortConvLeavesThePoolAloneForAPaddingRow) {
  const Tensor pages = random(3, 16, 1, dtype(), 0);
  const Table before = get(pages);
  const Tensor none = records<int32_t>({-1});
  run(ShortConv{.out = blank(1, 8),
                .in = random(1, 24),
                .weight = random(8, 3, 1, dtype(), 0),
                .positions = records<int32_t>({0}),
                .state = {pages.row_range(1, 2), none, none}});
  EXPECT_EQ(get(pages).values, before.values);
}

}  // namespace onefit::test
