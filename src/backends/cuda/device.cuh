// What kernels share: typed views, vector accesses, reductions and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;

/// The compute capability, times ten, that is being compiled for. The host asks `Context::build` instead.
#ifdef __CUDA_ARCH__
constexpr int kCapability = __CUDA_ARCH__ / 10;
#else
constexpr int kCapability = 90;
#endif

/// A large kernel has no body where this is false, as such a card is never given bf16.
template <class T>
constexpr bool kIsCompiled = kCapability >= 80 || !std::is_same_v<T, Bf16>;

constexpr int kWarp = 32;
constexpr unsigned kFullMask = 0xFFFFFFFFU;
constexpr float kLowest = -INFINITY;

/// A tensor's elements, for device code.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  Matrix(const Tensor& t) : data(t.row<T>()), stride(t.stride) {}  // NOLINT(google-explicit-constructor)
  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ T* operator[](int64_t row) const { return data + row * stride; }
};

/// Adjacent elements that move in one vectorised access.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T items[N];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

template <int N>
using Floats = Pack<float, N>;

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_raw(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
__device__ __forceinline__ void store_raw(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <int N, class T>
__device__ __forceinline__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide[i] = static_cast<float>(pack[i]);
  return wide;
}

template <int N, class T>
__device__ __forceinline__ Floats<N> load(const T* from) {
  return widen(load_raw<N>(from));
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Floats<N>& values) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = static_cast<T>(values[i]);
  store_raw(to, pack);
}

/// For kernels on tensor cores.
template <class Body>
void with_16_bits(DType dtype, const Body& body) {
  if (dtype == DType::f16) return body.template operator()<Fp16>();
  expect(dtype == DType::bf16, "16-bit activations");
  body.template operator()<Bf16>();
}

/// Calls `body.operator()<T, N>()` with the compute dtype and the size of a pack. fp32 is not vectorised.
template <class Body>
void with_packs(DType dtype, bool aligned, const Body& body) {
  if (dtype == DType::f32) return body.template operator()<float, 1>();
  with_16_bits(dtype,
               [&]<class T>() { aligned ? body.template operator()<T, 8>() : body.template operator()<T, 1>(); });
}

template <class Body>
void with_compute_dtype(DType dtype, const Body& body) {
  if (dtype == DType::f32) return body.template operator()<float>();
  with_16_bits(dtype, body);
}

/// Lets the next kernel start. Before `pdl_wait` it suits only a kernel whose results are never read ahead of a wait.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// Every kernel calls this before it reads what another may have written, or writes anything. With programmatic
/// dependent launch (PDL), from Hopper on, a kernel starts while the one before it still runs, so its launch and its
/// prologue are free.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  pdl_launch_dependents();
}

/// Prefetches a multiple of 16 bytes. It is safe before `pdl_wait`.
__device__ __forceinline__ void prefetch_l2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/// The L2 cache's policy for what is read once.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#endif
  return policy;
}

struct Grid {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  ///< Its size along x. More than one needs Hopper.
};

/// Holds a kernel to the limit of the smallest card that its build serves, so that a larger card's tests notice too.
/// Static memory alone is at most 48 KiB, which every card has.
template <class Kernel>
void reserve_shared_memory(const Context& context, Kernel kernel, int64_t dynamic_bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int64_t bytes = dynamic_bytes + static_cast<int64_t>(attributes.sharedSizeBytes);
  const int64_t limit = shared_memory_limit(context.build.capability);
  require(bytes <= limit, "This model needs a kernel with ", bytes,
          " bytes of shared memory, and those for compute capability ", context.build.capability / 10, ".",
          context.build.capability % 10, " may have ", limit, ".");
  if (dynamic_bytes > attributes.maxDynamicSharedSizeBytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(dynamic_bytes)));
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned count = !has_sm90(context.target, context.build) ? 0 : grid.cluster == 1 ? 1 : 2;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, context.stream, attributes, count};
  if (grid.shared_bytes > 0) reserve_shared_memory(context, kernel, static_cast<int64_t>(grid.shared_bytes));
  check(cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...));
}

inline int narrow(int64_t value) { return static_cast<int>(value); }

inline unsigned blocks_for(int64_t items, int64_t per_block) {
  return static_cast<unsigned>(ceil_div(items, per_block));
}

template <class Body>
__global__ void each_pack(int64_t count, int64_t per_row, int width, bool is_early, Body body) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t row = index / per_row;
  if (is_early) pdl_launch_dependents();
  pdl_wait();
  if (index < count) body(row, (index - row * per_row) * width);
}

/// Runs `body(row, col)` in a thread of its own for every N-th column of `shape`. If it `is_early`, the next kernel
/// may start at once.
template <int N, class Body>
void for_packs(const Context& context, const Tensor& shape, const Body& body, bool is_early = false) {
  const int64_t count = shape.count() / N;
  launch(context, each_pack<Body>, {blocks_for(count, 256), 256}, count, shape.cols / N, N, is_early, body);
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

/// Over each aligned group of `kLanes` lanes, all of which get the result.
template <int kLanes = kWarp, class T, class Combine = Sum>
__device__ __forceinline__ T warp_reduce(T value, Combine combine = {}) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

/// Over `threadIdx.x`, in a fixed order; all get the result. A block that is wider than a warp has no other dimension.
template <class T, class Combine = Sum>
__device__ __forceinline__ T block_reduce(T value, Combine combine = {}) {
  __shared__ T parts[kWarp];
  value = warp_reduce(value, combine);
  if (blockDim.x == kWarp) return value;
  __syncthreads();
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = parts[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, parts[warp]);
  return value;
}

/// Whether this block is the last of `count` to get here. It may then read, past L1, what the others wrote before.
__device__ __forceinline__ bool is_last_block(unsigned* counter, unsigned count) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(last) != 0;
}

/// acc += a · b on tensor cores (m16n8k16), in pairs of `T`. With g = lane / 4 and t = lane % 4, a lane's fragments
/// are: of a, rows g and g + 8 (a0, a1) at k = 2t and 2t + 1, and the same at k + 8 (a2, a3); of b, column g at those k
/// (b0, b1); of acc, columns 2t and 2t + 1 of row g and then of row g + 8.
template <class T = Bf16>
__device__ __forceinline__ void mma(Floats<4>& acc, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                    uint32_t b1) {
  // Without `volatile` the compiler copies it into branches that only some lanes take, and the warp hangs.
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, Bf16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  }
#else
  if constexpr (!kIsCompiled<T>) __trap();
  const auto half_of_k = [&acc](uint32_t upper, uint32_t lower, uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
                 : "r"(upper), "r"(lower), "r"(b));
  };
  half_of_k(a0, a1, b0);
  half_of_k(a2, a3, b1);
#endif
}

/// Eight 16-bit numbers as the four pairs that `mma` takes.
using Pairs = Pack<uint32_t, 4>;

template <class T>
__device__ __forceinline__ Pairs load_pairs(const T* from) {
  return *reinterpret_cast<const Pairs*>(from);
}

template <class T>
__device__ __forceinline__ void store_pairs(T* to, const Pairs& pairs) {
  *reinterpret_cast<Pairs*>(to) = pairs;
}

template <class T = Bf16>
__device__ __forceinline__ uint32_t pair_of(float low, float high) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return same_bits<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return same_bits<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <class T = Bf16>
__device__ __forceinline__ Pairs paired(const Floats<8>& wide) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = pair_of<T>(wide[2 * i], wide[2 * i + 1]);
  return pairs;
}

template <class T = Bf16>
__device__ __forceinline__ Floats<8> unpair(const Pairs& pairs) {
  if constexpr (std::is_same_v<T, Bf16>) {
    Floats<8> wide;
#pragma unroll
    for (int i = 0; i < 8; ++i) wide[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xFFFF0000U);
    return wide;
  } else {
    return widen(same_bits<Pack<T, 8>>(pairs));
  }
}

/// Zeros otherwise.
template <class T>
__device__ __forceinline__ Pairs load_pairs_if(bool real, const T* from) {
  return real ? load_pairs(from) : Pairs{};
}

/// For weights, which are read once and must not push the inputs out of the L1 cache.
__device__ __forceinline__ Pairs stream_pairs(const void* from) {
  Pairs pairs;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "l"(from));
  return pairs;
}

/// `mma` over a K of 32, of which a lane has eight adjacent elements: the order of k is free, if both operands follow
/// it.
template <class T = Bf16>
__device__ __forceinline__ void mma(Floats<4>& acc, const Pairs& upper, const Pairs& lower, const Pairs& b) {
  mma<T>(acc, upper[0], lower[0], upper[1], lower[1], b[0], b[1]);
  mma<T>(acc, upper[2], lower[2], upper[3], lower[3], b[2], b[3]);
}

constexpr float kLog2E = 1.44269504F;

/// 2^x in one instruction, which gives zero for what fp32 holds only as a subnormal.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }

/// to += values, atomically.
template <int N>
__device__ __forceinline__ void atomic_add(float* to, const Floats<N>& values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (N % 4 == 0) {
    for (int i = 0; i < N; i += 4)
      atomicAdd(reinterpret_cast<float4*>(to + i), {values[i], values[i + 1], values[i + 2], values[i + 3]});
  } else
#endif
    for (int i = 0; i < N; ++i) atomicAdd(to + i, values[i]);
}

}  // namespace onefit::cuda
