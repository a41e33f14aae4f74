#include <array>

#include "delta_net_reference.h"
#include "formulas.h"
#include "ops/delta_net_workspace.h"
#include "ops/kernel_selection.h"

namespace onefit::test {
namespace {

constexpr float kNormEpsilon = 1e-4F;
constexpr DeltaHeads kQwenHeads{1, 2, 128, 128, 4};
constexpr DeltaHeads kOddHeads{2, 6, 40, 12, 3};

/// Segments by their rows and their parent.
struct DeltaBatch {
  std::vector<int32_t> starts{0}, parents;
  std::vector<int> previous;

  DeltaBatch(std::initializer_list<std::pair<int, int>> segments) {
    for (const auto& [rows, parent] : segments) {
      previous.push_back(parent < 0 ? -1 : starts[parent + 1] - 1);
      for (int i = 1; i < rows; ++i) previous.push_back(starts.back() + i - 1);
      starts.push_back(starts.back() + rows);
      parents.push_back(parent);
    }
  }

  int64_t rows() const { return starts.back(); }
};

/// By default a state keeps a third of itself over a chunk, and so lasts over several.
struct DeltaRegime {
  double a_log = -4;
  double b = 0;
  double key_noise = 1;  ///< Small makes all keys alike, and the triangular system hard.
  double value_size = 1;
};

DeltaNetTables random_delta_inputs(std::mt19937& generator, const DeltaHeads& heads, int64_t rows,
                                   const DeltaRegime& regime) {
  std::normal_distribution<double> normal;
  const auto around = [&](double mean, double deviation) {
    return [=, &normal, &generator](int64_t, int64_t) { return mean + deviation * normal(generator); };
  };
  const Table common(1, heads.channels(), around(0, regime.key_noise < 1 ? 1 : 0));
  const auto projected = [&](int64_t, int64_t col) {
    if (col < heads.v_col(0)) return common(0, col) + regime.key_noise * normal(generator);
    if (col < heads.channels()) return regime.value_size * normal(generator);
    return normal(generator) + (col >= heads.b_col(0) && col < heads.a_col(0) ? regime.b : 0);
  };
  return {{rows, heads.projected_cols(), projected},
          {heads.channels(), heads.taps, around(0, 0.5)},
          {1, heads.value, around(regime.a_log, 0.5)},
          {1, heads.value, around(0, 0.5)},
          {1, heads.value_dim, around(1, 0.2)}};
}

/// The error of some columns over their size, as a whole or, an eighth of it, in their worst row.
double delta_error(const Table& found, const Table& expected, int64_t first = 0, int64_t end = 0) {
  std::vector<double> errors(expected.rows), sizes(expected.rows);
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t col = first; col < (end > 0 ? end : expected.cols); ++col) {
      errors[row] += std::pow(found(row, col) - expected(row, col), 2);
      sizes[row] += std::pow(expected(row, col), 2);
    }
  }
  const double size = std::reduce(sizes.begin(), sizes.end());
  double worst = std::reduce(errors.begin(), errors.end()) / size;
  for (int64_t row = 0; row < expected.rows; ++row)
    worst = std::max(worst, errors[row] / (sizes[row] + size / static_cast<double>(expected.rows)) / 64);
  return std::sqrt(worst);
}

class DeltaNetTest : public OpTest {
 protected:
  /// A few roundings.
  static double tolerance() { return dtype() == DType::f32 ? 1e-5 : dtype() == DType::bf16 ? 0x3p-8 : 0x3p-11; }

  GatedDeltaNet make_op(const DeltaHeads& heads, const DeltaBatch& batch, const DeltaRegime& regime = {}) {
    const DeltaNetTables x = random_delta_inputs(generator(), heads, batch.rows(), regime);
    const SequenceLimits limits{std::ssize(batch.parents), batch.rows(), batch.rows()};
    return {blank(batch.rows(), heads.value_cols()),
            blank(batch.rows(), heads.value_cols()),
            put(x.in),
            {put(x.filter, dtype(), 0), put(x.a_log, DType::f32), put(x.dt_bias, DType::f32), put(x.norm)},
            heads,
            kNormEpsilon,
            {records(batch.starts), records(batch.parents), limits}};
  }

  DeltaNetReference reference_for(const GatedDeltaNet& op, const DeltaBatch& batch) {
    const auto& [filter, a_log, dt_bias, norm] = op.weights;
    return {{get(op.in), get(filter), get(a_log), get(dt_bias), get(norm)}, op.heads, kNormEpsilon, batch.previous};
  }

  void run_on(DeltaNetKernel fast, const GatedDeltaNet& op) {
    const bool is_fast = GetParam().gpu && dtype() != DType::f32 && op.heads.key_dim == 128;
    EXPECT_EQ(select_kernel(op, device().target()), is_fast ? fast : DeltaNetKernel::generic);
    run(op);
  }

  /// `slack` is for the gradients. The output has a quarter of it.
  void check_both_passes(const GatedDeltaNet& op, const DeltaBatch& batch, double slack = 1) {
    const DeltaHeads& heads = op.heads;
    DeltaNetReference reference = reference_for(op, batch);
    run_on(DeltaNetKernel::chunked, op);
    EXPECT_LT(delta_error(get(op.out), reference.out()), std::max(1.0, slack / 4) * tolerance());

    const auto ones = [&](const Tensor& like) {
      return put({like.rows, like.cols, [](int64_t, int64_t) { return 1; }}, DType::f32, 0);
    };
    const auto added = [&](const Tensor& grad) {
      Table sum = get(grad);
      for (double& value : sum.values) --value;
      return sum;
    };
    const auto& [filter, a_log, dt_bias, norm] = op.weights;
    const GatedDeltaNetBackward back{blank(op.in.rows, op.in.cols),
                                     {ones(filter), ones(a_log), ones(dt_bias), ones(norm)},
                                     random(op.out.rows, op.out.cols),
                                     op};
    const Table d_out = get(back.d_out);
    const DeltaNetTables expected = reference.gradients(d_out);
    const GatedDeltaNetBackward frozen{.d_in = blank(op.in.rows, op.in.cols), .d_out = put(d_out), .forward = op};
    run(back);
    run(frozen);
    const double limit = slack * tolerance();
    const std::array edges{
        0, heads.k_col(0), heads.v_col(0), heads.z_col(0), heads.b_col(0), heads.a_col(0), heads.projected_cols()};
    for (const Table& d_in : {get(back.d_in), get(frozen.d_in)}) {
      for (int i = 0; i < 6; ++i)
        EXPECT_LT(delta_error(d_in, expected.in, edges[i], edges[i + 1]), limit) << "qkvzba"[i];
    }
    EXPECT_LT(delta_error(added(back.d_weights.filter), expected.filter), limit);
    EXPECT_LT(delta_error(added(back.d_weights.norm), expected.norm), limit);
    // A few sums, whose terms cancel.
    EXPECT_LT(delta_error(added(back.d_weights.a_log), expected.a_log), 4 * limit);
    EXPECT_LT(delta_error(added(back.d_weights.dt_bias), expected.dt_bias), 4 * limit);
  }
};

INSTANTIATE_TEST_SUITE_P(, DeltaNetTest, testing::ValuesIn(settings()), name_of_setting);

TEST(DeltaNetReference, HasTheGradientsOfItsForwardPass) {
  constexpr DeltaHeads kHeads{1, 2, 3, 2, 3};
  const DeltaBatch batch{{3, -1}, {2, 0}, {1, 0}, {2, -1}};
  std::mt19937 generator(1);  // NOLINT(cert-msc51-cpp): tests repeat
  const DeltaNetTables x = random_delta_inputs(generator, kHeads, batch.rows(), {.a_log = -1});
  const Table d_out(batch.rows(), kHeads.value_cols(), [](int64_t i, int64_t j) { return std::sin(3 * i + j); });
  const DeltaNetTables found = DeltaNetReference(x, kHeads, kNormEpsilon, batch.previous).gradients(d_out);
  using Tables = DeltaNetTables;
  for (const auto part : {&Tables::in, &Tables::filter, &Tables::a_log, &Tables::dt_bias, &Tables::norm}) {
    const Table expected = slope(x.*part, d_out, [&](const Table& moved) {
      DeltaNetTables near = x;
      near.*part = moved;
      return DeltaNetReference(near, kHeads, kNormEpsilon, batch.previous).out();
    });
    EXPECT_LT(delta_error(found.*part, expected), 1e-6);
  }
}

TEST_P(DeltaNetTest, PackedRowsStartFromZero) {
  const DeltaBatch batch{{200, -1}, {1, -1}, {64, -1}, {34, -1}};
  for (const DeltaHeads& heads : {kQwenHeads, kOddHeads}) {
    GatedDeltaNet op = make_op(heads, batch);
    op.sequences.parents = {};
    check_both_passes(op, batch);
  }
}

TEST_P(DeltaNetTest, ChildrenStartFromTheirParentsEnd) {
  const DeltaBatch batch{{65, -1}, {70, 0}, {1, 0}, {2, 0}, {3, -1}, {1, -1}, {4, 5}, {34, -1}, {5, 7}, {3, 7}};
  for (const DeltaHeads& heads : {kQwenHeads, kOddHeads}) check_both_passes(make_op(heads, batch), batch);
}

TEST_P(DeltaNetTest, GroupsOfOneAndOfManyValueHeads) {
  const DeltaBatch batch{{70, -1}};
  for (const DeltaHeads& heads : {DeltaHeads{2, 2, 128, 128, 4}, {1, 6, 128, 128, 4}})
    check_both_passes(make_op(heads, batch), batch);
}

TEST_P(DeltaNetTest, AlikeKeysAndExtremeGates) {
  const DeltaBatch batch{{140, -1}};
  for (const auto& [regime, slack] : {std::pair{DeltaRegime{.b = 4, .key_noise = 0.05}, 8},
                                      {{.a_log = 2.5}, 4},
                                      {{.b = -5}, 1},
                                      {{.value_size = 0.003}, 1},
                                      {{.value_size = 100}, 1}}) {
    SCOPED_TRACE(concat(regime.a_log, " ", regime.b, " ", regime.key_noise, " ", regime.value_size));
    check_both_passes(make_op(kQwenHeads, batch, regime), batch, slack);
  }
}

TEST_P(DeltaNetTest, ALargeRunGoesThroughAFewHeadsAtATime) {
  if (!GetParam().gpu || dtype() == DType::f32) GTEST_SKIP() << "only the chunked kernel does";
  restart(kGiB);
  const DeltaBatch batch{{66, -1}, {5, 0}};
  GatedDeltaNet op = make_op({3, 6, 128, 128, 4}, batch);
  op.sequences.limits.rows = 80'000;
  EXPECT_EQ(ChunkedDeltaWorkspace(op, true).pass_key_heads, 2);
  check_both_passes(op, batch);
}

TEST_P(DeltaNetTest, PrefillAndDecodingThroughPagesEqualTheWhole) {
  constexpr int32_t kPages = 5;
  const DeltaBatch batch{{90, -1}};
  for (const DeltaHeads& heads : {kQwenHeads, kOddHeads}) {
    for (const std::array<int32_t, 9>& steps :
         {std::array{1, 1, 2, 1, 70, 1, 1, 12, 1}, {2, 1, 1, 1, 3, 2, 64, 1, 15}}) {
      const GatedDeltaNet whole = make_op(heads, batch);
      const int64_t row = kDeltaStateAlignment / size_of(dtype());
      const int64_t elements = heads.state_floats() * 4 / size_of(dtype()) + heads.tail_elements() + 2 * row;
      const Tensor pool = blank(2 * kPages, round_up(ceil_div(elements, kPages), row), dtype(), 0);
      std::array tables{records<int32_t>({5, 0, 3, 9, 6}), records<int32_t>({2, 7, 1, 4, 8})};
      int32_t first = 0;
      for (int step = 0; const int32_t rows : steps) {
        GatedDeltaNet op = whole;
        for (Tensor* t : {&op.out, &op.in}) *t = t->row_range(first, rows);
        op.readout = op.out;
        op.positions = records(std::vector(rows, first));
        op.sequences.starts = rows > 1 ? records<int32_t>({0, rows}) : Tensor{};
        op.sequences.parents = {};
        const Tensor before = tables[0];
        if (++step % 3 == 0) std::swap(tables[0], tables[1]);  // a fork
        op.state = {pool, before.view(0, 1, kPages), tables[0].view(0, 1, kPages), row};
        run_on(rows > 1 ? DeltaNetKernel::chunked : DeltaNetKernel::step, op);
        // What a fork has read is not its own to use again.
        for (const int32_t page : step % 3 == 0 ? read<int32_t>(before) : std::vector<int32_t>())
          run(Fill{pool.row_range(page, 1), 0xFF});
        first += rows;
      }
      EXPECT_LT(delta_error(get(whole.out), reference_for(whole, batch).out()), tolerance());
    }
  }
}

TEST_P(DeltaNetTest, ADecodingStepLeavesThePoolAloneForAPaddingRow) {
  const DeltaBatch batch{{1, -1}, {1, -1}};
  GatedDeltaNet op = make_op(kQwenHeads, batch);
  const Tensor pages = random(3, 80 * kKiB, 1, dtype(), 0), table = records<int32_t>({-1, 1});
  const auto page = [&](int index) { return read<std::byte>(pages.row_range(index, 1)); };
  const std::array before{page(0), page(1), page(2)};
  op.sequences.starts = op.sequences.parents = {};
  op.state = {pages.row_range(1, 2), table, table};
  op.positions = records<int32_t>({0, 0});
  run_on(DeltaNetKernel::step, op);
  EXPECT_LT(delta_error(get(op.out), reference_for(op, batch).out()), tolerance());
  EXPECT_TRUE(page(0) == before[0] && page(1) == before[1] && page(2) != before[2]);
}

}  // namespace
}  // namespace onefit::test
