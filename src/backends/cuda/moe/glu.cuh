// The experts' activation on eight hidden columns, which come from two runs of eight in `gate_up`.
#pragma once

#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/moe/moe.h"

namespace onefit::cuda {

struct GluRuns {
  Pairs first, second;

  /// The first starts at `gate_col`, and the second so much later.
  __device__ __forceinline__ static int distance(const GluFormula& glu) { return glu.interleaved ? 8 : glu.width; }

  template <class T>
  __device__ __forceinline__ Pairs activate(const GluFormula& glu, float weight) const {
    const GluRuns apart = unzipped(glu);
    Floats<8> gate = unpair<T>(apart.first);
    const Floats<8> up = unpair<T>(apart.second);
#pragma unroll
    for (int i = 0; i < 8; ++i) gate[i] = weight * glu.value(gate[i], up[i], Sigmoid{});
    return paired<T>(gate);
  }

  /// Becomes its gradient. `hidden` comes as its gradient and leaves as its value. Returns the weight's gradient.
  template <class T>
  __device__ __forceinline__ float backward(const GluFormula& glu, float weight, Pairs& hidden) {
    const GluRuns apart = unzipped(glu);
    Floats<8> gate = unpair<T>(apart.first), up = unpair<T>(apart.second), values = unpair<T>(hidden);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = glu.backward(gate[i], up[i], weight * values[i], Sigmoid{});
      sum += value * values[i];
      values[i] = weight * value;
    }
    hidden = paired<T>(values);
    *this = GluRuns{paired<T>(gate), paired<T>(up)}.zipped(glu);
    return sum;
  }

 private:
  /// The gates first, and the ups second.
  __device__ __forceinline__ GluRuns unzipped(const GluFormula& glu) const {
    if (!glu.interleaved) return *this;
    const auto pick = [this](uint32_t bytes) {
      return Pairs{__byte_perm(first[0], first[1], bytes), __byte_perm(first[2], first[3], bytes),
                   __byte_perm(second[0], second[1], bytes), __byte_perm(second[2], second[3], bytes)};
    };
    return {pick(0x5410), pick(0x7632)};
  }

  __device__ __forceinline__ GluRuns zipped(const GluFormula& glu) const {
    if (!glu.interleaved) return *this;
    const auto pick = [this](int i) {
      return Pairs{__byte_perm(first[i], second[i], 0x5410), __byte_perm(first[i], second[i], 0x7632),
                   __byte_perm(first[i + 1], second[i + 1], 0x5410), __byte_perm(first[i + 1], second[i + 1], 0x7632)};
    };
    return {pick(0), pick(2)};
  }
};

}  // namespace onefit::cuda
