#include <cmath>
#include <numeric>

#include "harness.h"

namespace onefit::test {

TEST_P(OpTest, TransfersKeepTheirOrder) {
  std::vector<int32_t> values(5 * kMiB);  // more than any buffer on the way
  std::iota(values.begin(), values.end(), 0);
  const Tensor tensor = records(values);
  auto before = device().download<int32_t>(tensor);
  device().upload(tensor, std::vector{-1});
  EXPECT_EQ(read<int32_t>(tensor.head(2)), (std::vector{-1, 1}));
  EXPECT_TRUE(before.get() == values);
}

TEST_P(OpTest, HostMemoryByTransferAndInPlace) {
  const Tensor x = random(500, 512, 1, dtype(), 0);
  const Table before = get(x);
  const HostMemory memory = device().host_memory(x.bytes());
  Tensor host = x;
  host.data = memory.get();
  run(Transfer{host, x});
  run(AwaitTransfers{});
  run(Copy{.out = host, .in = x, .scale = 3, .add = true});
  run(Transfer{x, host});
  run(AwaitTransfers{});
  EXPECT_TRUE(matches(x, {500, 512, [&](int64_t i, int64_t j) { return 4 * before(i, j); }}));
}

TEST_P(OpTest, CopyKeepsIntegers) {
  const std::vector values{1, -2, 16777217, 4, 5, 6};
  const Tensor spaced = blank(2, 3, DType::i32);
  const Tensor out = blank(2, 3, DType::i32, 0);
  run(Copy{spaced, records(values).view(0, 2, 3)});
  run(Copy{out, spaced});
  EXPECT_EQ(read<int32_t>(out), values);
}

TEST_P(OpTest, ReplayRunsOnceEachTime) {
  const Tensor x = put({2, 8, [](int64_t, int64_t) { return 1; }});
  for (int i = 0; i < 3; ++i) device().replay(0, [&] { run(Copy{x, x, 2}); });
  EXPECT_TRUE(matches(x, {2, 8, [](int64_t, int64_t) { return 8; }}));
}

TEST_P(OpTest, CopyConverts) {
  for (const int64_t cols : {5, 64}) {
    const Tensor in = random(7, cols, 1, DType::f32);
    const Table x = get(in);
    for (const DType middle : {DType::f32, DType::bf16, DType::f16}) {
      const Tensor narrow = blank(7, cols, middle);
      const Tensor wide = blank(7, cols, DType::f32);
      run(Copy{narrow, in, 3});
      run(Copy{wide, narrow});
      EXPECT_TRUE(matches(narrow, {7, cols, [&](int64_t i, int64_t j) { return 3 * x(i, j); }}));
      EXPECT_EQ(get(wide).values, get(narrow).values);
    }
  }
}

TEST_P(OpTest, FillRandomIsUniform) {
  const Tensor out = blank(100, 100);
  run(FillRandom{out, 5, 1, 2});
  const std::vector<double> values = get(out).values;
  for (const double bound : {-1.01, 0.0, 1.0, 2.0, 3.01}) {
    EXPECT_NEAR(std::ranges::count_if(values, [=](double x) { return x < bound; }), 2500 * (bound + 1), 200);
  }
}

TEST_P(OpTest, GatherRowsSkipsNegativeIndices) {
  const std::vector indices{3, -1, 0, 3};
  for (const int64_t cols : {3, 64}) {
    for (const bool add : {false, true}) {
      const Tensor table = random(5, cols);
      const Tensor out = random(4, cols);
      const Table from = get(table);
      const Table old = get(out);
      run(GatherRows{out, table, records(indices), add});
      EXPECT_TRUE(matches(out, {4, cols, [&](int64_t i, int64_t j) {
                                  return indices[i] < 0 ? old(i, j) : from(indices[i], j) + (add ? old(i, j) : 0);
                                }}));
    }
  }
  const Tensor tokens = records(std::vector{1, 2, 3, 4});
  run(GatherRows{tokens, records(std::vector{16777217, 0, 0, 9}), records(indices)});
  EXPECT_EQ(read<int32_t>(tokens), (std::vector{9, 2, 16777217, 9}));
}

TEST_P(OpTest, ScatterRowsAdds) {
  for (const DType type : {DType::f32, dtype()}) {
    const std::vector indices{4, 1, 2, type == DType::f32 ? 4 : 0};
    const Tensor table = random(5, 40, 1, type);
    const Tensor in = random(4, 40);
    const Table x = get(in);
    Table expected = get(table);
    for (int64_t i = 0; i < in.count(); ++i)
      expected(indices[i / 40], i % 40) += indices[i / 40] == 2 ? 0 : x.values[i];
    run(ScatterRows{table, in, records(indices), 2});
    EXPECT_TRUE(matches(table, expected));
  }
}

TEST_P(OpTest, AShardOfATablePassesOverOtherRows) {
  const Tensor indices = records(std::vector{9, 11, 12, 10});
  const Tensor table = random(2, 64, 1, DType::f32);  // rows 10 and 11
  const Tensor rows = random(4, 64, 1, DType::f32);
  const Table held = get(table);
  const Table old = get(rows);
  run(ScatterRows{.table = table, .in = rows, .indices = indices, .first = 10});
  const Table sums{2, 64, [&](int64_t i, int64_t j) { return held(i, j) + old(i == 0 ? 3 : 1, j); }};
  EXPECT_TRUE(matches(table, sums));
  run(GatherRows{.out = rows, .table = table, .indices = indices, .first = 10});
  EXPECT_TRUE(
      matches(rows, {4, 64, [&](int64_t i, int64_t j) { return i % 2 == 0 ? old(i, j) : sums(i == 1 ? 1 : 0, j); }}));
}

TEST_P(OpTest, AnOverflowOfFp16IsFlagged) {
  for (const auto& [value, expected] : {std::pair{65504.0, 0}, {-7e4, 3}, {std::nan(""), 3}}) {
    const Tensor wide =
        put({40, 9, [value = value](int64_t i, int64_t j) { return i == 33 && j == 8 ? value : 1; }}, DType::f32);
    const FlagOverflow op{records(std::vector{0}), blank(40, 9, DType::f16), 3};
    run(Copy{op.in, wide});
    run(op);
    EXPECT_EQ(read<int32_t>(op.flag)[0], expected) << value;
  }
}

}  // namespace onefit::test
