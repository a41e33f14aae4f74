// Grouped four-bit integers: repacking, quantising and dequantising.
#include "backends/cuda/device.cuh"
#include "ops/int4_codes.h"

namespace onefit::cuda {
namespace {

void pack_codes(const Context& context, const Int4PackCodes& op) {
  const Matrix<uint32_t> out(op.out);
  const NibbleView in(op.in);
  const int32_t* order = op.order.row<int32_t>();
  for_packs<1>(context, op.out,
               [=] __device__(int64_t row, int64_t word) { out[row][word] = in.repacked(row, word, order); });
}

template <class T>
void pack_scales(const Context& context, const Int4PackScales& op) {
  const Matrix<uint32_t> out(op.out);
  const Matrix<T> in(op.in);
  for_packs<1>(context, op.out, [=, is_transposed = op.is_transposed] __device__(int64_t row, int64_t group) {
    out[row][group] = int4_scale_word(static_cast<float>(is_transposed ? in[group][row] : in[row][group]), kInt4Middle);
  });
}

void pack_zeros(const Context& context, const Int4PackZeros& op) {
  const Matrix<uint32_t> out(op.out);
  const NibbleView in(op.in);
  for_packs<1>(context, op.out, [=] __device__(int64_t row, int64_t group) {
    out[row][group] = int4_scale_word(Int4View::scale_of(out[row][group]), in.at(row, group));
  });
}

template <class T>
void quantize(const Context& context, const Int4Quantize& op) {
  const Matrix<uint32_t> codes(op.codes), scales(op.scales);
  const Matrix<T> in(op.in);
  for_packs<1>(context, op.scales, [=, size = op.group, cols = op.in.cols] __device__(int64_t row, int64_t group) {
    const int64_t first = group * size;
    const T* from = in[row] + first;
    scales[row][group] = quantize_int4_group(codes[row] + first / 8, min(size, cols - first),
                                             [from](int64_t i) { return static_cast<float>(from[i]); });
  });
}

template <class T, int N>
void dequantize(const Context& context, const Int4Dequantize& op) {
  const Matrix<T> out(op.out);
  const Int4View in(op.in);
  for_packs<N>(context, op.out, [=, first_row = op.first_row] __device__(int64_t row, int col) {
    const int64_t from = first_row + row;
    Floats<N> values;
    if (N == 8 && in.is_in_order()) {
      const uint32_t codes = in.codes[from * in.row_words + col / 8];
      const uint32_t scale = in.scales[from * in.row_scales + col / in.group];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = Int4View::value_of(codes, i, scale);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = in.value(from, col + i);
    }
    store(out[row] + col, values);
  });
}

}  // namespace

void run(const Context& context, const Int4PackCodes& op) { pack_codes(context, op); }
void run(const Context& context, const Int4PackZeros& op) { pack_zeros(context, op); }

void run(const Context& context, const Int4PackScales& op) {
  with_compute_dtype(op.in.dtype, [&]<class T>() { pack_scales<T>(context, op); });
}

void run(const Context& context, const Int4Quantize& op) {
  with_compute_dtype(op.in.dtype, [&]<class T>() { quantize<T>(context, op); });
}

void run(const Context& context, const Int4Dequantize& op) {
  with_packs(op.out.dtype, in_packs(op.out.cols, op.out), [&]<class T, int N>() { dequantize<T, N>(context, op); });
}

}  // namespace onefit::cuda
