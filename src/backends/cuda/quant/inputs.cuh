// The inputs of a four-bit linear module, on their way to the order in which its kernels read them.
#pragma once

#include "backends/cuda/quant/decoders.cuh"
#include "backends/cuda/quant/linear.h"

namespace onefit::cuda {

constexpr int kFourBitWarps = 16;
constexpr int kFourBitThreads = kFourBitWarps * kWarp;

constexpr int kGroup = 8;   // input rows of one MMA
constexpr int kPieces = 8;  // words of codes that a lane has of a row in one step

/// The word of a step that the eight inputs from `k` on go with, and the lane t that has it.
__device__ __forceinline__ int piece_of(unsigned k) { return k / kHalfK % 2 * 4 + k / 8 % 4; }
__device__ __forceinline__ int lane_of(unsigned k) { return k / 32 % 4; }

/// Those inputs' place in `InputOrder::fragments`, in packs: [steps, groups of rows, pieces, lanes].
__device__ __forceinline__ unsigned fragment_index(unsigned row, unsigned k, unsigned rows) {
  const unsigned group = k / kStepK * ((rows + kGroup - 1) / kGroup) + row / kGroup;
  return (group * kPieces + piece_of(k)) * kWarp + row % kGroup * 4 + lane_of(k);
}

template <class T>
struct FourBitInputs {
  Matrix<T> in;
  const T* gain;         ///< Of the norm, if there is one.
  const int32_t* order;  ///< See `Int4Matrix`.
  int rows, size_k;
  float epsilon, gain_offset;

  explicit FourBitInputs(const FusedLinear& op)
      : in(op.in),
        gain(op.norm_weight.row<T>()),
        order(nullptr),
        rows(narrow(op.in.rows)),
        size_k(narrow(op.in.cols)),
        epsilon(op.epsilon),
        gain_offset(op.gain_offset) {
    if (const auto* matrix = std::get_if<Int4Matrix>(&op.quantized[0])) order = matrix->order.row<int32_t>();
  }

  /// It is safe before `pdl_wait`.
  __device__ __forceinline__ void prefetch() const {
    if (blockIdx.x > 0 || threadIdx.x > 0) return;
    if (gain != nullptr) prefetch_l2(gain, size_k * sizeof(T));
    if (order != nullptr) prefetch_l2(order, size_k * sizeof(int32_t));
  }

  /// By a whole block, whose warps share out `count` rows: calls `put(row, k, eight inputs)` up to the padded K.
  template <int kAtOnce, class Put>
  __device__ __forceinline__ void prepare(int first_row, int count, const Put& put) const {
    const int warp = threadIdx.x / kWarp, row = first_row + warp % count;
    const int first = 8 * (warp / count * kWarp + threadIdx.x % kWarp);
    const int stride = 8 * kWarp * ((kFourBitWarps - 1 - warp % count) / count + 1);
    const int end = (size_k + kStepK - 1) / kStepK * kStepK;
    Pairs gains = gain != nullptr ? read(gain, first) : Pairs{};
    const float rstd = gain != nullptr ? inverse_rms(in[row], first, stride, count) : 1;
    for (int k = first; k < end; k += kAtOnce * stride) {
      Pairs packs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) packs[i] = read(in[row], k + i * stride);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (gain != nullptr) {
          packs[i] = normed(packs[i], gains, rstd);
          gains = read(gain, k + (i + 1) * stride);
        }
        if (k + i * stride < end) put(row, k + i * stride, packs[i]);
      }
    }
  }

 private:
  /// The eight numbers that go with the codes from `k` on.
  __device__ __forceinline__ Pairs read(const T* from, int k) const {
    if (k >= size_k) return {};
    if (order == nullptr) return load_pairs(from + k);
    const Pack<int32_t, 8> cols = load_raw<8>(order + k);
    Pack<T, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = from[cols[i]];
    return same_bits<Pairs>(values);
  }

  __device__ __forceinline__ float inverse_rms(const T* x, int first, int stride, int count) const {
    __shared__ float of_warps[kFourBitWarps];
    float squares = 0;
#pragma unroll 2
    for (int k = first; k < size_k; k += stride) {
      const Floats<8> values = load<8>(x + k);
      for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
    }
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    squares = warp_reduce(squares);
    if (lane == 0) of_warps[warp] = squares;
    __syncthreads();
    const int other = warp % count + lane * count;
    return rsqrtf(warp_reduce(other < kFourBitWarps ? of_warps[other] : 0.F) / size_k + epsilon);
  }

  __device__ __forceinline__ Pairs normed(const Pairs& x, const Pairs& gains, float rstd) const {
    Floats<8> values = unpair<T>(x);
    const Floats<8> wide = unpair<T>(gains);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= rstd * (wide[i] + gain_offset);
    return paired<T>(values);
  }
};

}  // namespace onefit::cuda
