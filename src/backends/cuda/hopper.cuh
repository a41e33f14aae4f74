// Hopper's own instructions: barriers that count bytes, the copy engine, and products by a group of four warps.
//
// Operands lie in shared memory as panels: rows of 64 bf16 numbers, whose 16-byte chunks are swizzled.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

/// Kernels that use this file return at once without it. See `Context::has_warp_groups`.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpGroups = true;
#else
constexpr bool kHasWarpGroups = false;
#pragma nv_diag_suppress declared_but_not_referenced  // what only those kernels use
#endif

constexpr int kGroupThreads = 4 * kWarp;
constexpr int kPanelCols = 64;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

/// The block's dynamic shared memory. A kernel that has no other gets it aligned.
template <class T>
__device__ __forceinline__ T& shared_as() {
  extern __shared__ __align__(1024) std::byte aligned_shared[];
  return *reinterpret_cast<T*>(aligned_shared);
}

/// Tells the compiler that all lanes have the same.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_group() { return uniform(threadIdx.x / kGroupThreads); }

template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// Lets products and the copy engine see what this thread wrote to shared memory.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Shows the barriers that this block has started to its cluster. Other writes are not ordered.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// The same place of shared memory in that block of the cluster.
__device__ __forceinline__ uint32_t twin_of(const void* pointer, int block) {
  uint32_t twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(pointer)), "r"(block));
  return twin;
}

/// A round ends when all have arrived and the bytes that they announced are there.
class Barrier {
 public:
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    publish_shared();
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// One arrival for the whole warp.
  __device__ void warp_arrives() {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin_of(this, block)) : "memory");
  }

  /// Writes to `to` in that block, whose barrier counts the bytes.
  template <class T>
  __device__ void send(int block, T* to, const T& value) {
    const auto words = same_bits<Pack<uint32_t, sizeof(T) / 4>>(value);
    for (int i = 0; i < sizeof(T) / 4; ++i) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                       twin_of(to, block) + 4 * i),
                   "r"(words.items[i]), "r"(twin_of(this, block))
                   : "memory");
    }
  }

  /// For the end of a round, counted from zero. Round -1 has ended at the start.
  __device__ void wait(int round) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n@!ended bra "
        "again;\n}" ::"r"(address()),
        "r"(round & 1)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Copies a multiple of 16 bytes to shared memory.
__device__ __forceinline__ void fetch(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(barrier.address())
               : "memory");
}

/// How a product finds an operand in shared memory.
using Operand = uint64_t;

/// 64 x 64 numbers. Those that lie side by side in memory make a taller or a wider operand.
struct alignas(1024) Panel {
  Pairs chunks[kPanelCols][8];  // NOLINT(modernize-avoid-c-arrays)

  __device__ Pairs& chunk(int row, int index) { return chunks[row][index ^ row % 8]; }

  /// The columns from 16 * `step` on, where the depth runs along the rows.
  __device__ Operand along(int step) const { return operand() + step * 32 / 16; }

  /// The rows from 16 * `step` on, where each row is one depth.
  __device__ Operand across(int step) const { return operand() + step * 16 * sizeof(chunks[0]) / 16; }

  /// Rows 16 * `warp` on and columns 16 * `step` on, as a product takes its left side from registers and leaves its
  /// sums. `kTransposed` gives that part of the transposed panel.
  template <bool kTransposed = false>
  __device__ Pairs load(int step) {
    Pairs x;
    const int warp = threadIdx.x / kWarp % 4, lane = threadIdx.x % kWarp;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(shared_address(&chunk(16 * step + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(lane_address(step))
                   : "memory");
    }
    return x;
  }

  __device__ void store(int step, const Pairs& x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(lane_address(step)), "r"(x[0]),
                 "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
  }

  /// Fills it from that place of a matrix, with zeros beyond the edges.
  __device__ void fetch(const CUtensorMap& matrix, int row, int col, Barrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(this)),
        "l"(&matrix), "r"(col), "r"(row), "r"(barrier.address())
        : "memory");
  }

  /// The same for both blocks of a cluster of two, and as the first to leave the L2 cache again.
  __device__ void fetch_for_both(const CUtensorMap& matrix, int row, int col, Barrier& barrier) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
        "[%0], [%1, {%2, "
        "%3}], [%4], %5, %6;" ::"r"(shared_address(this)),
        "l"(&matrix), "r"(col), "r"(row), "r"(barrier.address()), "h"(uint16_t{3}), "l"(policy)
        : "memory");
  }

 private:
  __device__ uint32_t lane_address(int step) {
    const int warp = threadIdx.x / kWarp % 4, lane = threadIdx.x % kWarp;
    return shared_address(&chunk(16 * warp + lane % 16, lane / 16)) ^ 32 * step;
  }

  /// In units of 16 bytes: its start, the way to the next panel, and that to the next eight rows. Then the swizzle.
  __device__ Operand operand() const {
    return shared_address(this) % (1 << 18) / 16 | sizeof(chunks) / 16 << 16 | 8 * sizeof(chunks[0]) / 16 << 32 |
           Operand{1} << 62;
  }
};

/// Describes a bf16 matrix, which is `in_packs`, for `Panel::fetch`.
inline CUtensorMap panels_of(const Tensor& t) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(t.cols), static_cast<cuuint64_t>(t.rows)};
  const cuuint64_t stride = t.stride * sizeof(Bf16);
  const cuuint32_t box[] = {kPanelCols, kPanelCols}, steps[] = {1, 1};
  CUtensorMap map;
  check(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, t.data, sizes, &stride, box, steps,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

/// A warp group's sums for 64 rows. Each warp has 16 rows, and each four floats lie as `mma` leaves them.
template <int kCols>
struct Sums : Floats<kCols / 2> {
  /// Columns 16 * `step` on, rounded.
  __device__ Pairs rounded(int step) const {
    Floats<8> part;
#pragma unroll
    for (int i = 0; i < 8; ++i) part[i] = this->items[8 * step + i];
    return paired(part);
  }

  /// Keeps the compiler from moving their uses across a wait.
  __device__ void pin() {
#pragma unroll
    for (float& sum : this->items) asm volatile("" : "+f"(sum)::"memory");
  }
};

/// Products are queued between these two, and run while the warps go on.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Until at most the last `kLeft` batches still run.
template <int kLeft = 0, class... All>
__device__ __forceinline__ void await_products(All&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
  (sums.pin(), ...);
}

#define ONEFIT_SUMS_8(at)                                                                                            \
  "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), "+f"(d[at + 5]), "+f"(d[at + 6]), \
      "+f"(d[at + 7])
#define ONEFIT_SUMS_32(at) ONEFIT_SUMS_8(at), ONEFIT_SUMS_8(at + 8), ONEFIT_SUMS_8(at + 16), ONEFIT_SUMS_8(at + 24)
#define ONEFIT_TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define ONEFIT_THIRTY ONEFIT_TEN() ONEFIT_TEN(1) ONEFIT_TEN(2)

/// d = a · b over a depth of 16, or += with `add`. `kAcross` says that `b` is from `Panel::across`.
///
/// In some loops ptxas 13.0 gives the registers of an `a` that was loaded before the loop to another product. Run the
/// op tests on a card after any change to such a loop.
template <bool kAcross>
__device__ __forceinline__ void multiply(Sums<64>& d, const Pairs& a, Operand b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %37, 0;\nwgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{" ONEFIT_THIRTY "%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1, %38;\n}"
      : ONEFIT_SUMS_32(0)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kAcross}));
}

template <bool kAcross>
__device__ __forceinline__ void multiply(Sums<64>& d, Operand a, Operand b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %34, 0;\nwgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{" ONEFIT_THIRTY "%30,%31}, %32, %33, add, 1, 1, 0, %35;\n}"
      : ONEFIT_SUMS_32(0)
      : "l"(a), "l"(b), "r"(int{add}), "n"(int{kAcross}));
}

template <bool kAcross>
__device__ __forceinline__ void multiply(Sums<256>& d, Operand a, Operand b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\nwgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
      "{" ONEFIT_THIRTY ONEFIT_TEN(3) ONEFIT_TEN(4) ONEFIT_TEN(5) ONEFIT_TEN(6) ONEFIT_TEN(7) ONEFIT_TEN(8)
          ONEFIT_TEN(9) ONEFIT_TEN(10)
              ONEFIT_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, add, 1, 1, 0, %131;\n}"
      : ONEFIT_SUMS_32(0), ONEFIT_SUMS_32(32), ONEFIT_SUMS_32(64), ONEFIT_SUMS_32(96)
      : "l"(a), "l"(b), "r"(int{add}), "n"(int{kAcross}));
}

#undef ONEFIT_THIRTY
#undef ONEFIT_TEN
#undef ONEFIT_SUMS_32
#undef ONEFIT_SUMS_8

}  // namespace onefit::cuda
