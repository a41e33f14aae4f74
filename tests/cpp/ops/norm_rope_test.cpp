#include "formulas.h"
#include "ops/rope_formulas.h"

namespace onefit::test {
namespace {

struct NormRopeCase {
  Heads heads;
  int pairs = 0;
  bool is_spaced = false;
  bool values_are_keys = false;
  bool has_weights = true;
  float beta = 0;

  int64_t query_cols() const { return (is_spaced ? 2 : 1) * heads.query_cols(); }
  int64_t cols() const { return query_cols() + (values_are_keys ? 1 : 2) * heads.kv_cols(); }
};

constexpr int32_t kPeriod = 100;
constexpr float kAmplitude = 1.25F;

/// The values are normalised if they are the keys. Gains are the weights plus one.
Table norm_rope_of(const NormRopeCase& each, const Table& x, const Table& query_weight, const Table& key_weight,
                   const std::vector<int>& positions) {
  const Heads& heads = each.heads;
  const int64_t rotary = heads.query_cols() + heads.kv_cols();
  const Table packed(x.rows, rotary + heads.kv_cols(), [&](int64_t i, int64_t j) {
    if (j < heads.query_cols()) return x(i, each.is_spaced ? j + j / heads.dim * heads.dim : j);
    return x(i, each.query_cols() + (j - heads.query_cols()) % (x.cols - each.query_cols()));
  });
  const Table normal = normalised(packed, {1, heads.dim, [](int64_t, int64_t) { return 1; }}, false);
  const Table normed(x.rows, packed.cols, [&](int64_t i, int64_t j) {
    if (j >= rotary) return (each.values_are_keys ? normal : packed)(i, j);
    const bool is_query = j < heads.query_cols();
    const int periods = positions[i] / kPeriod;
    const double gain = 1 + (is_query ? query_weight : key_weight)(0, j % heads.dim);
    return (each.has_weights ? normal(i, j) * gain : packed(i, j)) *
           (is_query ? 1 + each.beta * std::log1p(periods) : 1);
  });
  return rotated(normed, positions, heads.dim, each.pairs, rotary, kAmplitude);
}

NormRope make_norm_rope(const NormRopeCase& each, const Tensor& out, const Tensor& x, const Tensor& positions,
                        const Tensor& frequencies) {
  const int64_t kv = each.heads.kv_cols();
  NormRope op{.rope = in_place(out, positions, frequencies, each.heads),
              .epsilon = 1e-3F,
              .gain_offset = 1,
              .norms_values = each.values_are_keys,
              .temperature = {each.beta, kPeriod}};
  op.rope.q = x.col_range(0, each.query_cols());
  op.rope.k = x.col_range(each.query_cols(), kv);
  op.rope.v = x.col_range(x.cols - kv, kv);
  op.rope.amplitude = kAmplitude;
  return op;
}

}  // namespace

TEST_P(OpTest, NormRopeAndItsGradient) {
  const std::vector positions{0, 731};
  for (const NormRopeCase& each : {NormRopeCase{{3, 1, 6}, 2},
                                   {{2, 1, 64}, 8, true},
                                   {{1, 1, 96}, 48, false, true},
                                   {{3, 0, 32}, 16},
                                   {{7, 1, 96}, 24},
                                   {{7, 1, 256}, 128},
                                   {{2, 2, 16}, 8, false, false, false, 0.3F}}) {
    const Heads& heads = each.heads;
    const Tensor in = random(2, each.cols()), out = blank(2, heads.query_cols() + 2 * heads.kv_cols());
    const Tensor query_weight = random(1, heads.dim), key_weight = random(1, heads.dim), d_out = random(2, out.cols);
    NormRopeBackward back{
        {}, {}, d_out, make_norm_rope(each, out, in, records(positions), records(frequencies_of(each.pairs)))};
    if (each.has_weights) {
      back.forward.query_weight = query_weight;
      back.forward.key_weight = key_weight;
      back.d_query_weight = put({1, heads.dim}, DType::f32);
      back.d_key_weight = put({1, heads.dim}, DType::f32);
    }
    const Table x = get(in), q = get(query_weight), k = get(key_weight), d = get(d_out);
    run(back.forward);
    EXPECT_TRUE(matches(out, norm_rope_of(each, x, q, k, positions))) << heads.dim;

    Table d_in = slope(x, d, [&](const Table& t) { return norm_rope_of(each, t, q, k, positions); });
    for (int64_t i = 0; each.is_spaced && i < in.count(); ++i) {
      const int64_t col = i % in.cols;
      if (col < each.query_cols() && col / heads.dim % 2 == 1) d_in.values[i] = x.values[i];  // left as it was
    }
    run(back);
    EXPECT_TRUE(matches(in, d_in)) << heads.dim;
    if (!each.has_weights) continue;
    EXPECT_TRUE(matches(back.d_query_weight,
                        slope(q, d, [&](const Table& t) { return norm_rope_of(each, x, t, k, positions); })));
    EXPECT_TRUE(matches(back.d_key_weight,
                        slope(k, d, [&](const Table& t) { return norm_rope_of(each, x, q, t, positions); })));

    run(Copy{in, put(x, dtype())});
    run(NormRopeBackward{{}, {}, d_out, back.forward});
    EXPECT_TRUE(matches(in, d_in)) << heads.dim << ", with frozen norms";
  }
}

TEST_P(OpTest, NormRopeAfterAttentionsBackwardPassEqualsTheTwoOpsInTurn) {
  constexpr int kRows = 45;
  std::vector<int> positions(kRows);
  for (int i = 0; i < kRows; ++i) positions[i] = 7 * i;
  const Sequences sequences{records(std::vector{0, 3, 24, kRows}), {}, {3, kRows, kRows}};
  for (const NormRopeCase& each : {NormRopeCase{{3, 1, 64}, 8, true}, {{10, 2, 128}, 64}, {{2, 1, 96}, 48}}) {
    const Heads& heads = each.heads;
    const Table x = get(random(kRows, each.cols()));
    const Tensor in = put(x, dtype()), qkv = blank(kRows, heads.query_cols() + 2 * heads.kv_cols());
    NormRope forward = make_norm_rope(each, qkv, in, records(positions), records(frequencies_of(each.pairs)));
    forward.query_weight = random(1, heads.dim, 0.3);
    forward.key_weight = random(1, heads.dim, 0.3);
    const Rope parts = in_place(qkv, {}, {}, heads);
    const Attention attention{blank(kRows, parts.q.cols),
                              blank(kRows, heads.query, DType::f32, 0),
                              parts.q,
                              parts.k,
                              parts.v,
                              sequences,
                              heads};
    AttentionBackward backward{parts.q, parts.k, parts.v, random(kRows, parts.q.cols), attention};
    const NormRopeBackward norm_backward{{}, {}, qkv, forward};
    const auto run_attention = [&] {
      run(Copy{in, put(x, dtype())});
      run(forward);
      run(attention);
      run(backward);
    };
    run_attention();
    run(norm_backward);
    const Table expected = get(in);
    backward.norm_rope = norm_backward;
    run_attention();
    EXPECT_TRUE(matches(in, expected, 6)) << heads.dim;
  }
}

TEST_P(OpTest, GemmWithNormRopeEpilogue) {
  const int rows = dtype() == DType::bf16 ? 2800 : 40;  // enough for the sm_90a kernel
  std::vector<int> positions(rows);
  for (int i = 0; i < rows; ++i) positions[i] = 3 * i;
  for (const NormRopeCase& each : {NormRopeCase{{45, 1, 64}, 32}, {{16, 4, 128}, 64}}) {
    const Arena::Scope scope(device().arena());
    const bool keeps = each.heads.dim == 128;
    const Tensor x = random(rows, 72), weight = random(each.cols(), 72), qkv = blank(rows, each.cols());
    NormRope op = make_norm_rope(each, keeps ? blank(rows, qkv.cols) : qkv, qkv, records(positions),
                                 records(frequencies_of(each.pairs)));
    op.query_weight = random(1, each.heads.dim, 0.3);
    op.key_weight = random(1, each.heads.dim, 0.3);
    run(GemmEpilogue<NormRope>{{qkv, x, weight}, op, keeps});
    const Table product = matmul(get(x), get(weight));
    const Table expected = norm_rope_of(each, product, get(op.query_weight), get(op.key_weight), positions);
    EXPECT_TRUE(matches(op.rope.out, expected, 5));
    EXPECT_TRUE(!keeps || matches(qkv, product));
  }
}

TEST_P(OpTest, NormRopeWithSeveralAxesAndItsGradient) {
  const std::vector<std::vector<int>> by_axis{{7, 90}, {0, 31}, {45, 2}};
  for (const NormRopeCase& each : {NormRopeCase{{2, 1, 128}, 64}, {{2, 1, 64}, 8}, {{1, 1, 6}, 3}}) {
    const Tensor in = random(2, each.cols()), out = blank(2, in.cols), d_out = random(2, in.cols);
    const Tensor positions = records(std::vector{7, 0, 45, 90, 31, 2}).view(0, 2, 3);
    NormRope op = make_norm_rope(each, out, in, positions, records(frequencies_of(each.pairs)));
    op.rope.frequencies = put(frequencies_by_axis(3, each.pairs), DType::f32, 0);
    op.query_weight = op.key_weight = random(1, each.heads.dim);
    const Table x = get(in), weight = get(op.key_weight);
    const auto formula = [&](const Table& t) {
      std::vector<Table> turned;
      turned.reserve(by_axis.size());
      for (const std::vector<int>& own : by_axis) turned.push_back(norm_rope_of(each, t, weight, weight, own));
      return Table(2, t.cols, [&](int64_t i, int64_t j) { return turned[j % each.pairs % 3](i, j); });
    };
    run(op);
    EXPECT_TRUE(matches(out, formula(x))) << each.heads.dim;
    const Table d_in = slope(x, get(d_out), formula);
    run(NormRopeBackward{{}, {}, d_out, op});
    EXPECT_TRUE(matches(in, d_in)) << each.heads.dim;
  }
}

TEST_P(OpTest, NormRopeInPlaceWritesTheCache) {
  const std::vector positions{5, 0, 40000};
  const std::vector slots{17, -1, 2};
  for (const NormRopeCase& each : {NormRopeCase{{5, 2, 128}, 64}, {{2, 1, 256}, 32}, {{8, 1, 512}, 256}}) {
    const Heads& heads = each.heads;
    const Tensor qkv = random(3, each.cols());
    NormRope op = make_norm_rope(each, qkv, qkv, records(positions), records(frequencies_of(each.pairs)));
    op.query_weight = random(1, heads.dim);
    op.key_weight = random(1, heads.dim);
    op.rope.cache = put({2, heads.page_size()});
    op.rope.slots = records(slots);
    const Table expected = norm_rope_of(each, get(qkv), get(op.query_weight), get(op.key_weight), positions);
    run(op);
    EXPECT_TRUE(matches(qkv, expected));
    const Table written = get(qkv);
    Table cache(2, heads.page_size());
    for (const int row : {0, 2}) {
      for (int col = 0; col < 2 * heads.kv_cols(); ++col) {
        cache(slots[row] / kPageTokens, heads.page_offset(col / heads.dim, slots[row]) + col % heads.dim) =
            written(row, heads.query_cols() + col);
      }
    }
    EXPECT_EQ(get(op.rope.cache).values, cache.values);
  }
}

TEST_P(OpTest, NormRopeInDecodingEqualsTheTwoOpsInTurn) {
  for (const NormRopeCase& each : {NormRopeCase{{10, 1, 128}, 64},
                                   {{4, 2, 256}, 32, true},
                                   {{8, 1, 512}, 256, false, true},
                                   {{2, 0, 256}, 128},
                                   {{3, 3, 96}, 48, false, false, false, 0.3F}}) {
    const Heads heads{each.heads.query, std::max(each.heads.kv, 1), each.heads.dim};
    const Tensor qkv = blank(3, heads.query_cols() + 2 * each.heads.kv_cols());
    NormRope first = make_norm_rope(each, qkv, random(3, each.cols()), records(std::vector{16, 31, 100}),
                                    records(frequencies_of(each.pairs)));
    if (each.has_weights) {
      first.query_weight = random(1, heads.dim, 0.3);
      first.key_weight = random(1, heads.dim, 0.3);
    }
    first.rope.slots = records(std::vector{16, 47, 132});
    const Table before = get(random(9, heads.page_size()));
    const auto decode = [&](bool is_fused) {
      PagedAttention op{.out = blank(3, heads.query_cols()),
                        .q = qkv.col_range(0, heads.query_cols()),
                        .cache = put(before),
                        .positions = first.rope.positions,
                        .page_starts = records(std::vector{0, 2, 4}),
                        .pages = records(std::vector{0, 1, 0, 2, 0, 3, 4, 5, 6, 7, 8}),
                        .heads = heads,
                        .max_length = 128,
                        .shared = records(std::vector(3, SharedPrefix{0, 3, 1}))};
      if (each.heads.kv > 0) first.rope.cache = op.cache;
      is_fused ? void(op.rope = first) : run(first);
      run(op);
      return op;
    };
    const PagedAttention fused = decode(true), apart = decode(false);
    EXPECT_TRUE(matches(fused.out, get(apart.out), 2)) << heads.dim;
    EXPECT_TRUE(matches(fused.cache, get(apart.cache))) << heads.dim;
  }
}

TEST_P(OpTest, GluAndItsGradient) {
  for (const auto& [cols, interleave] : {std::pair{6, 3}, {32, 16}, {24, 0}}) {
    const bool is_sigmoid = interleave > 0;
    const Glu op{blank(3, cols),
                 random(3, cols),
                 random(3, int64_t{is_sigmoid ? 2 : 1} * cols),
                 interleave,
                 is_sigmoid ? std::nullopt : std::optional(Activation::gelu_tanh),
                 2};
    const auto glu = [&op](const Table& in, const Table& gates) {
      return Table(in.rows, in.cols, [&](int64_t i, int64_t j) {
        if (op.activation) return in(i, j) * activation_of(2 * gates(i, j), *op.activation);
        return in(i, j) /
               (1 + std::exp(-2 * gates(i, (2 * (j / op.interleave) + 1) * op.interleave + j % op.interleave)));
      });
    };
    const Tensor d_out = random(3, cols);
    const Table in = get(op.in), gates = get(op.gate), d = get(d_out);
    run(op);
    EXPECT_TRUE(matches(op.out, glu(in, gates)));
    Table d_gates = slope(gates, d, [&](const Table& t) { return glu(in, t); });
    for (int64_t i = 0; is_sigmoid && i < op.gate.count(); ++i) {
      if (i / interleave % 2 == 0) d_gates.values[i] = gates.values[i];  // left as it was
    }
    const GluBackward back{is_sigmoid ? d_out : op.in, d_out, op};
    run(back);
    EXPECT_TRUE(matches(back.d_in, slope(in, d, [&](const Table& t) { return glu(t, gates); })));
    EXPECT_TRUE(matches(op.gate, d_gates));
  }
}

}  // namespace onefit::test
