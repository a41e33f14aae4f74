// The inputs of a four-bit linear module, on their way to the order in which its kernels read them.
#pragma once

#include "backends/cuda/quant/decoders.cuh"
#include "backends/cuda/quant/linear.h"

namespace onefit::cuda {

constexpr int kFourBitWarps = 16;
constexpr int kFourBitThreads = kFourBitWarps * kWarp;

/// The blocks that prepare inputs are small, so that they can start beside the kernel before them.
constexpr int kPrepareWarps = 8;

constexpr int kGroup = 8;   // input rows of one MMA
constexpr int kPieces = 8;  // words of codes that a lane has of a row in one step

/// The word of a step that the eight inputs from `k` on go with, and the lane t that has it.
__device__ __forceinline__ int piece_of(unsigned k) { return k / kHalfK % 2 * 4 + k / 8 % 4; }
__device__ __forceinline__ int lane_of(unsigned k) { return k / 32 % 4; }

/// Where the step from `k` on starts in `InputOrder::fragments`, in packs.
__device__ __forceinline__ unsigned step_index(unsigned k, unsigned groups) {
  return k / kStepK * groups * kPieces * kWarp;
}

/// The eight inputs' place there: [steps, groups of rows, pieces, lanes].
__device__ __forceinline__ unsigned fragment_index(unsigned row, unsigned k, unsigned rows) {
  const unsigned piece = row / kGroup * kPieces + piece_of(k);
  return step_index(k, (rows + kGroup - 1) / kGroup) + piece * kWarp + row % kGroup * 4 + lane_of(k);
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
    if (blockIdx.x > 0 || blockIdx.y > 0 || threadIdx.x > 0) return;
    if (gain != nullptr) prefetch_l2(gain, size_k * sizeof(T));
    if (order != nullptr) prefetch_l2(order, size_k * sizeof(int32_t));
  }

  /// Calls `put(row, k, eight inputs)` up to the padded K. A block's `kWarps` share out `count` rows, and the blocks
  /// along y share out K.
  template <int kWarps, int kAtOnce, class Put>
  __device__ __forceinline__ void prepare(int first_row, int count, const Put& put) const {
    const int warp = threadIdx.x / kWarp, row = first_row + warp % count;
    const int within = 8 * (warp / count * kWarp + threadIdx.x % kWarp);
    const int span = 8 * kWarp * ((kWarps - 1 - warp % count) / count + 1);
    const int first = blockIdx.y * span + within, stride = gridDim.y * span;
    const int end = (size_k + kStepK - 1) / kStepK * kStepK;
    Pairs gains = gain != nullptr ? read(gain, first) : Pairs{};
    const float rstd = gain != nullptr ? inverse_rms<kWarps>(in[row], within, span, count) : 1;
    for (int k = first; k < end; k += kAtOnce * stride) {
      Pairs packs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) packs[i] = read(in[row], k + i * stride);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (k + i * stride >= end) break;
        if (gain != nullptr) {
          packs[i] = normed(packs[i], gains, rstd);
          gains = read(gain, k + (i + 1) * stride);
        }
        put(row, k + i * stride, packs[i]);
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

  template <int kWarps>
  __device__ __forceinline__ float inverse_rms(const T* x, int first, int stride, int count) const {
    __shared__ float of_warps[kWarps];
    float squares = 0;
    for (int k = first; k < size_k; k += 2 * stride) {
      const Pairs packs[] = {load_pairs(x + k), load_pairs_if(k + stride < size_k, x + k + stride)};
#pragma unroll
      for (const Pairs& pack : packs) {
        const Floats<8> values = unpair<T>(pack);
        for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
      }
    }
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    squares = warp_reduce(squares);
    if (lane == 0) of_warps[warp] = squares;
    __syncthreads();
    const int other = warp % count + lane * count;
    return rsqrtf(warp_reduce(other < kWarps ? of_warps[other] : 0.F) / size_k + epsilon);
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
