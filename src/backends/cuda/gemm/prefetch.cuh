// Keeps the memory busy between the kernels of a decoding step, which wait for each other.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

/// Into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/// The weights of later kernels that one kernel fetches into the L2 cache. Its last blocks share them.
class WeightPrefetch {
 public:
  WeightPrefetch(const Context& context, const FusedLinear& op, int64_t blocks) {
    const Tensor part = prefetched_by(op, context.target);
    from_ = part.data;
    bytes_ = narrow(part.cols / 16 * 16);
    const int64_t sharing = std::min<int64_t>(blocks, 2 * context.target.processors);
    first_block_ = narrow(blocks - sharing);
    each_ = narrow(round_up(ceil_div(bytes_, sharing), 1024));
  }

  /// By the first `threads` of a block.
  __device__ __forceinline__ void issue(int block, int threads) const {
    if (block < first_block_) return;
    const int begin = (block - first_block_) * each_, end = min(bytes_, begin + each_);
#pragma unroll 1
    for (int at = begin + 128 * threadIdx.x; at < end; at += 128 * threads) prefetch_line(from_ + at);
  }

 private:
  const std::byte* from_;
  int bytes_, first_block_, each_;
};

}  // namespace onefit::cuda
