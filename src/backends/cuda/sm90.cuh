// PTX that exists from compute capability 9.0 on: mbarriers, clusters and TMA bulk copies. A kernel that uses it is in
// a *_sm90a.cu file, or has its body under `__CUDA_ARCH__ >= 900`.
#pragma once

#include "backends/cuda/tile.cuh"

namespace onefit::cuda {

/// Lets wgmma and TMA see what this thread wrote to shared memory. It is also needed before TMA overwrites what threads
/// have read: an mbarrier's arrival can overtake their loads, which may be queued behind another kernel's.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Shows the mbarriers that this block has initialised to its cluster. Other writes are not ordered.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The same address in the shared memory of that block of the cluster (distributed shared memory).
__device__ __forceinline__ uint32_t map_to_block(const void* pointer, int block) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(pointer)), "r"(block));
  return mapped;
}

/// A phase completes when all have arrived and the expected bytes are there.
class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    fence_proxy_async();
  }

  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// One arrival for the whole warp.
  __device__ void warp_arrives() {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_block(this, block)) : "memory");
  }

  /// Writes to `to` in that block, whose mbarrier counts the bytes.
  template <class T>
  __device__ void send(int block, T* to, const T& value) {
    struct Words {
      uint32_t items[sizeof(T) / 4];
    };
    const auto words = same_bits<Words>(value);
    if constexpr (sizeof(T) == 16 && alignof(T) == 16) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
                       map_to_block(to, block)),
                   "r"(words.items[0]), "r"(words.items[1]), "r"(words.items[2]), "r"(words.items[3]),
                   "r"(map_to_block(this, block))
                   : "memory");
    } else {
      for (int i = 0; i < sizeof(T) / 4; ++i) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                         map_to_block(to, block) + 4 * i),
                     "r"(words.items[i]), "r"(map_to_block(this, block))
                     : "memory");
      }
    }
  }

  /// For a phase to complete, counted from zero. Phase -1 is complete at the start.
  __device__ void wait(int phase) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n@!ended bra "
        "again;\n}" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// An SM divides its memory between L1 and shared memory only when it is idle. This asks for all of the latter, so that
/// the next kernels can start beside this one.
template <class Kernel>
void leave_room_for_dependents(Kernel kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
}

/// Copies a multiple of 16 bytes to shared memory, by TMA.
__device__ __forceinline__ void bulk_copy(void* to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(barrier.address())
               : "memory");
}

}  // namespace onefit::cuda
