// Tiles of 16-bit numbers in shared memory, and a warp's GEMM over them, for every card from compute capability 7.5 on.
#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

/// The block's dynamic shared memory. A kernel that has no other gets it aligned.
template <class T>
__device__ __forceinline__ T& shared_as() {
  extern __shared__ __align__(1024) std::byte aligned_shared[];
  return *reinterpret_cast<T*>(aligned_shared);
}

/// Copies 16 bytes to shared memory, or writes zeros there and reads nothing. From 8.0 on it is asynchronous.
__device__ __forceinline__ void copy_async(Pairs& to, const void* from, bool real = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
#else
  to = real ? *static_cast<const Pairs*>(from) : Pairs{};
#endif
}

/// For all of this thread's `copy_async`.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Until at most `kPending` of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

/// Four 8 x 8 matrices as fragments. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed = false>
__device__ __forceinline__ Pairs ldmatrix(uint32_t address) {
  Pairs x;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address)
                 : "memory");
  }
  return x;
}

template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;
  return same_bits<uint32_t>(__hadd2(same_bits<Pair>(a), same_bits<Pair>(b)));
}

/// Of an 8 x 8 matrix, of which each lane has a pair as a fragment does.
__device__ __forceinline__ uint32_t transposed(uint32_t matrix) {
  uint32_t result = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

/// How an operand lies in its tile: with K along the rows of memory, or with M or N.
enum class Major : uint8_t { k, mn };

/// [kRows, kCols], in blocks of columns that are swizzled against bank conflicts. A chunk is eight numbers. Rows and
/// columns that name a fragment are multiples of 16.
template <int kRows, int kCols>
struct alignas(128) Tile {
  static constexpr int kBlockChunks = kCols % 64 == 0 ? 8 : kCols % 32 == 0 ? 4 : 2;
  static constexpr int kBlocks = kCols / 8 / kBlockChunks;

  Pairs chunks[kBlocks][kRows][kBlockChunks];  // NOLINT(modernize-avoid-c-arrays)

  __device__ static unsigned swizzle(unsigned row) { return row / (8 / kBlockChunks) % kBlockChunks; }

  __device__ Pairs& chunk(unsigned row, unsigned index) {
    return chunks[index / kBlockChunks][row][index % kBlockChunks ^ swizzle(row)];
  }

  /// The two numbers from an even column on.
  __device__ uint32_t& pair(unsigned row, unsigned col) { return chunk(row, col / 8)[col % 8 / 2]; }

  /// By all `kThreads` of a block: `source(row)` points to a row's first number. Rows from `rows` on and columns from
  /// `cols` on become zero, and `source` is not asked for them.
  template <int kThreads, int kFilledBlocks = kBlocks, class Source>
  __device__ __forceinline__ void fill(const Source& source, int rows, int cols) {
    constexpr int kRowsAtOnce = kThreads / kBlockChunks < kRows ? kThreads / kBlockChunks : kRows;
    constexpr int kBlocksAtOnce = kThreads / kBlockChunks / kRowsAtOnce;
    const unsigned index = threadIdx.x % kBlockChunks, first_row = threadIdx.x / kBlockChunks % kRowsAtOnce;
    const int first_block = kBlocksAtOnce == 1 ? 0 : threadIdx.x / kBlockChunks / kRowsAtOnce;
#pragma unroll
    for (int above = 0; above < kRows; above += kRowsAtOnce) {
      const int row = above + first_row;
      const auto* from = source(min(row, rows - 1));
#pragma unroll
      for (int before = 0; before < kFilledBlocks; before += kBlocksAtOnce) {
        const int block = before + first_block, col = 8 * (block * kBlockChunks + index);
        if (kFilledBlocks % kBlocksAtOnce != 0 && block >= kFilledBlocks) break;
        copy_async(chunks[block][row][index ^ swizzle(first_row)], from + col, row < rows && col < cols);
      }
    }
  }

  /// `mma`'s A operand, for the 16 x 16 from `m` and `k` on.
  template <Major kMajor>
  __device__ __forceinline__ Pairs load_a(int m, int k) const {
    return kMajor == Major::k ? load<false, true>(m, k) : load<true, false>(k, m);
  }

  /// Its B operand for the eight columns from `n` on, and then for the next eight.
  template <Major kMajor>
  __device__ __forceinline__ Pairs load_b(int n, int k) const {
    return kMajor == Major::k ? load<false, false>(n, k) : load<true, true>(k, n);
  }

 private:
  /// The quarters of a 16 x 16 square, with the second below the first if `kDownFirst`, else beside it.
  template <bool kTransposed, bool kDownFirst>
  __device__ __forceinline__ Pairs load(unsigned row, unsigned col) const {
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned own_row = kDownFirst ? lane % 16 : lane / 16 * 8 + lane % 8;
    const unsigned own_chunk = kDownFirst ? lane / 16 : lane / 8 % 2;
    const unsigned own = own_row * kBlockChunks + (own_chunk ^ swizzle(own_row) ^ col / 8 % kBlockChunks);
    return ldmatrix<kTransposed>(shared_address(this) +
                                 sizeof(Pairs) * (own + (col / 8 / kBlockChunks * kRows + row) * kBlockChunks));
  }
};

/// A warp's accumulator, [kRows, kCols]. `at[m][n]` is that of one `mma`, from row 16 m and column 8 n on.
template <int kRows, int kCols>
struct WarpTile {
  static constexpr int kM = kRows / 16, kN = kCols / 8;

  Floats<4> at[kM][kN] = {};  // NOLINT(modernize-avoid-c-arrays)

  /// Calls `body(value, row, col)` for this lane's elements. `row` and `col` are constants, to which `lane_row()` and
  /// `lane_col()` are yet to be added.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    for_pairs([&](float& even, float& odd, int row, int col) { body(even, row, col), body(odd, row, col + 1); });
  }

  /// The same with `body(even, odd, row, col)`, for two neighbours in a row.
  template <class Body>
  __device__ __forceinline__ void for_pairs(const Body& body) {
#pragma unroll
    for (int i = 0; i < 2 * kM; ++i) {
#pragma unroll
      for (int n = 0; n < kN; ++n) body(at[i / 2][n][i % 2 * 2], at[i / 2][n][i % 2 * 2 + 1], 8 * i, 8 * n);
    }
  }

  /// The 16 x 16 from that row and column on, rounded, as the A operand of a further GEMM.
  template <class T>
  __device__ __forceinline__ Pairs as_a(int row, int col) const {
    const Floats<4>&left = at[row / 16][col / 8], &right = at[row / 16][col / 8 + 1];
    return {pair_of<T>(left[0], left[1]), pair_of<T>(left[2], left[3]), pair_of<T>(right[0], right[1]),
            pair_of<T>(right[2], right[3])};
  }

  /// += A · B over `kDepth`. `a(m, k)` and `b(n, k)` give fragments, as `Tile::load_a` and `Tile::load_b` do.
  template <class T, int kDepth, class A, class B>
  __device__ __forceinline__ void add_gemm(const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      Pairs left[kM];  // NOLINT(modernize-avoid-c-arrays)
#pragma unroll
      for (int m = 0; m < kM; ++m) left[m] = a(16 * m, k);
#pragma unroll
      for (int n = 0; n < kN; n += 2) {
        const Pairs right = b(8 * n, k);
#pragma unroll
        for (int i = 0; i < 2 * kM; ++i) {
          const Pairs& x = left[i / 2];
          mma<T>(at[i / 2][n + i % 2], x[0], x[1], x[2], x[3], right[i % 2 * 2], right[i % 2 * 2 + 1]);
        }
      }
    }
  }
};

__device__ __forceinline__ int lane_row() { return threadIdx.x % kWarp / 4; }
__device__ __forceinline__ int lane_col() { return threadIdx.x % 4 * 2; }

}  // namespace onefit::cuda
