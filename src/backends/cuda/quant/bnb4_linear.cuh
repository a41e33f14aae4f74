// What the two kernels share that decode with bitsandbytes' four-bit weights.
//
// Each byte of codes becomes a pair of 16-bit codebook entries by one look-up in shared memory. The tensor cores
// accumulate over a group of weights that share a scale, which is then applied in fp32.
#pragma once

#include "backends/cuda/elementwise/activation.cuh"
#include "ops/bnb4_codes.h"

namespace onefit::cuda {

constexpr int kTile = 16;        // weight rows of one MMA
constexpr int kScaleGroup = 64;  // weights that are sure to share a scale

/// A weight row's slice, and the elements of that before it.
struct WeightRow {
  const Bnb4View* slice;
  int64_t first;
};

/// A `FusedLinear` after its norm and LoRA's A matrix, whose output is `rank_values`.
template <class T>
struct Bnb4Linear {
  Matrix<T> out, in, addend, lora_b, rank_values;
  const T* bias;
  int rows, cols, weight_rows, size_k, ranks;
  Activation function;
  Bnb4View slices[FusedLinear::kMaxSlices];
  int first_rows[FusedLinear::kMaxSlices];

  __host__ __device__ bool gated() const { return weight_rows > cols; }

  __device__ __forceinline__ WeightRow find(int row) const {
    const int index = (row >= first_rows[1]) + (row >= first_rows[2]) + (row >= first_rows[3]);
    return {&slices[index], int64_t{row - first_rows[index]} * size_k};
  }
};

/// From a byte of codes to its two entries. Each lane has a column of its own, so look-ups have no bank conflicts.
class alignas(16) LookupTable {
 public:
  template <class T, int kThreads>
  __device__ __forceinline__ void fill(const float* codebook) {
#pragma unroll
    for (int first = 0; first < 256; first += kThreads / 8) {
      const int byte = first + threadIdx.x / 8;
      const uint32_t pair = pair_of<T>(codebook[byte / 16], codebook[byte % 16]);
      store_raw(&pairs_[byte][threadIdx.x % 8 * 4], Pairs{pair, pair, pair, pair});
    }
  }

  __device__ __forceinline__ Pairs look_up(uint32_t codes) const {
    const unsigned column = __cvta_generic_to_shared(&pairs_[0][threadIdx.x % kWarp]);
    Pairs entries;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      // One instruction picks the byte, multiplies it by the size of a row and adds the column.
      entries[byte] = *static_cast<const uint32_t*>(__cvta_shared_to_generic(__dp4a(codes, 128U << 8 * byte, column)));
    }
    return entries;
  }

 private:
  uint32_t pairs_[256][kWarp];
};

/// For up to `kGemvRows` rows.
template <class T>
void run_gemv(const Context& context, const Bnb4Linear<T>& op);

/// For up to `kQuantizedPassRows`. `partials` is scratch memory.
template <class T>
void run_gemm(const Context& context, const Bnb4Linear<T>& op, float* partials);

}  // namespace onefit::cuda
