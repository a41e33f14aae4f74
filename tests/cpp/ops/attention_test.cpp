#include <cmath>
#include <numeric>

#include "ops/kernel_selection.h"
#include "ops/rope_formulas.h"

namespace onefit::test {
namespace {

struct Shape {
  Heads heads;
  bool has_sinks = false;
  int pairs = heads.dim / 2;  ///< That RoPE rotates.
  float amplitude = 1;
  bool has_fp8_cache = false;
};

/// Every size of head with and without a window, and with the other options in turn.
const std::vector<Shape> kShapes{
    {{4, 2, 2}},
    {{2, 2, 12, 5}, true},
    {{2, 2, 24, 5}},
    {{7, 1, 64}},
    {{6, 3, 64, 100}, true, 24, 1.25F},
    {{2, 1, 64, 0, 0.2F, 3}},
    {{3, 1, 72}},
    {{2, 2, 80, 37}, true},
    {{2, 1, 96, 0, 0.05F}, false, 48, 1.25F},
    {{2, 2, 96, 70}},
    {{8, 2, 128}, true},
    {{2, 2, 128, 37}, false, 3},
    {{2, 1, 128, 150, 0.2F, 3}},
    {{11, 1, 128}},
    {{4, 1, 256}, false, 32},
    {{4, 2, 256, 40, 0.1F, 3}, true},
    {{2, 1, 512}},
    {{2, 2, 512, 90}, true},
};

std::string describe(const Heads& heads) {
  return concat(heads.query, " / ", heads.kv, " heads of ", heads.dim, ", window ", heads.window);
}

Table columns(const Table& x, int64_t first, int64_t count) {
  return {x.rows, count, [&](int64_t i, int64_t j) { return x(i, first + j); }};
}

/// Keys and values as an FP8 cache keeps them: four significant bits, down to 2^-13 of the largest power of two in the
/// vector.
Table as_cached(Table qkv, const Shape& shape) {
  const int dim = shape.heads.dim;
  for (int64_t first = 0; shape.has_fp8_cache && first < std::ssize(qkv.values); first += dim) {
    if (first % qkv.cols < shape.heads.query_cols()) continue;
    const auto vector = std::span(qkv.values).subspan(first, dim);
    const int top = std::ilogb(std::ranges::max(vector, {}, [](double x) { return std::abs(x); }));
    for (double& x : vector) {
      const int last_bit = std::max(std::ilogb(x), top - 13) - 3;
      x = std::ldexp(std::nearbyint(std::ldexp(x, -last_bit)), last_bit);
    }
  }
  return qkv;
}

/// Attention and its gradients, from the definition.
struct Reference {
  Reference(const Table& qkv, Table d_out, const Heads& heads, Table sinks)
      : qkv(qkv), d_out(std::move(d_out)), heads(heads), sinks(std::move(sinks)) {}

  /// One query at `position`, whose sequence has the rows `keys` as far as it sees.
  void attend(int64_t row, std::span<const int> keys, int64_t position) {
    if (heads.window > 0) keys = keys.subspan(std::max<int64_t>(0, position + 1 - heads.window));
    for (int64_t head = 0; head < heads.query; ++head) attend_head(row, keys, head);
  }

  Table qkv, d_out;
  Heads heads;
  Table sinks;  ///< Empty without them.
  Table out{qkv.rows, heads.query_cols()}, lse{qkv.rows, heads.query};
  Table d_qkv{qkv.rows, qkv.cols}, d_sinks{1, heads.query};

 private:
  void attend_head(int64_t row, std::span<const int> keys, int64_t head) {
    const double scale = heads.query_scale > 0 ? heads.query_scale : 1 / std::sqrt(heads.dim);
    const double cap = heads.score_cap;
    const int64_t q = head * heads.dim;
    const int64_t k = heads.query_cols() + head / (heads.query / heads.kv) * heads.dim;
    const int64_t v = k + heads.kv_cols();
    const auto dot = [this](const double& a, const double& b) {
      return std::inner_product(&a, &a + heads.dim, &b, 0.0);
    };
    const auto add = [this](double& to, double factor, const double& from) {
      for (int i = 0; i < heads.dim; ++i) (&to)[i] += factor * (&from)[i];
    };
    std::vector<double> p;
    std::vector<double> slopes;
    for (const int key : keys) {
      const double score = scale * dot(qkv(row, q), qkv(key, k));
      p.push_back(std::exp(cap > 0 ? cap * std::tanh(score / cap) : score));
      slopes.push_back(cap > 0 ? scale / std::pow(std::cosh(score / cap), 2) : scale);
    }
    const double sink = sinks.values.empty() ? 0 : std::exp(sinks(0, head));
    const double total = std::accumulate(p.begin(), p.end(), sink);
    lse(row, head) = std::log(total);
    for (size_t i = 0; i < keys.size(); ++i) add(out(row, q), p[i] / total, qkv(keys[i], v));
    if (d_out.values.empty()) return;
    const double delta = dot(d_out(row, q), out(row, q));
    d_sinks(0, head) -= sink / total * delta;
    for (size_t i = 0; i < keys.size(); ++i) {
      const double d_score = slopes[i] * p[i] / total * (dot(d_out(row, q), qkv(keys[i], v)) - delta);
      add(d_qkv(row, q), d_score, qkv(keys[i], k));
      add(d_qkv(keys[i], k), d_score, qkv(row, q));
      add(d_qkv(keys[i], v), p[i] / total, d_out(row, q));
    }
  }
};

std::vector<int> run_of(int first, int end) {
  std::vector<int> rows(end - first);
  std::iota(rows.begin(), rows.end(), first);
  return rows;
}

/// In each segment the rows from 10 to 100 see each other, and so do the last three.
std::vector<int> spans_in(const std::vector<int>& starts) {
  std::vector<int> lookahead;
  for (size_t i = 1; i < starts.size(); ++i) {
    const int length = starts[i] - starts[i - 1];
    for (int row = 0; row < length; ++row)
      lookahead.push_back(row >= length - 3 ? length - 1 - row
                          : row >= 10       ? std::max(0, std::min(100, length) - 1 - row)
                                            : 0);
  }
  return lookahead;
}

struct Packing {
  std::vector<int> starts;
  std::vector<int> parents{};
  bool has_spans = false;
  int64_t most_rows = starts.back();  ///< With few, the backward pass divides a group's heads among blocks.
};

/// Sequences in shuffled pages, whose tokens are the rows of one matrix.
struct Cached {
  /// Its first `shared` tokens, in whole pages, are those of the sequence before.
  void add(int length, int shared = 0) {
    std::vector<int> own = shared > 0 ? rows.back() : std::vector<int>();
    own.resize(shared);
    for (int position = shared; position < length; ++position) {
      if (position % kPageTokens == 0) ++used_pages;
      own.push_back(static_cast<int>(slots.size()));
      slots.push_back(used_pages * 37 % kPages * kPageTokens + position % kPageTokens);
      positions.push_back(position);
    }
    rows.push_back(own);
  }

  /// Appends a sequence's page table, without the pages that no query from `position` on sees.
  void add_table(size_t sequence, int position, const Heads& heads) {
    page_starts.push_back(static_cast<int>(pages.size()));
    for (int first = 0; first < std::ssize(rows[sequence]); first += kPageTokens) {
      const bool is_seen = first + kPageTokens > heads.first_visible(position);
      pages.push_back(is_seen ? slots[rows[sequence][first]] / kPageTokens : -1000000);
    }
  }

  static constexpr int kPages = 211;
  int used_pages = 0;
  std::vector<std::vector<int>> rows;
  std::vector<int> slots, positions, pages, page_starts;
};

class AttentionTest : public OpTest {
 protected:
  /// What must run on a GPU, written out apart from the engine's own rule.
  AttentionKernel expected_kernel(const Heads& heads, bool may_use_wgmma) {
    if (dtype() == DType::f32 || heads.dim < 24) return AttentionKernel::generic;
    const bool is_hopper = may_use_wgmma && device().target().sm == 90 && dtype() == DType::bf16;
    const bool has_size = heads.dim == 256 || (heads.score_cap == 0 && (heads.dim == 64 || heads.dim == 128));
    return is_hopper && has_size ? AttentionKernel::sm90a : AttentionKernel::flash;
  }

  AttentionKernel expected_backward_kernel(const Heads& heads, bool has_spans) {
    const bool is_padded = heads.dim >= 72 && heads.dim <= 96 && heads.score_cap == 0;
    return is_padded ? expected_kernel({heads.query, heads.kv, 128}, true) : expected_kernel(heads, !has_spans);
  }

  double relative_error(const Tensor& actual, const Table& expected) {
    const Table found = get(actual);
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < found.values.size(); ++i) {
      errors += std::pow(found.values[i] - expected.values[i], 2);
      squares += std::pow(expected.values[i], 2);
    }
    return std::sqrt(errors / squares);
  }

  /// A few elements are far off, so `matches` alone would pass an error of a few percent in all of them.
  testing::AssertionResult matches_overall(const Tensor& actual, const Table& expected, double slack) {
    const double error = relative_error(actual, expected);
    const double bound = dtype() == DType::bf16 ? 0x1p-7 : dtype() == DType::f16 ? 0x1p-9 : 1e-5;
    return error <= bound ? matches(actual, expected, slack) : testing::AssertionFailure() << "off by " << error;
  }

  Tensor sinks_for(const Shape& shape) {
    return shape.has_sinks ? random(1, shape.heads.query, 2, DType::f32) : Tensor{};
  }
  Table get_if(const Tensor& tensor) { return tensor ? get(tensor) : Table(0, 0); }

  Rope rope_for(const Shape& shape, const Tensor& qkv, const std::vector<int>& positions) {
    Rope rope = in_place(qkv, records(positions), records(frequencies_of(shape.pairs)), shape.heads);
    rope.amplitude = shape.amplitude;
    return rope;
  }

  static Table with_rope(const Shape& shape, const Table& qkv, const std::vector<int>& positions) {
    return rotated(qkv, positions, shape.heads.dim, shape.pairs, qkv.cols - shape.heads.kv_cols(), shape.amplitude);
  }

  static Table pick(const Table& x, const std::vector<int>& rows) {
    return {std::ssize(rows), x.cols, [&](int64_t i, int64_t j) { return x(rows[i], j); }};
  }

  static std::vector<int> pick(const std::vector<int>& values, const std::vector<int>& rows) {
    std::vector<int> picked(rows.size());
    std::ranges::transform(rows, picked.begin(), [&](int row) { return values[row]; });
    return picked;
  }

  void compare_packed(const Shape& shape, const Packing& packing);
  void compare_prefill(const Shape& shape, bool has_spans);
  void compare_decoding(const Shape& shape, Cached cached, const std::vector<std::pair<int, int>>& queries,
                        const std::vector<SharedPrefix>& shared, bool appends);
  void compare_long_context(const Heads& heads, bool has_needle);

  /// For an FP8 cache they differ in size, so that each vector's own scale matters.
  Table random_tokens(const Shape& shape, const Cached& cached) {
    const Heads& heads = shape.heads;
    Table qkv = get(random(std::ssize(cached.slots), heads.query_cols() + 2 * heads.kv_cols()));
    if (!shape.has_fp8_cache) return qkv;
    return {qkv.rows, qkv.cols,
            [&](int64_t i, int64_t j) { return std::ldexp(qkv(i, j), -static_cast<int>((i + j / heads.dim) % 3)); }};
  }

  /// Fills a cache with all rows of `qkv` but those that are `left_out`.
  Tensor fill_cache(const Shape& shape, const Cached& cached, const Table& qkv, const std::vector<int>& left_out = {}) {
    std::vector<int> slots = cached.slots;
    for (const int row : left_out) slots[row] = -1;
    Rope rope = rope_for(shape, put(qkv), cached.positions);
    rope.cache = blank(Cached::kPages, shape.heads.page_size());
    if (shape.has_fp8_cache) {
      const Heads& heads = shape.heads;
      rope.cache = {rope.cache.data, DType::e4m3, Cached::kPages, heads.fp8_page_size(), heads.fp8_page_size()};
    }
    rope.slots = records(slots);
    run(rope);
    return rope.cache;
  }
};

void AttentionTest::compare_packed(const Shape& shape, const Packing& packing) {
  const Heads& heads = shape.heads;
  const auto& [starts, parents, has_spans, most_rows] = packing;
  SCOPED_TRACE(concat(describe(heads), ", rows ", starts.back(), ", parents ", parents.size(), ", spans ", has_spans));
  const Arena::Scope scope(device().arena());
  const int64_t rows = starts.back();
  const Tensor qkv = random(rows, heads.query_cols() + 2 * heads.kv_cols());
  const Tensor d_out = random(rows, heads.query_cols(), 1, dtype(), 16);
  const Tensor sinks = sinks_for(shape);
  const std::vector<int> lookahead = has_spans ? spans_in(starts) : std::vector<int>(rows);

  Reference expected(get(qkv), get(d_out), heads, get_if(sinks));
  int64_t longest = 0;
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    const int parent = parents.empty() ? -1 : parents[i];
    std::vector<int> keys = parent < 0 ? std::vector<int>() : run_of(starts[parent], starts[parent + 1]);
    int64_t position = std::ssize(keys);
    std::ranges::copy(run_of(starts[i], starts[i + 1]), std::back_inserter(keys));
    for (int row = starts[i]; row < starts[i + 1]; ++row, ++position)
      expected.attend(row, std::span(keys).first(position + 1 + lookahead[row]), position);
    longest = std::max(longest, position);
  }

  std::vector<int> positions = run_of(100000, 100000 + starts.back());
  const Rope rope = rope_for(shape, qkv, positions);
  const Sequences sequences{records(starts), parents.empty() ? Tensor{} : records(parents), {20, most_rows, longest}};
  const Attention op{blank(rows, d_out.cols),
                     blank(rows, heads.query, DType::f32, 0),
                     rope.q,
                     rope.k,
                     rope.v,
                     sequences,
                     heads,
                     sinks,
                     has_spans ? records(lookahead) : Tensor{}};
  AttentionBackward backward{blank(rows, op.q.cols), blank(rows, op.k.cols), blank(rows, op.v.cols, dtype(), 0), d_out,
                             op};
  if (sinks) backward.d_sinks = put({1, heads.query}, DType::f32);
  EXPECT_EQ(select_kernel(op, device().target()), expected_kernel(heads, !has_spans));
  EXPECT_EQ(select_kernel(backward, device().target()), expected_backward_kernel(heads, has_spans));
  run(op);
  run(backward);
  const double of_fp32 = dtype() == DType::f32 ? 1 : 400;
  EXPECT_TRUE(matches_overall(op.out, expected.out, 4));
  EXPECT_TRUE(matches(op.lse, expected.lse, of_fp32 / 4 + 1));
  // dS has dO · O taken from the rounded O, which weighs most in a row that sees few keys.
  EXPECT_TRUE(matches_overall(backward.d_q, columns(expected.d_qkv, 0, op.q.cols), 32));
  EXPECT_TRUE(matches_overall(backward.d_k, columns(expected.d_qkv, op.q.cols, op.k.cols), 32));
  EXPECT_TRUE(matches_overall(backward.d_v, columns(expected.d_qkv, op.q.cols + op.k.cols, op.v.cols), 16));
  if (sinks) {
    EXPECT_TRUE(matches(backward.d_sinks, expected.d_sinks, 16 * of_fp32));
  }

  run(AttentionBackward{op.q, op.k, op.v, d_out, op, rope});
  for (int& position : positions) position = -position;
  EXPECT_TRUE(matches_overall(qkv, with_rope(shape, expected.d_qkv, positions), 32)) << "in place, through RoPE";
}

void AttentionTest::compare_prefill(const Shape& shape, bool has_spans) {
  const Heads& heads = shape.heads;
  SCOPED_TRACE(concat(describe(heads), ", spans ", has_spans));
  const Arena::Scope scope(device().arena());
  Cached cached;
  std::vector<int> starts{0}, rows;
  const std::vector<std::pair<int, int>> chunks{{0, 2}, {0, 150}, {23, 40}, {531, 601}};
  for (const auto& [begin, end] : chunks) {
    cached.add(end);
    cached.add_table(cached.rows.size() - 1, begin, heads);
    rows.insert(rows.end(), cached.rows.back().begin() + begin, cached.rows.back().end());
    starts.push_back(static_cast<int>(rows.size()));
  }
  const Table qkv = random_tokens(shape, cached);
  const Tensor sinks = sinks_for(shape);
  const std::vector<int> lookahead = has_spans ? spans_in(starts) : std::vector<int>(rows.size());
  const Rope rope = rope_for(shape, put(qkv), cached.positions);
  run(rope);
  Reference expected(as_cached(get(rope.out), shape), {0, 0}, heads, get_if(sinks));
  for (size_t i = 0; i < chunks.size(); ++i) {
    for (int at = starts[i]; at < starts[i + 1]; ++at) {
      const int position = cached.positions[rows[at]];
      expected.attend(rows[at], std::span(cached.rows[i]).first(position + 1 + lookahead[at]), position);
    }
  }
  const Tensor q = put(columns(pick(expected.qkv, rows), 0, heads.query_cols()));
  const PagedPrefill op{.out = blank(q.rows, q.cols),
                        .q = q,
                        .cache = fill_cache(shape, cached, qkv),
                        .positions = records(pick(cached.positions, rows)),
                        .page_starts = records(cached.page_starts),
                        .pages = records(cached.pages),
                        .sequences = {records(starts), {}, {6, 256, 640}},
                        .heads = heads,
                        .sinks = sinks,
                        .lookahead = has_spans ? records(lookahead) : Tensor{}};
  EXPECT_EQ(select_kernel(op, device().target()), expected_kernel(heads, !has_spans));
  run(op);
  EXPECT_TRUE(matches_overall(op.out, pick(expected.out, rows), 8));
}

/// A query is a sequence and a position. If the op `appends`, their keys reach the cache through its RoPE.
void AttentionTest::compare_decoding(const Shape& shape, Cached cached, const std::vector<std::pair<int, int>>& queries,
                                     const std::vector<SharedPrefix>& shared, bool appends) {
  const Heads& heads = shape.heads;
  SCOPED_TRACE(describe(heads));
  const Arena::Scope scope(device().arena());
  const Table qkv = random_tokens(shape, cached);
  const Tensor sinks = sinks_for(shape);
  Reference expected(as_cached(with_rope(shape, qkv, cached.positions), shape), {0, 0}, heads, get_if(sinks));
  std::vector<int> rows;
  for (const auto& [sequence, position] : queries) {
    rows.push_back(cached.rows[sequence][position]);
    cached.add_table(sequence, position, heads);
    expected.attend(rows.back(), std::span(cached.rows[sequence]).first(position + 1), position);
  }
  Rope rope = rope_for(shape, put(pick(qkv, rows)), pick(cached.positions, rows));
  rope.cache = fill_cache(shape, cached, qkv, appends ? rows : std::vector<int>());
  rope.slots = records(pick(cached.slots, rows));
  PagedAttention op{.out = blank(rope.q.rows, rope.q.cols),
                    .q = rope.q,
                    .cache = rope.cache,
                    .positions = rope.positions,
                    .page_starts = records(cached.page_starts),
                    .pages = records(cached.pages),
                    .heads = heads,
                    .max_length = 2048,
                    .shared = shared.empty() || heads.window > 0 ? Tensor{} : records(shared),
                    .sinks = sinks};
  appends ? void(op.rope = NormRope{rope}) : run(rope);
  EXPECT_EQ(select_kernel(op), expected_kernel(heads, false));
  run(op);
  EXPECT_TRUE(matches_overall(op.out, pick(expected.out, rows), 8));
}

/// Gives token 0 about half of the last token's attention. All other values get a mean of one, so that their many tiny
/// shares add up.
Table with_needle(Table qkv, const Heads& heads, int length) {
  const std::span key = std::span(qkv.values).subspan(heads.query_cols(), heads.dim);
  const double score = std::inner_product(key.begin(), key.end(), key.begin(), 0.0) / std::sqrt(heads.dim);
  for (int64_t col = 0; col < heads.query_cols(); ++col)
    qkv(qkv.rows - 1, col) = key[col % heads.dim] * std::log(length) / score;
  for (int64_t row = 1; row < qkv.rows; ++row) {
    for (int64_t col = qkv.cols - heads.kv_cols(); col < qkv.cols; ++col) qkv(row, col) += 1;
  }
  return qkv;
}

/// The page table names each page but the first many times running. So the test is quick, and yet no stretch of the
/// sequence is like another.
void AttentionTest::compare_long_context(const Heads& heads, bool has_needle) {
  constexpr int kLength = 131072;
  constexpr int kEntries = kLength / kPageTokens;
  constexpr int kDistinct = 200;
  SCOPED_TRACE(concat(describe(heads), ", needle ", has_needle));
  const Arena::Scope scope(device().arena());
  const Shape shape{.heads = heads, .pairs = 0, .has_fp8_cache = true};
  Cached cached;
  cached.add((kDistinct + 1) * kPageTokens);
  std::vector<int> keys;
  for (int entry = 0; entry < kEntries; ++entry) {
    const int first = static_cast<int>(ceil_div(entry * kDistinct, kEntries)) * kPageTokens;
    cached.pages.push_back(cached.slots[first] / kPageTokens);
    std::ranges::copy(run_of(first, first + kPageTokens), std::back_inserter(keys));
  }
  Table qkv = random_tokens(shape, cached);
  if (has_needle) qkv = get(put(with_needle(qkv, heads, kLength)));
  const auto attend = [&](const Table& tokens) {
    Reference reference(tokens, {0, 0}, heads, {0, 0});
    reference.attend(keys.back(), keys, kLength - 1);
    return pick(reference.out, {keys.back()});
  };
  const Table rounded = attend(as_cached(qkv, shape));
  const Table exact = attend(qkv);

  const PagedAttention decoding{.out = blank(1, heads.query_cols()),
                                .q = put(columns(pick(qkv, {keys.back()}), 0, heads.query_cols())),
                                .cache = fill_cache(shape, cached, qkv),
                                .positions = records(std::vector{kLength - 1}),
                                .page_starts = records(std::vector{0}),
                                .pages = records(cached.pages),
                                .heads = heads,
                                .max_length = kLength};
  const PagedPrefill prefill{.out = blank(1, heads.query_cols()),
                             .q = decoding.q,
                             .cache = decoding.cache,
                             .positions = decoding.positions,
                             .page_starts = decoding.page_starts,
                             .pages = decoding.pages,
                             .sequences = {records(std::vector{0, 1}), {}, {1, 256, kLength}},
                             .heads = heads};
  run(decoding);
  run(prefill);
  for (const auto& [name, out] : {std::pair{"decoding", decoding.out}, {"prefill", prefill.out}}) {
    EXPECT_LT(relative_error(out, rounded), dtype() == DType::bf16 ? 0x1p-7 : 0x1p-9) << name;
    EXPECT_LT(relative_error(out, exact), 0x1p-4) << name << " is further from fp32 than one rounding to FP8";
  }
}

TEST_P(AttentionTest, PackedRowsAndTheirGradient) {
  for (const Shape& shape : kShapes) compare_packed(shape, {{0, 1, 151, 168, 238}});
}

TEST_P(AttentionTest, ChildrenReadTheirParent) {
  for (const Shape& shape : kShapes)
    compare_packed(shape, {{0, 9, 142, 143, 213, 230, 233, 250, 260}, {-1, -1, 1, 1, 1, -1, 5, -1}});
}

TEST_P(AttentionTest, NonCausalSpans) {
  for (const Shape& shape : kShapes) compare_packed(shape, {{0, 2, 150, 190}, {-1, -1, 1}, true});
}

// The kernels reuse their stages only in longer sequences, and sharp scores make the largest one jump.
TEST_P(AttentionTest, LongSequences) {
  if (dtype() == DType::f32) GTEST_SKIP() << "for the kernels on tensor cores";
  const Packing packing{{0, 520, 650, 1033, 1100}, {-1, 0, 0, -1}, false, 31000};
  for (const Heads& heads :
       {Heads{5, 1, 64}, {1, 1, 64, 300, 0.4F}, {2, 1, 128, 0, 0.3F}, {2, 1, 128, 260}, {2, 1, 256, 400}})
    compare_packed({heads}, packing);
  compare_packed({{2, 1, 96}}, packing);
  compare_packed({{2, 2, 72}}, {{0, 600, 790}, {-1, -1}, true});
}

TEST_P(AttentionTest, PrefillReadsPages) {
  for (const Shape& shape : kShapes) {
    for (const bool has_spans : {false, true}) compare_prefill(shape, has_spans);
  }
}

TEST_P(AttentionTest, DecodingAppendsAndReadsPages) {
  Cached cached;
  std::vector<std::pair<int, int>> queries;
  for (const int length : {1, 16, 17, 100, 1300}) {
    queries.emplace_back(cached.rows.size(), length - 1);
    cached.add(length);
  }
  for (const Shape& shape : kShapes) compare_decoding(shape, cached, queries, {}, true);
}

TEST_P(AttentionTest, DecodingRowsShareAPrefix) {
  Cached cached;
  std::vector<std::pair<int, int>> queries;
  std::vector<SharedPrefix> shared;
  for (const SharedPrefix group : {SharedPrefix{0, 1, 0}, {1, 2, 1}, {3, 11, 41}, {14, 1, 0}, {15, 35, 3}}) {
    for (int member = 0; member < group.rows; ++member) {
      const int length = group.pages * kPageTokens + 1 + member * 7 % 20;
      queries.emplace_back(cached.rows.size(), length - 1);
      cached.add(length, member > 0 ? group.pages * kPageTokens : 0);
      shared.push_back(group);
    }
  }
  for (const Shape& shape : kShapes) compare_decoding(shape, cached, queries, shared, true);
}

TEST_P(AttentionTest, DecodingTakesSeveralQueriesOfASequence) {
  Cached cached;
  std::vector<std::pair<int, int>> queries;
  std::vector<SharedPrefix> shared;
  for (const int first : {0, 158, 320}) {
    const SharedPrefix group{static_cast<int>(queries.size()), 4, first / kPageTokens};
    for (int i = 0; i < group.rows; ++i) queries.emplace_back(cached.rows.size(), first + i);
    shared.insert(shared.end(), group.rows, group);
    cached.add(first + group.rows);
  }
  for (const Shape& shape : kShapes) compare_decoding(shape, cached, queries, shared, false);
}

// With no rotation the oracle and the kernel round the very same numbers.
TEST_P(AttentionTest, Fp8CacheInPrefillAndDecoding) {
  Cached cached;
  std::vector<std::pair<int, int>> queries;
  std::vector<SharedPrefix> shared;
  for (const auto& [length, group] :
       {std::pair{1, SharedPrefix{0, 1, 0}}, {700, {1, 1, 0}}, {161, {2, 2, 10}}, {190, {2, 2, 10}}}) {
    queries.emplace_back(cached.rows.size(), length - 1);
    cached.add(length, std::ssize(shared) > group.first_row ? group.pages * kPageTokens : 0);
    shared.push_back(group);
  }
  for (Shape shape : kShapes) {
    shape.has_fp8_cache = true;
    shape.pairs = 0;
    compare_prefill(shape, false);
    compare_decoding(shape, cached, queries, shared, true);
  }
}

TEST_P(AttentionTest, Fp8CacheAt131072Keys) {
  for (const Heads& heads : {Heads{3, 1, 64}, {4, 1, 128}, {2, 1, 256}}) {
    for (const bool has_needle : {false, true}) compare_long_context(heads, has_needle);
  }
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest, testing::ValuesIn(settings()), name_of_setting);

}  // namespace
}  // namespace onefit::test
