// What the fast kernels of Gated DeltaNet share. Outside the GEMMs a warp has one head of a token, four numbers a lane.
#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/recurrent/delta_net.h"
#include "ops/delta_net_inputs.h"
#include "ops/delta_net_workspace.h"

namespace onefit::cuda::delta {

constexpr int kChunk = ChunkedDeltaWorkspace::kChunk;
constexpr int kDim = ChunkedDeltaWorkspace::kDim;
constexpr int kTaps = ChunkedDeltaWorkspace::kTaps;

using Quad = Floats<4>;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarp; }

/// Zeros otherwise.
template <class T>
__device__ __forceinline__ Pack<T, 4> load_quad_if(bool real, const T* from) {
  return same_bits<Pack<T, 4>>(real ? *reinterpret_cast<const uint64_t*>(from) : uint64_t{0});
}

template <class T>
__device__ __forceinline__ void store_quad(T* to, const Quad& x) {
  store_raw(reinterpret_cast<uint32_t*>(to), Pack<uint32_t, 2>{pair_of<T>(x[0], x[1]), pair_of<T>(x[2], x[3])});
}

/// Over the whole head.
__device__ __forceinline__ float head_dot(const Quad& a, const Quad& b) {
  return warp_reduce(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

/// The slot of a segment's first chunk. Those of a batch rise with no prefix sum, as each segment may waste one.
__device__ __forceinline__ int first_slot(const Segment& segment) { return segment.begin / kChunk + segment.index; }

inline unsigned slots_of(const GatedDeltaNet& op) {
  return ChunkedDeltaWorkspace::chunk_slots(op.in.rows, op.segments());
}

/// Up to `kChunk` tokens of a segment.
struct Chunk {
  Segment segment;
  int first;  ///< Within the segment.

  __device__ static Chunk in_slot(const SegmentTable& segments, int slot) {
    const Segment segment = segments.search(slot, [](const Segment& each) { return first_slot(each); });
    return {segment, (slot - first_slot(segment)) * kChunk};
  }

  __device__ int row() const { return segment.begin + first; }
  __device__ int slot() const { return first_slot(segment) + first / kChunk; }
  /// Not positive in a wasted slot.
  __device__ int tokens() const { return min(kChunk, segment.length - first); }
};

/// A lane's four channels of the convolution, and their inputs for the latest tokens.
struct Convolution {
  Quad taps[kTaps];    // [channel][tap]
  Quad window[kTaps];  // [tap][channel]

  template <class T>
  __device__ __forceinline__ void load_taps(const DeltaNetInputs<T>& inputs, int channel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) taps[i] = load<kTaps>(inputs.filter + (channel + i) * kTaps);
  }

  /// So that `next` is for that token.
  template <class T>
  __device__ __forceinline__ void seek(const DeltaNetInputs<T>& inputs, const Segment& segment, int token,
                                       int channel) {
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      const T* from = inputs.find(segment, token - kTaps + tap, channel);
      window[tap] = widen(load_quad_if(from != nullptr, from));
    }
  }

  __device__ __forceinline__ Quad next(const Quad& input) {
    Quad sum{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      window[tap] = tap + 1 < kTaps ? window[(tap + 1) % kTaps] : input;
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += taps[i][tap] * window[tap][i];
    }
    return sum;
  }
};

/// SiLU and, for q and k, the L2 norm. It has no branch, so that the latencies of several tokens overlap.
__device__ __forceinline__ Quad activate(Quad x, bool is_normed) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] *= sigmoid(x[i]);
  const float inverse_length = rsqrtf(head_dot(x, x) + kL2Epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] *= is_normed ? inverse_length : 1;
  return x;
}

/// RMSNorm(readout) * SiLU(z)
__device__ __forceinline__ Quad gated_norm(Quad readout, const Quad& z, const Quad& gain, float epsilon) {
  const float scale = rsqrtf(head_dot(readout, readout) / kDim + epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) readout[i] *= scale * gain[i] * z[i] * sigmoid(z[i]);
  return readout;
}

}  // namespace onefit::cuda::delta
