#include <array>
#include <numeric>
#include <span>

#include "four_bit_linear.h"

namespace onefit::test {
namespace {

/// A matrix of grouped integers, as the files' description has it.
struct Integers {
  Table codes, zeros, scales;
  std::vector<int32_t> groups;  ///< Of each column.

  Table values() const {
    return {codes.rows, codes.cols,
            [this](int64_t i, int64_t j) { return (codes(i, j) - zeros(i, groups[j])) * scales(i, groups[j]); }};
  }
};

class Int4Test : public FourBitTest {
 protected:
  /// Its scales have few bits, so that every dtype holds them.
  Integers integers(int64_t rows, int64_t cols, int64_t group, bool is_permuted) {
    const auto below = [this](unsigned end) { return static_cast<double>(generator()() % end); };
    const auto nibble = [&](int64_t, int64_t) { return below(16); };
    const double unit = std::exp2(-std::round(std::log2(600 * std::sqrt(cols))));
    const int64_t count = ceil_div(cols, group);
    Integers made{{rows, cols, nibble},
                  {rows, count, nibble},
                  {rows, count, [&](int64_t, int64_t) { return (below(128) + 32) * unit; }},
                  std::vector<int32_t>(cols)};
    for (int64_t col = 0; col < cols; ++col) made.groups[col] = static_cast<int32_t>(col / group);
    if (is_permuted) std::ranges::shuffle(made.groups, std::mt19937(1));  // NOLINT(cert-msc51-cpp): slices share it
    return made;
  }

  /// With `first_row` rows of other numbers before them.
  Nibbles packed(const Table& numbers, const NibbleLayout& layout, int64_t first_row = 0) {
    constexpr std::array kInterleaved{0, 4, 1, 5, 2, 6, 3, 7};
    const int64_t rows = ceil_div(first_row + numbers.rows, layout.packs_rows ? 8 : 1);
    const int64_t cols = numbers.cols / (layout.packs_rows ? 1 : 8);
    std::vector<uint32_t> words(rows * cols, -layout.addend);
    for (int64_t i = first_row; i < first_row + numbers.rows; ++i) {
      for (int64_t j = 0; j < numbers.cols; ++j) {
        const auto [row, col, place] = layout.packs_rows ? std::array{i / 8, j, i % 8} : std::array{i, j / 8, j % 8};
        words[layout.is_transposed ? col * rows + row : row * cols + col] +=
            static_cast<uint32_t>(numbers(i - first_row, j))
            << 4 * (layout.is_interleaved ? kInterleaved[place] : place);
      }
    }
    const Tensor all = records(words);
    return {layout.is_transposed ? all.view(0, cols, rows) : all.view(0, rows, cols), layout, first_row};
  }

  Tensor by_column(const std::vector<int32_t>& values) { return records(values).view(0, 1, std::ssize(values)); }

  Int4Matrix repack(const Integers& in, int64_t group, const NibbleLayout& layout, bool sorts) {
    const int64_t rows = in.codes.rows;
    const int64_t cols = in.codes.cols;
    Int4Matrix out{rows, cols, group, blank(rows, cols / 8, DType::i32, 0), blank(rows, in.scales.cols, DType::i32, 0)};
    if (sorts) {
      std::vector<int32_t> order(cols);
      std::iota(order.begin(), order.end(), 0);
      std::vector<int32_t> positions = order;
      std::ranges::stable_sort(order, {}, [&in](int32_t col) { return in.groups[col]; });
      std::ranges::sort(positions, {}, [&order](int32_t at) { return order[at]; });
      out.order = by_column(order);
      out.positions = by_column(positions);
    } else if (!std::ranges::is_sorted(in.groups)) {
      out.groups = by_column(in.groups);
    }
    const Table turned(in.scales.cols, rows, [&in](int64_t i, int64_t j) { return in.scales(j, i); });
    const Tensor scales = layout.is_transposed ? put(turned, DType::f16) : put(in.scales, DType::bf16);
    run(Int4PackCodes{out.codes, packed(in.codes, layout, layout.packs_rows ? 3 : 0), out.order});
    run(Int4PackScales{out.scales, scales, layout.is_transposed});
    run(Int4PackZeros{out.scales,
                      packed(in.zeros, {true, layout.is_transposed, layout.is_interleaved, 0x11111111}, 5)});
    return out;
  }

  void expect_values(const Int4Matrix& matrix, const Table& values) {
    const Tensor out = blank(matrix.rows - 3, matrix.cols);
    run(Int4Dequantize{out, matrix, 2});
    EXPECT_TRUE(matches(out, {out.rows, out.cols, [&](int64_t i, int64_t j) { return values(i + 2, j); }}));
  }
};

INSTANTIATE_TEST_SUITE_P(, Int4Test, testing::ValuesIn(settings()), name_of_setting);

TEST_P(Int4Test, EveryLayoutOfFilesGivesItsValues) {
  for (const NibbleLayout& layout : {NibbleLayout{}, {.is_transposed = true}, {true, true, true}, kInt4Layout}) {
    for (const auto& [is_permuted, sorts] : {std::pair{false, false}, {true, false}, {true, true}}) {
      const Integers in = integers(21, 200, 24, is_permuted);
      expect_values(repack(in, 24, layout, sorts), in.values());
    }
  }
}

TEST_P(Int4Test, QuantizeIsWithinHalfAStep) {
  const Tensor in = random(9, 80);
  const Int4Matrix matrix{9, 80, 32, blank(9, 10, DType::i32, 0), blank(9, 3, DType::i32, 0)};
  const Tensor out = blank(9, 80, DType::f32);
  run(Int4Quantize{matrix.codes, matrix.scales, in, 32});
  run(Int4Dequantize{out, matrix});
  const Table x = get(in);
  const Table found = get(out);
  for (int64_t at = 0; at < x.rows * x.cols; ++at) {
    const int64_t first = at % 80 / 32 * 32;
    const auto [low, high] =
        std::ranges::minmax(std::span(&x.values[at / 80 * 80 + first], std::min<int64_t>(32, 80 - first)));
    EXPECT_LE(std::abs(found.values[at] - x.values[at]), (high - low) / 29.9) << at;
  }
}

TEST_P(Int4Test, FusedLinearReadsGroupedIntegers) {
  check_fused_linear([this](const FourBitShape& shape, bool gated, int rows) {
    const bool is_permuted = shape.rows % 3 != 0 && gated == (shape.rows % 2 == 0);
    const int64_t group = std::array{128, 32, 64, shape.size_k}[(shape.rows + shape.size_k / 64 + (gated ? 1 : 0)) % 4];
    const Integers in = integers(rows, shape.size_k, group, is_permuted);
    return FourBitSlice{repack(in, group, {}, is_permuted), in.values()};
  });
}

}  // namespace
}  // namespace onefit::test
