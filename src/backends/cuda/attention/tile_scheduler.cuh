// The tile scheduler of the attention kernels. It runs on the device, and orders the work so that no long tile starts
// late.
#pragma once

#include "backends/cuda/device.cuh"
#include "ops/attention_tiles.h"

namespace onefit::cuda {

/// Work tiles in the order in which they start, at the start of the workspace. One may be empty.
template <class Work>
struct TileScheduler {
  static_assert(sizeof(Work) + sizeof(float2) <= kWorkTileBytes);

  int count;
  float2* times;  ///< How long each takes, and when it should start.
  Work* work_tiles;
  float at_once;  ///< Somewhat fewer than run together, since moving a work tile costs reads.

  /// Each work tile is done by so many thread blocks, for different heads.
  TileScheduler(const Context& context, int count, int blocks_each)
      : count(count),
        times(context.scratch<float2>()),
        work_tiles(reinterpret_cast<Work*>(times + count)),
        at_once(0.7F * context.target.processors / blocks_each) {}

  int64_t bytes() const { return round_up(count * (sizeof(Work) + sizeof(float2)), 256); }

  /// By one thread block, from `division.work(i)` and `division.cost(work)`. Work tiles keep their order, so that those
  /// with the same inputs run together, unless one would end late.
  template <class Division>
  __device__ void fill(const Division& division) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) times[i].x = division.cost(division.work(i));
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      float left = 0;
      for (int later = i; later < count; ++later) left += times[later].x;
      times[i].y = times[i].x == 0 ? 0 : -fmaxf(left, times[i].x * at_once);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const float start = times[i].y;
      int place = 0;
      for (int other = 0; other < count; ++other) place += other < i ? times[other].y <= start : times[other].y < start;
      work_tiles[place] = division.work(i);
    }
  }
};

}  // namespace onefit::cuda
