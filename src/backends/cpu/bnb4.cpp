// bitsandbytes' four bits: quantising and dequantising.
#include <array>
#include <cstring>
#include <numeric>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "ops/bnb4_codes.h"

namespace onefit::cpu {
namespace {

template <class T>
void quantize_block(const Bnb4Quantize& op, const SortedCodebook& codebook, int64_t block) {
  const T* in = op.in.row<T>() + block * op.block;
  const int64_t count = std::min<int64_t>(op.block, op.in.count() - block * op.block);
  float scale = 0;
  for (int64_t i = 0; i < count; ++i) scale = std::max(scale, std::abs(widen(in[i])));
  op.scales.row<float>()[block] = scale;
  const auto code = [&](int64_t i) { return codebook.code_of(i < count ? widen(in[i]) : 0, scale, count == op.block); };
  uint8_t* codes = op.codes.row<uint8_t>() + block * op.block / 2;
  for (int64_t i = 0; i < count; i += 2) codes[i / 2] = static_cast<uint8_t>(code(i) << 4 | code(i + 1));
}

/// Dequantises by bytes, from a table of the two entries that each stands for.
class Dequantizer {
 public:
  explicit Dequantizer(const Bnb4Matrix& matrix) : view_(matrix), cols_(matrix.cols) {
    for (size_t byte = 0; byte < pairs_.size(); ++byte)
      pairs_[byte] = {view_.codebook[byte / 16], view_.codebook[byte % 16]};
  }

  template <class T>
  VECTORISED void dequantize(T* out, int64_t row) const {
    constexpr int64_t kGroup = 32;  // the smallest block
    for (int64_t col = 0; col < cols_;) {
      const int64_t at = row * cols_ + col;
      if (at % kGroup != 0 || col + kGroup > cols_) {
        store(out[col++], view_.codebook[view_.code(at)] * view_.scale(at));
        continue;
      }
      const float scale = view_.scale(at);
      std::array<float, kGroup> entries;
      for (int64_t i = 0; i < kGroup / 2; ++i)
        std::memcpy(&entries[2 * i], &pairs_[view_.codes[at / 2 + i]], sizeof(pairs_[0]));
#pragma omp simd
      for (int64_t i = 0; i < kGroup; ++i) store(out[col + i], entries[i] * scale);
      col += kGroup;
    }
  }

 private:
  Bnb4View view_;
  int64_t cols_;
  std::array<std::array<float, 2>, 256> pairs_;
};

}  // namespace

void run(const Context& context, const Bnb4Quantize& op) {
  SortedCodebook codebook{};
  for (int code = 0; code < 16; ++code) codebook.place(op.codebook.row<float>(), code);
  with_element(op.in.dtype, [&]<class T>(T) {
    context.pool.split(op.scales.cols, op.block, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) quantize_block<T>(op, codebook, block);
    });
  });
}

void run(const Context& /*context*/, const Bnb4QuantizeScales& op) {
  const float* scales = op.scales.row<float>();
  const int64_t count = op.scales.cols;
  const auto offset = static_cast<float>(std::accumulate(scales, scales + count, 0.0) / static_cast<double>(count));
  *op.out.offset.row<float>() = offset;
  for (int64_t first = 0; first < count; first += kNestedBlock) {
    const int64_t end = std::min(count, first + kNestedBlock);
    float absmax = 0;
    for (int64_t i = first; i < end; ++i) absmax = std::max(absmax, std::abs(scales[i] - offset));
    op.out.nested_scales.row<float>()[first / kNestedBlock] = absmax;
    for (int64_t i = first; i < end; ++i) {
      op.out.scales.row<uint8_t>()[i] = nested_code(op.out.nested_codebook.row<float>(), scales[i] - offset, absmax);
    }
  }
}

void run(const Context& /*context*/, const Bnb4DequantizeScales& op) {
  const Bnb4View in(op.in);
  for (int64_t block = 0; block < op.scales.cols; ++block)
    op.scales.row<float>()[block] = in.scale(block * op.in.block);
}

void run(const Context& context, const Bnb4Dequantize& op) {
  const Dequantizer dequantizer(op.in);
  with_element(op.out.dtype, [&]<class T>(T) {
    context.for_rows(op.out, [&](int64_t row) { dequantizer.dequantize(op.out.row<T>(row), op.first_row + row); });
  });
}

RowReader row_reader(const Bnb4Matrix& matrix) {
  return [dequantizer = Dequantizer(matrix)](float* out, int64_t row) { dequantizer.dequantize(out, row); };
}

}  // namespace onefit::cpu
