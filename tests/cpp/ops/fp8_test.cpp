#include <array>

#include "base/e4m3.h"
#include "formulas.h"
#include "ops/kernel_selection.h"

namespace onefit::test {
namespace {

/// From the description of the format.
double e4m3_value(int code) {
  const int exponent = code >> 3 & 15;
  return std::ldexp((code & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10) * (code >= 128 ? -1 : 1);
}

double nearest_e4m3(double x) {
  const int step = std::max(std::ilogb(x), -6) - 3;
  return x == 0 ? 0 : std::clamp(std::ldexp(std::nearbyint(std::ldexp(x, -step)), step), -448.0, 448.0);
}

/// With a scale for each row and group of columns, after each column is multiplied by its factor. Only the scaling is
/// in fp32, since 16-bit numbers often fall on ties.
Table rounded_in_groups(const Table& x, const std::vector<double>& factors = {}) {
  const auto at = [&](int64_t i, int64_t j) {
    return static_cast<float>(x(i, j) * (factors.empty() ? 1 : factors[j]));
  };
  Table out(x.rows, x.cols);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t first = 0; first < x.cols; first += kFp8Block) {
      const int64_t end = std::min(first + kFp8Block, x.cols);
      float amax = 1e-20F;
      for (int64_t j = first; j < end; ++j) amax = std::max(amax, std::abs(at(i, j)));
      const float scale = amax * (1.F / 448);
      for (int64_t j = first; j < end; ++j) out(i, j) = nearest_e4m3(at(i, j) * (1 / scale)) * scale;
    }
  }
  return out;
}

/// A sample of a tall matrix's rows.
Tensor some(const Tensor& t) {
  const int64_t every = t.rows > 1000 ? 59 : t.rows > 128 ? 7 : 1;
  return {t.data, t.dtype, ceil_div(t.rows, every), t.cols, t.stride * every};
}

struct Stack {
  std::vector<Fp8Matrix> slices;
  Tensor shape;
  Table values{0, 0};
  std::vector<double> row_scales;  ///< Ones, with block scales.
};

class Fp8Test : public OpTest {
 protected:
  /// Whether this setting has the GEMMs.
  bool multiplies() { return !GetParam().gpu || (is_half_precision(dtype()) && device().target().sm >= 80); }

  /// Whether it has Hopper's, on a card with so many SMs that only large shapes reach the persistent one.
  bool needs_large_shapes() { return dtype() == DType::bf16 && device().target().processors > 16; }

  Fp8Matrix take(int64_t rows, int64_t cols, int64_t block_rows, int64_t block_cols) {
    const Tensor scales = blank(ceil_div(rows, block_rows), ceil_div(cols, block_cols), DType::f32, 0);
    return {rows, cols, block_rows, block_cols, blank(rows, cols, DType::e4m3, 0), scales};
  }

  Table values_of(const Fp8Matrix& matrix) {
    const auto codes = read<uint8_t>(matrix.codes);
    const Table scales = get(matrix.scales);
    return {matrix.rows, matrix.cols, [&](int64_t i, int64_t j) {
              return e4m3_value(codes[i * matrix.cols + j]) * scales(i / matrix.block_rows, j / matrix.block_cols);
            }};
  }

  /// Any codes but NaN, and scales that are no powers of two, so that a product of unit inputs is about one.
  Stack random_stack(const std::vector<int>& heights, int64_t cols, bool in_blocks) {
    Stack stack;
    std::uniform_real_distribution<float> spread(0.3F, 1.7F);
    for (const int rows : heights) {
      const Fp8Matrix slice = in_blocks ? take(rows, cols, kFp8Block, kFp8Block) : take(rows, cols, 1, cols);
      std::vector<uint8_t> codes(slice.codes.count());
      for (uint8_t& code : codes) code = generator()() % 127 + generator()() % 2 * 128;
      std::vector<float> scales(slice.scales.count());
      for (float& scale : scales) scale = spread(generator()) / 100 / std::sqrt(static_cast<float>(cols));
      device().upload(slice.codes, codes);
      device().upload(slice.scales, scales);
      for (int row = 0; row < rows; ++row) stack.row_scales.push_back(in_blocks ? 1 : scales[row]);
      std::ranges::copy(values_of(slice).values, std::back_inserter(stack.values.values));
      stack.slices.push_back(slice);
    }
    stack.values.rows = std::ssize(stack.row_scales);
    stack.values.cols = cols;
    stack.shape = {nullptr, dtype(), stack.values.rows, cols, cols};
    return stack;
  }

  /// Of a sample of the rows, before the epilogue.
  Table product(const Fp8MatMul& op, const Stack& stack) {
    const MatMul& gemm = op.gemm;
    Table x = rounded_in_groups(get(some(gemm.a)), gemm.form == Form::nn ? stack.row_scales : std::vector<double>());
    for (size_t i = 0; i < x.values.size() && gemm.form == Form::nn; ++i) x.values[i] /= stack.row_scales[i % x.cols];
    Table y = matmul(x, stack.values, gemm.form);
    if (op.ranks) add(y, matmul(get(some(op.ranks)), get(op.lora), gemm.form));
    if (gemm.bias) add(y, get(gemm.bias));
    if (gemm.addend) add(y, get(some(gemm.addend)));
    return y;
  }

  Fp8MatMul make_op(const Stack& stack, int64_t rows, Form form, int64_t rank) {
    const int64_t size_k = form == Form::nt ? stack.shape.cols : stack.shape.rows;
    const int64_t cols = form == Form::nt ? stack.shape.rows : stack.shape.cols;
    Fp8MatMul op{{random(rows, cols), random(rows, size_k), stack.shape, form}, stack.slices};
    if (rank == 0) return op;
    op.ranks = random(rows, rank, 1 / std::sqrt(rank));
    op.lora = form == Form::nt ? random(cols, rank) : random(rank, cols);
    return op;
  }

  /// What a `FusedLinear` multiplies its weights by.
  Table fused_input(const FusedLinear& op) {
    const bool rounds = multiplies_in_fp8(device().target(), dtype());
    if (!op.norm_weight) return rounds ? rounded_in_groups(get(op.in)) : get(op.in);
    if (!rounds || dtype() != DType::bf16) {
      const Tensor normed = blank(op.in.rows, op.in.cols);
      run(Norm{normed, op.in, op.norm_weight, {}, {}, op.epsilon});
      return rounds ? rounded_in_groups(get(normed)) : get(normed);
    }
    const Table in = get(op.in);
    Table x = rounded_in_groups(in, get(op.norm_weight).values);
    const Table unit = normalised(in, {1, in.cols, [](int64_t, int64_t) { return 1; }}, false);
    for (size_t i = 0; i < x.values.size(); ++i) x.values[i] *= in.values[i] == 0 ? 0 : unit.values[i] / in.values[i];
    return x;
  }
};

TEST(E4m3, ConversionsFollowTheFormat) {
  for (int code = 0; code < 256; ++code) {
    if (code % 128 == 127) {
      EXPECT_TRUE(std::isnan(widen_e4m3(code)));
      continue;
    }
    EXPECT_EQ(widen_e4m3(code), e4m3_value(code));
    for (int eighth = 0; eighth < 8; ++eighth) {
      const double x = e4m3_value(code) + (e4m3_value(code + 1) - e4m3_value(code)) * eighth / 8;
      EXPECT_EQ(e4m3_value(round_to_e4m3(static_cast<float>(x))), nearest_e4m3(x)) << x;
    }
  }
  EXPECT_EQ(widen_e4m3(round_to_e4m3(-INFINITY)), -448);
  EXPECT_TRUE(std::isnan(widen_e4m3(round_to_e4m3(NAN))));
}

TEST_P(Fp8Test, WeightsRoundToTheNearestCode) {
  for (const auto& [rows, cols, block_rows, block_cols] :
       {std::array{7, 15, 1, 15}, {20, 576, 1, 576}, {130, 200, 128, 128}, {9, 24, 4, 12}}) {
    const Tensor in = random(rows, cols, 0.02);
    const Fp8Matrix matrix = take(rows, cols, block_rows, block_cols);
    run(Fp8Quantize{matrix, in});
    const Table x = get(in);
    Table amax(matrix.scales.rows, matrix.scales.cols);
    for (int64_t i = 0; i < in.count(); ++i) {
      double& own = amax(i / cols / block_rows, i % cols / block_cols);
      own = std::max(own, std::abs(x.values[i]));
    }
    const Table expected(rows, cols, [&](int64_t i, int64_t j) {
      const double scale = std::exp2(std::ceil(std::log2(amax(i / matrix.block_rows, j / matrix.block_cols) / 448)));
      return nearest_e4m3(x(i, j) / scale) * scale;
    });
    EXPECT_EQ(values_of(matrix).values, expected.values);
    const Tensor out = blank(rows - 3, cols);
    run(Fp8Dequantize{out, matrix, 2});
    EXPECT_TRUE(matches(out, {out.rows, cols, [&](int64_t i, int64_t j) { return expected(i + 2, j); }}, 0.1));
  }
}

TEST_P(Fp8Test, GemmRoundsItsInputInGroups) {
  if (!multiplies()) return;
  struct Case {
    int rows;
    std::vector<int> heights;
    int cols, rank;
    bool in_blocks;
  };
  std::vector<Case> cases{
      {1, {64}, 64, 0, false},     {13, {128, 128}, 576, 8, true},   {40, {192, 64, 64}, 704, 48, false},
      {100, {128}, 2304, 0, true}, {300, {128, 256}, 320, 24, true}, {140, {64, 128, 64, 64}, 192, 80, false}};
  if (needs_large_shapes())
    cases.insert(cases.end(), {{2300, {2048, 256, 256}, 1600, 48, true}, {2100, {1984, 192}, 2112, 136, false}});
  for (const Case& each : cases) {
    const Arena::Scope scope(device().arena());
    const Stack stack = random_stack(each.heights, each.cols, each.in_blocks);
    for (const Form form : {Form::nt, Form::nn}) {
      const Arena::Scope inner(device().arena());
      Fp8MatMul op = make_op(stack, each.rows, form, each.rank);
      if (each.rank % 16 == 8) op.gemm.addend = op.gemm.out;
      if (each.rank > 40 && form == Form::nt) op.gemm.bias = random(1, op.gemm.out.cols);
      const Table expected = product(op, stack);
      run(op);
      EXPECT_TRUE(matches(some(op.gemm.out), expected, 3)) << each.rows << " rows, form " << static_cast<int>(form);
    }
  }
}

TEST_P(Fp8Test, GemmRunsItsEpilogue) {
  if (!multiplies()) return;
  const auto [rows, width] = needs_large_shapes() ? std::pair{2300, 1984} : std::pair{135, 192};
  const Stack gate_up = random_stack({width, width}, 128, false);
  const Stack down = random_stack({128}, width, true);
  for (const Activation function : {Activation::silu, Activation::gelu_tanh}) {
    const Arena::Scope scope(device().arena());
    Fp8MatMul forward = make_op(gate_up, rows, Form::nt, 16);
    Fp8MatMul backward = make_op(down, rows, Form::nn, 8);
    const Tensor& in = forward.gemm.out;
    const Tensor out = blank(rows, width);
    forward.epilogue = Activate{out, in, function};
    forward.keeps_output = true;
    run(forward);
    EXPECT_TRUE(matches(some(in), product(forward, gate_up), 3));
    const Table x = get(some(in));
    EXPECT_TRUE(matches(some(out), activated(x, function, true)));

    backward.epilogue = ActivateBackward{in, backward.gemm.out, function};
    const Table d_out = product(backward, down);
    run(backward);
    const Table expected(x.rows, x.cols, [&, cols = width](int64_t i, int64_t j) {
      constexpr double kStep = 1e-6;
      const auto f = [&](double shift) { return activation_of(x(i, j % cols) + shift, function); };
      return d_out(i, j % cols) * (j < cols ? x(i, j + cols) * (f(kStep) - f(-kStep)) / (2 * kStep) : f(0));
    });
    EXPECT_TRUE(matches(some(in), expected, 8));
  }
}

TEST_P(Fp8Test, FusedLinearReadsIt) {
  for (const auto& [rows, width, size_k, ranks] : {std::array{1, 32, 64, 0},
                                                   {8, 128, 2624, 24},
                                                   {3, 64, 4352, 264},
                                                   {13, 96, 320, 8},
                                                   {30, 256, 192, 0},
                                                   {64, 192, 1024, 32},
                                                   {70, 128, 2112, 48}}) {
    for (const bool gated : {false, true}) {
      const Arena::Scope scope(device().arena());
      const Stack stack =
          random_stack(width % 64 == 0 ? std::vector{width, width} : std::vector{2 * width}, size_k, width % 128 == 0);
      FusedLinear op{.out = random(rows, gated ? width : 2 * width),
                     .in = random(rows, size_k, 3),
                     .weight = stack.shape,
                     .epsilon = 1e-3F,
                     .quantized = {stack.slices.begin(), stack.slices.end()}};
      if (!fuses(op)) continue;
      op.function = rows % 2 == 0 ? Activation::silu : Activation::gelu_tanh;
      (gated ? op.norm_weight : op.addend) = gated ? random(1, size_k) : op.out;
      Table y = matmul(fused_input(op), stack.values);
      if (ranks > 0) {
        op.lora_a = random(ranks, size_k, 1 / std::sqrt(size_k));
        op.lora_b = random(2 * width, ranks, 1 / std::sqrt(ranks));
        op.bias = random(1, 2 * width);
        Table shrunk = matmul(gated ? normalised(get(op.in), get(op.norm_weight), false) : get(op.in), get(op.lora_a));
        if (rows == 8) op.adapters = {records(std::vector{0, 2, -1, 1, 1, 0, 2, -1}), 8};
        const std::vector<int32_t> slots = rows == 8 ? read<int32_t>(op.adapters.slots) : std::vector<int32_t>();
        for (int64_t i = 0; i < std::ssize(slots) * ranks; ++i) shrunk.values[i] *= slots[i / ranks] == i % ranks / 8;
        add(y, matmul(shrunk, get(op.lora_b)));
        add(y, get(op.bias));
      }
      if (op.addend) add(y, get(op.addend));
      run(op);
      EXPECT_TRUE(matches(op.out, gated ? activated(y, op.function, true) : y, gated ? 8 : 3)) << rows << " rows";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Fp8Test, testing::ValuesIn(settings()), name_of_setting);

}  // namespace
}  // namespace onefit::test
