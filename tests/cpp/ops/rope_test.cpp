#include "formulas.h"
#include "ops/rope_formulas.h"

namespace onefit::test {

TEST_P(OpTest, RopeAndItsInverse) {
  const std::vector positions{0, 1, 500, 131071};
  for (const Heads& heads : {Heads{4, 2, 2}, {2, 2, 24}, {7, 1, 64}, {3, 0, 72}, {8, 2, 128}, {2, 1, 512}}) {
    const Tensor qkv = random(4, heads.query_cols() + 2 * heads.kv_cols());
    const Table x = get(qkv);
    Rope rope = in_place(qkv, records(positions), records(frequencies_of(heads.dim / 2)), heads);
    run(rope);
    EXPECT_TRUE(matches(qkv, rotated(x, positions, heads.dim, heads.dim / 2, qkv.cols - heads.kv_cols())));
    rope.out = blank(4, qkv.cols);
    rope.inverse = true;
    run(rope);
    EXPECT_TRUE(matches(rope.out, x, 3));
  }
}

TEST_P(OpTest, RopeWithSeveralAxes) {
  const std::vector<std::vector<int>> by_axis{{7, 900}, {0, 31}, {45, 2}};
  for (const auto& [heads, axes] : {std::pair{Heads{2, 2, 72}, 2}, {{2, 1, 128}, 3}, {{1, 1, 6}, 3}}) {
    const int pairs = heads.dim / 2;
    const Tensor qkv = random(2, heads.query_cols() + 2 * heads.kv_cols());
    std::vector<int> positions(size_t{2} * axes);
    for (int i = 0; i < 2 * axes; ++i) positions[i] = by_axis[i % axes][i / axes];
    std::vector<Table> turned;
    turned.reserve(axes);
    const Table x = get(qkv);
    for (int axis = 0; axis < axes; ++axis)
      turned.push_back(rotated(x, by_axis[axis], heads.dim, pairs, qkv.cols - heads.kv_cols()));
    Rope rope = in_place(qkv, records(positions).view(0, 2, axes), records(frequencies_of(pairs)), heads);
    rope.frequencies = put(frequencies_by_axis(axes, pairs), DType::f32, 0);
    run(rope);
    EXPECT_TRUE(
        matches(qkv, {2, qkv.cols, [&](int64_t i, int64_t j) { return turned[j % pairs % turned.size()](i, j); }}));
    rope.inverse = true;
    run(rope);
    EXPECT_TRUE(matches(qkv, x, 3));
  }
}

TEST_P(OpTest, GemmWithRopeEpilogue) {
  const int rows = dtype() == DType::bf16 ? 2800 : 40;  // enough for the sm_90a kernel
  std::vector<int> positions(rows);
  for (int i = 0; i < rows; ++i) positions[i] = 40 * i;
  for (const Heads& heads : {Heads{45, 1, 64}, {16, 4, 128}}) {
    const Arena::Scope scope(device().arena());
    const Tensor qkv = blank(rows, heads.query_cols() + 2 * heads.kv_cols());
    const Tensor x = random(rows, 72), weight = random(qkv.cols, 72);
    const int pairs = heads.dim / 2;
    const Tensor bias = heads.dim == 128 ? random(1, qkv.cols, 5) : Tensor{};
    run(GemmEpilogue<Rope>{{.out = qkv, .a = x, .b = weight, .bias = bias},
                           in_place(qkv, records(positions), records(frequencies_of(pairs)), heads)});
    Table product = matmul(get(x), get(weight));
    if (bias) add(product, get(bias));
    EXPECT_TRUE(matches(qkv, rotated(product, positions, heads.dim, pairs, qkv.cols - heads.kv_cols()), 4));
  }
}

TEST_P(OpTest, RopeOfPartOfEachHead) {
  const std::vector positions{0, 3, 500};
  const Heads heads{2, 1, 64};
  for (const int pairs : {3, 24}) {
    const Tensor qkv = random(3, 2 * heads.query_cols());
    const Table x = get(qkv);
    Rope rope = in_place(qkv, records(positions), records(frequencies_of(pairs)), heads);
    rope.out = blank(3, qkv.cols);
    rope.amplitude = 1.5F;
    run(rope);
    EXPECT_TRUE(matches(rope.out, rotated(x, positions, heads.dim, pairs, qkv.cols - heads.kv_cols(), 1.5)));
  }
}

}  // namespace onefit::test
