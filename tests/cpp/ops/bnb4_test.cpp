#include <array>

#include "four_bit_linear.h"
#include "ops/codebooks.h"

namespace onefit::test {
namespace {

class Quantizer {
 public:
  explicit Quantizer(Device& device) : device_(device) {}

  Bnb4Matrix quantize(const Tensor& in, bool fp4, bool nested, int block = 64) {
    Bnb4Matrix out{in.rows, in.cols, block, take(DType::u8, ceil_div(in.count(), 2)), take(DType::f32, 16)};
    device_.upload(out.codebook, fp4 ? fp4_codebook() : nf4_codebook());
    const Tensor scales = out.scales = take(DType::f32, out.blocks());
    device_.run(Bnb4Quantize{out.codes, scales, in, out.codebook, block});
    if (!nested) return out;
    out.scales = take(DType::u8, out.blocks());
    out.nested_codebook = take(DType::f32, 256);
    out.nested_scales = take(DType::f32, ceil_div(out.blocks(), 256));
    out.offset = take(DType::f32, 1);
    device_.upload(out.nested_codebook, dynamic_codebook(true));
    device_.run(Bnb4QuantizeScales{out, scales});
    return out;
  }

  /// From the description of the format.
  Table dequantize(const Bnb4Matrix& in) {
    const auto codes = read<uint8_t>(in.codes);
    const auto codebook = read<float>(in.codebook);
    const std::vector<float> scales = in.nested_scales ? nested_scales(in) : read<float>(in.scales);
    return {in.rows, in.cols, [&](int64_t i, int64_t j) {
              const int64_t at = i * in.cols + j;
              return codebook[at % 2 == 0 ? codes[at / 2] / 16 : codes[at / 2] % 16] * scales[at / in.block];
            }};
  }

  std::vector<float> nested_scales(const Bnb4Matrix& in) {
    const auto codebook = read<float>(in.nested_codebook);
    const auto outer = read<float>(in.nested_scales);
    const float offset = read<float>(in.offset)[0];
    std::vector<float> scales;
    for (const uint8_t code : read<uint8_t>(in.scales))
      scales.push_back(codebook[code] * outer[scales.size() / 256] + offset);
    return scales;
  }

 private:
  Tensor take(DType dtype, int64_t count) { return device_.arena().take(Purpose::weights, dtype, 1, count); }

  template <class T>
  std::vector<T> read(const Tensor& t) {
    return device_.download<T>(t).get();
  }

  Device& device_;
};

/// Each element as the entry of the codebook that is nearest to it, in units of its block's largest.
Table rounded(const Table& x, const std::array<float, 16>& codebook, int block) {
  return {x.rows, x.cols, [&](int64_t i, int64_t j) {
            const int64_t at = i * x.cols + j;
            double scale = 0;
            for (int64_t n = at / block * block; n < std::min((at / block + 1) * block, std::ssize(x.values)); ++n) {
              scale = std::max(scale, std::abs(x.values[n]));
            }
            return scale *
                   std::ranges::min(codebook, {}, [&](float entry) { return std::abs(entry * scale - x(i, j)); });
          }};
}

}  // namespace

TEST_P(OpTest, QuantizeRoundsToTheNearestEntry) {
  for (const auto& [rows, cols, block] : {std::array{7, 15, 64}, {130, 192, 64}, {9, 40, 32}, {8, 256, 512}}) {
    for (const bool fp4 : {false, true}) {
      // Ties, which few bits make likely, are the business of the tests against bitsandbytes.
      const Tensor in = random(rows, cols, 1, fp4 ? DType::f32 : dtype(), 0);
      Quantizer quantizer(device());
      const Table expected = rounded(get(in), fp4 ? fp4_codebook() : nf4_codebook(), block);
      EXPECT_TRUE(matches(put(quantizer.dequantize(quantizer.quantize(in, fp4, false, block)), DType::f32), expected));

      const Bnb4Matrix nested = quantizer.quantize(in, fp4, true, block);
      const Table values = quantizer.dequantize(nested);
      EXPECT_TRUE(matches(put(values, DType::f32), expected, 2000)) << "8-bit scales are within 2%";
      const std::vector<float> scales = quantizer.nested_scales(nested);
      const Tensor widened = blank(1, nested.blocks(), DType::f32, 0);
      run(Bnb4DequantizeScales{widened, nested});
      EXPECT_TRUE(matches(widened, {1, widened.cols, [&](int64_t, int64_t j) { return scales[j]; }}));
      const Tensor out = blank(rows - 3, cols);
      run(Bnb4Dequantize{out, nested, 2});
      EXPECT_TRUE(matches(out, {out.rows, cols, [&](int64_t i, int64_t j) { return values(i + 2, j); }}));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, FourBitTest, testing::ValuesIn(settings()), name_of_setting);

TEST_P(FourBitTest, FusedLinearReadsFourBits) {
  check_fused_linear([this](const FourBitShape& shape, bool gated, int rows) {
    Quantizer quantizer(device());
    const Tensor in = random(rows, shape.size_k, 1 / std::sqrt(shape.size_k), dtype(), 0);
    const Bnb4Matrix matrix =
        quantizer.quantize(in, shape.rows == 13, gated || shape.rows % 4 == 0, shape.ranks == 16 ? 128 : 64);
    return FourBitSlice{matrix, quantizer.dequantize(matrix)};
  });
}

}  // namespace onefit::test
