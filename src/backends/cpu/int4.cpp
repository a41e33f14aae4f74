// Grouped four-bit integers: repacking, quantising and dequantising.
#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "ops/int4_codes.h"

namespace onefit::cpu {
namespace {

template <class T>
VECTORISED void dequantize_row(T* out, const Int4View& in, int64_t row) {
  if (!in.is_in_order()) {
    for (int col = 0; col < 8 * in.row_words; ++col) store(out[col], in.value(row, col));
    return;
  }
  const uint32_t* codes = in.codes + row * in.row_words;
  const int group_words = in.group / 8;
  for (int group = 0; group < in.row_scales; ++group) {
    const uint32_t scale = in.scales[row * in.row_scales + group];
    for (int word = group * group_words; word < std::min((group + 1) * group_words, in.row_words); ++word) {
#pragma omp simd
      for (int i = 0; i < 8; ++i) store(out[8 * word + i], Int4View::value_of(codes[word], i, scale));
    }
  }
}

}  // namespace

void run(const Context& context, const Int4PackCodes& op) {
  const NibbleView in(op.in);
  context.for_rows(op.out, [&](int64_t row) {
    for (int64_t word = 0; word < op.out.cols; ++word)
      op.out.row<uint32_t>(row)[word] = in.repacked(row, word, op.order.row<int32_t>());
  });
}

void run(const Context& context, const Int4PackScales& op) {
  with_element(op.in.dtype, [&]<class T>(T) {
    context.for_rows(op.out, [&](int64_t row) {
      for (int64_t group = 0; group < op.out.cols; ++group) {
        const T scale = op.is_transposed ? op.in.row<T>(group)[row] : op.in.row<T>(row)[group];
        op.out.row<uint32_t>(row)[group] = int4_scale_word(widen(scale), kInt4Middle);
      }
    });
  });
}

void run(const Context& context, const Int4PackZeros& op) {
  const NibbleView in(op.in);
  context.for_rows(op.out, [&](int64_t row) {
    auto* scales = op.out.row<uint32_t>(row);
    for (int64_t group = 0; group < op.out.cols; ++group)
      scales[group] = int4_scale_word(Int4View::scale_of(scales[group]), in.at(row, group));
  });
}

void run(const Context& context, const Int4Quantize& op) {
  with_element(op.in.dtype, [&]<class T>(T) {
    context.for_rows(op.in, [&](int64_t row) {
      for (int64_t first = 0; first < op.in.cols; first += op.group) {
        const T* in = op.in.row<T>(row) + first;
        op.scales.row<uint32_t>(row)[first / op.group] =
            quantize_int4_group(op.codes.row<uint32_t>(row) + first / 8, std::min(op.group, op.in.cols - first),
                                [in](int64_t i) { return widen(in[i]); });
      }
    });
  });
}

void run(const Context& context, const Int4Dequantize& op) {
  const Int4View in(op.in);
  with_element(op.out.dtype, [&]<class T>(T) {
    context.for_rows(op.out, [&](int64_t row) { dequantize_row(op.out.row<T>(row), in, op.first_row + row); });
  });
}

RowReader row_reader(const Int4Matrix& matrix) {
  return [in = Int4View(matrix)](float* out, int64_t row) { dequantize_row(out, in, row); };
}

}  // namespace onefit::cpu
