// PTX of sm_90a alone, for the *_sm90a.cu files: warpgroup MMA (wgmma), with operands that TMA loads.
//
// Operands lie in shared memory as panels: rows of 64 bf16 numbers, with the 128-byte swizzle.
#pragma once

#include <array>

#include "backends/cuda/sm90.cuh"

namespace onefit::cuda {

constexpr int kWarpgroupThreads = 4 * kWarp;
constexpr int kPanelCols = 64;

/// Tells the compiler that all lanes have the same.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kFullMask, value, 0); }

__device__ __forceinline__ int warpgroup() { return uniform(threadIdx.x / kWarpgroupThreads); }

/// Of a warpgroup's 64 rows, the first of this warp's 16.
__device__ __forceinline__ int first_warp_row() { return threadIdx.x / kWarp % 4 * 16; }

/// A stage of a pipeline, and the phase of its mbarriers.
template <int kStages>
struct RingPosition {
  unsigned stage = 0, phase = 0;

  __device__ void operator++() {
    if (++stage == kStages) stage = 0, ++phase;
  }
  __device__ bool has_moved() const { return (stage | phase) != 0; }
  __device__ unsigned stage_before() const { return (stage == 0 ? kStages : stage) - 1; }
};

template <int kCount>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// wgmma's matrix descriptor of an operand in shared memory.
using Descriptor = uint64_t;

/// 64 x 64 numbers. Those that lie side by side in memory make a taller or a wider operand.
struct alignas(1024) Panel {
  Pairs chunks[kPanelCols][8];  // NOLINT(modernize-avoid-c-arrays)

  __device__ Pairs& chunk(int row, int index) { return chunks[row][index ^ row % 8]; }

  /// The columns from 16 * `step` on, as a K-major operand.
  __device__ Descriptor k_major(int step) const { return descriptor() + step * 32 / 16; }

  /// The rows from 16 * `step` on, as an MN-major operand.
  __device__ Descriptor mn_major(int step) const { return descriptor() + step * 16 * sizeof(chunks[0]) / 16; }

  /// Rows 16 * `warp` on and columns 16 * `step` on, in the fragment layout of wgmma's A operand and accumulator.
  /// `kTransposed` gives that part of the transposed panel.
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
  __device__ void tma_load(const CUtensorMap& matrix, int row, int col, Mbarrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(this)),
        "l"(&matrix), "r"(col), "r"(row), "r"(barrier.address())
        : "memory");
  }

  /// Fills some rows, from `first` on, from that place of one of several matrices.
  __device__ void tma_load_rows(int first, const CUtensorMap& matrices, int matrix, int row, int col,
                                Mbarrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(chunks[first])),
        "l"(&matrices), "r"(col), "r"(row), "r"(matrix), "r"(barrier.address())
        : "memory");
  }

  /// `tma_load`, multicast to both blocks of a cluster of two, with the evict-first policy in the L2 cache.
  __device__ void tma_multicast(const CUtensorMap& matrix, int row, int col, Mbarrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
        "[%0], [%1, {%2, "
        "%3}], [%4], %5, %6;" ::"r"(shared_address(this)),
        "l"(&matrix), "r"(col), "r"(row), "r"(barrier.address()), "h"(uint16_t{3}), "l"(evict_first())
        : "memory");
  }

 private:
  __device__ uint32_t lane_address(int step) {
    const int warp = threadIdx.x / kWarp % 4, lane = threadIdx.x % kWarp;
    return shared_address(&chunk(16 * warp + lane % 16, lane / 16)) ^ 32 * step;
  }

  /// In units of 16 bytes: the start address, the leading byte offset (the next panel) and the stride byte offset (the
  /// next eight rows). Then the swizzle mode.
  __device__ Descriptor descriptor() const {
    return shared_address(this) % (1 << 18) / 16 | sizeof(chunks) / 16 << 16 | 8 * sizeof(chunks[0]) / 16 << 32 |
           Descriptor{1} << 62;
  }
};

/// The TMA descriptor of bf16 numbers, whose axes go from the fastest. Strides are in bytes.
template <size_t kAxes>
CUtensorMap encode_tensor_map(void* data, const std::array<int64_t, kAxes>& sizes,
                              const std::array<int64_t, kAxes - 1>& strides, cuuint32_t box_rows,
                              cuuint32_t box_depth = 1) {
  const cuuint32_t box[] = {kPanelCols, box_rows, box_depth}, steps[] = {1, 1, 1};
  CUtensorMap map;
  check(cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kAxes, data, same_bits<std::array<cuuint64_t, kAxes>>(sizes).data(),
      same_bits<std::array<cuuint64_t, kAxes - 1>>(strides).data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

/// Of a matrix that is `in_packs`, for `Panel::tma_load`.
inline CUtensorMap tensor_map(const Tensor& t) {
  return encode_tensor_map<2>(t.data, {t.cols, t.rows}, {t.stride * size_of(t.dtype)}, kPanelCols);
}

/// Of a tensor each of whose rows is a matrix with `cols` columns, for `Panel::tma_load_rows` of so many `rows`.
inline CUtensorMap tensor_map_of_rows(const Tensor& t, int64_t cols, int rows) {
  return encode_tensor_map<3>(t.data, {cols, t.cols / cols, t.rows},
                              {cols * size_of(t.dtype), t.stride * size_of(t.dtype)}, rows);
}

/// A warpgroup's accumulator, [64, kCols]. Each warp has 16 rows, and each four floats lie as `mma` leaves them.
template <int kCols>
struct Accumulator : Floats<kCols / 2> {
  /// Columns 16 * `step` on, rounded.
  __device__ Pairs rounded(int step) const {
    Floats<8> part;
#pragma unroll
    for (int i = 0; i < 8; ++i) part[i] = this->items[8 * step + i];
    return paired(part);
  }

  /// Keeps the compiler from moving uses of the registers across a wait.
  __device__ void pin() {
#pragma unroll
    for (float& value : this->items) asm volatile("" : "+f"(value)::"memory");
  }
};

/// wgmmas are issued between these two, and run asynchronously.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Until at most `kPending` committed groups are in flight.
template <int kPending = 0, class... All>
__device__ __forceinline__ void wgmma_wait(All&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (accumulators.pin(), ...);
}

#define ONEFIT_ACC_8(at)                                                                                             \
  "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), "+f"(d[at + 5]), "+f"(d[at + 6]), \
      "+f"(d[at + 7])
#define ONEFIT_ACC_32(at) ONEFIT_ACC_8(at), ONEFIT_ACC_8(at + 8), ONEFIT_ACC_8(at + 16), ONEFIT_ACC_8(at + 24)
#define ONEFIT_TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define ONEFIT_THIRTY(a, b, c) ONEFIT_TEN(a) ONEFIT_TEN(b) ONEFIT_TEN(c)
#define ONEFIT_SIXTY ONEFIT_THIRTY(, 1, 2) ONEFIT_THIRTY(3, 4, 5)

/// d = a · b over a K of 16, or += with `add`. `kMnMajor` says that `b` is from `Panel::mn_major`, and `kAIsMnMajor`
/// the same of `a`. The numbers are those of the operands after the accumulator's.
///
/// In some loops ptxas 13.0 gives the registers of an `a` that was loaded before the loop to another wgmma. Run the op
/// tests on a card after any change to such a loop.
#define ONEFIT_WGMMA(cols, list, n0, n1, n2, n3, n4, n5, n6, ...)                                                  \
  template <bool kMnMajor>                                                                                         \
  __device__ __forceinline__ void wgmma(Accumulator<cols>& d, const Pairs& a, Descriptor b, bool add) {            \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #n5 ", 0;\nwgmma.mma_async.sync.aligned.m64n" #cols      \
                 "k16.f32.bf16.bf16 {" list "}, {%" #n0 ",%" #n1 ",%" #n2 ",%" #n3 "}, %" #n4 ", add, 1, 1, %" #n6 \
                 ";\n}"                                                                                            \
                 : __VA_ARGS__                                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}), "n"(int{kMnMajor}));         \
  }                                                                                                                \
  template <bool kMnMajor, bool kAIsMnMajor = false>                                                               \
  __device__ __forceinline__ void wgmma(Accumulator<cols>& d, Descriptor a, Descriptor b, bool add) {              \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #n2 ", 0;\nwgmma.mma_async.sync.aligned.m64n" #cols      \
                 "k16.f32.bf16.bf16 {" list "}, %" #n0 ", %" #n1 ", add, 1, 1, %" #n3 ", %" #n4 ";\n}"             \
                 : __VA_ARGS__                                                                                     \
                 : "l"(a), "l"(b), "r"(int{add}), "n"(int{kAIsMnMajor}), "n"(int{kMnMajor}));                      \
  }

ONEFIT_WGMMA(8, "%0,%1,%2,%3", 4, 5, 6, 7, 8, 9, 10, "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]))
ONEFIT_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14, ONEFIT_ACC_8(0))
ONEFIT_WGMMA(32, ONEFIT_TEN() "%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22, ONEFIT_ACC_8(0), ONEFIT_ACC_8(8))
ONEFIT_WGMMA(64, ONEFIT_THIRTY(, 1, 2) "%30,%31", 32, 33, 34, 35, 36, 37, 38, ONEFIT_ACC_32(0))
ONEFIT_WGMMA(128, ONEFIT_SIXTY "%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70, ONEFIT_ACC_32(0), ONEFIT_ACC_32(32))
ONEFIT_WGMMA(256,
             ONEFIT_SIXTY ONEFIT_THIRTY(6, 7, 8) ONEFIT_THIRTY(9, 10, 11) "%120,%121,%122,%123,%124,%125,%126,%127",
             128, 129, 130, 131, 132, 133, 134, ONEFIT_ACC_32(0), ONEFIT_ACC_32(32), ONEFIT_ACC_32(64),
             ONEFIT_ACC_32(96))

#undef ONEFIT_WGMMA
#undef ONEFIT_SIXTY
#undef ONEFIT_THIRTY
#undef ONEFIT_TEN
#undef ONEFIT_ACC_32
#undef ONEFIT_ACC_8

}  // namespace onefit::cuda
