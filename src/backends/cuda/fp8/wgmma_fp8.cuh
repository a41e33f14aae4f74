// wgmma on FP8 operands. A `Panel` then holds 64 rows of one group of 128 codes.
#pragma once

#include "backends/cuda/fp8/stack.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {

/// TMA moves the codes as if each two were one bf16, so its columns count pairs.
inline CUtensorMap tensor_map_of_codes(const Tensor& codes, int box_rows = kPanelCols) {
  return encode_tensor_map<2>(codes.data, {codes.cols / 2, codes.rows}, {codes.stride}, box_rows);
}

/// The input's codes, and those of each slice of the weights.
struct Fp8Maps {
  CUtensorMap in, weights[Fp8Stack::kSlices];

  Fp8Maps(const Fp8Gemm& gemm, int in_rows) : in(tensor_map_of_codes(gemm.in, in_rows)), weights() {
    for (size_t i = 0; i < gemm.weights.size(); ++i) weights[i] = tensor_map_of_codes(gemm.weights[i].codes);
  }
};

#define ONEFIT_ACC_8(at)                                                                                             \
  "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), "+f"(d[at + 5]), "+f"(d[at + 6]), \
      "+f"(d[at + 7])
#define ONEFIT_ACC_32(at) ONEFIT_ACC_8(at), ONEFIT_ACC_8(at + 8), ONEFIT_ACC_8(at + 16), ONEFIT_ACC_8(at + 24)
#define ONEFIT_TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define ONEFIT_THIRTY(a, b, c) ONEFIT_TEN(a) ONEFIT_TEN(b) ONEFIT_TEN(c)

/// d = a · b over a K of 32, or += with `add`. The numbers are those of the operands after the accumulator's.
#define ONEFIT_WGMMA(cols, list, n0, n1, n2, ...)                                                             \
  __device__ __forceinline__ void wgmma_e4m3(Accumulator<cols>& d, Descriptor a, Descriptor b, bool add) {    \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #n2 ", 0;\nwgmma.mma_async.sync.aligned.m64n" #cols \
                 "k32.f32.e4m3.e4m3 {" list "}, %" #n0 ", %" #n1 ", add, 1, 1;\n}"                            \
                 : __VA_ARGS__                                                                                \
                 : "l"(a), "l"(b), "r"(int{add}));                                                            \
  }

ONEFIT_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, ONEFIT_ACC_8(0))
ONEFIT_WGMMA(64, ONEFIT_THIRTY(, 1, 2) "%30,%31", 32, 33, 34, ONEFIT_ACC_32(0))
ONEFIT_WGMMA(128, ONEFIT_THIRTY(, 1, 2) ONEFIT_THIRTY(3, 4, 5) "%60,%61,%62,%63", 64, 65, 66, ONEFIT_ACC_32(0),
             ONEFIT_ACC_32(32))

#undef ONEFIT_WGMMA
#undef ONEFIT_THIRTY
#undef ONEFIT_TEN
#undef ONEFIT_ACC_32
#undef ONEFIT_ACC_8

/// Starts sums = a · bᵀ over one group. FP8 tensor cores keep only some 14 bits of a sum, so none runs any longer.
template <int kCols>
__device__ __forceinline__ void start_group(Accumulator<kCols>& sums, const Panel& a, const Panel& b) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i) wgmma_e4m3(sums, a.k_major(i), b.k_major(i), i > 0);
  wgmma_commit();
}

}  // namespace onefit::cuda
