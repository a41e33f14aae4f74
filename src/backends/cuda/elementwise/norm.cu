// RMSNorm and LayerNorm. The threads along x share a group of columns that are normalised together. They read it twice;
// the second time it comes from the L1 cache.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

constexpr int kMostThreads = 512;
constexpr int kThreadPacks = 2;  // They keep the memory busy.

struct Groups {
  int64_t count;
  int per_row;
  int width;

  Groups(const Tensor& in, const Tensor& weight)
      : count(in.count() / weight.cols), per_row(in.cols / weight.cols), width(weight.cols) {}

  /// A group's threads, and so the order of its sums, do not depend on how many groups there are.
  Grid grid(int pack) const {
    const auto threads =
        static_cast<unsigned>(std::min<int64_t>(round_up(ceil_div(width, kThreadPacks * pack), kWarp), kMostThreads));
    const unsigned per_block = threads == kWarp ? 4 : 1;
    return {blocks_for(count, per_block), {threads, per_block}};
  }

  /// Negative if there is none. They go from the last: the GEMM before left that in the L2 cache, and the next one
  /// starts at the first.
  __device__ int64_t mine() const { return count - 1 - (int64_t{blockIdx.x} * blockDim.y + threadIdx.y); }

  template <class T>
  __device__ T* of(Matrix<T> matrix, int64_t group) const {
    return per_row == 1 ? matrix[group] : matrix[group / per_row] + group % per_row * width;
  }
};

template <int N, class T>
__device__ __forceinline__ Floats<N> load_gain(const T* weight, float offset) {
  Floats<N> gain = load<N>(weight);
  for (int i = 0; i < N; ++i) gain[i] += offset;
  return gain;
}

template <class In, class Out, class T, int N, bool kAdds>
__global__ void normalise(Groups groups, Matrix<Out> out, Matrix<In> in, const T* weight, const T* bias,
                          NormStats* stats, float epsilon, bool layer_norm, float gain_offset, float scale,
                          Matrix<Out> addend, const float* factor) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const int64_t group = groups.mine();
  if (group < 0) return;
  const In* x = groups.of(in, group);
  const float of_sum = kAdds && factor != nullptr ? *factor : 1;
  if (N == 8 && kAdds && threadIdx.x == 0) prefetch_l2(groups.of(addend, group), groups.width * sizeof(Out));
  const auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll 2
    for (int col = threadIdx.x * N; col < groups.width; col += blockDim.x * N) {
      const Floats<N> values = load<N>(x + col);
      for (int i = 0; i < N; ++i) sum += term(values[i]);
    }
    return block_reduce(sum) / groups.width;
  };
  const float mean = layer_norm ? mean_of([](float v) { return v; }) : 0;
  const float rstd = rsqrtf(mean_of([mean](float v) { return (v - mean) * (v - mean); }) + epsilon);
  if (stats != nullptr && threadIdx.x == 0) stats[group] = {mean, rstd};
  for (int col = threadIdx.x * N; col < groups.width; col += blockDim.x * N) {
    const Floats<N> values = load<N>(x + col);
    const Floats<N> gain = load_gain<N>(weight + col, gain_offset);
    Floats<N> result = kAdds             ? load<N>(groups.of(addend, group) + col)
                       : bias != nullptr ? load<N>(bias + col)
                                         : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] = (result[i] + (values[i] - mean) * (rstd * scale) * gain[i]) * of_sum;
    store(groups.of(out, group) + col, result);
  }
}

/// RMSNorm in decoding, where only latency counts: a block takes a row, and all that a thread reads is in flight at
/// once. Its sums go in the order of those of `normalise`.
template <class In, class Out, class T>
__global__ void __launch_bounds__(kMostThreads)
    normalise_few(int width, Matrix<Out> out, Matrix<In> in, const T* weight, float epsilon, float gain_offset,
                  float scale, Matrix<Out> addend, const float* factor, Matrix<T> next_out, const T* next_weight) {
  if (!kIsCompiled<T>) return;
  if (blockIdx.x == 0 && threadIdx.x == 0 && next_out) prefetch_l2(next_weight, width * sizeof(T));
  if (blockIdx.x == 0 && threadIdx.x == 0) prefetch_l2(weight, width * sizeof(T));
  if (factor != nullptr && threadIdx.x == 0) prefetch_l2(factor, 16);
  // The GEMM that follows may start at once, and prefetch its weights: it still waits for this kernel's end.
  if (gridDim.x <= kFusedRows) pdl_launch_dependents();
  pdl_wait();
  const int row = blockIdx.x;
  const auto for_packs = [&](const auto& body) {
#pragma unroll
    for (int pack = 0; pack < kThreadPacks; ++pack) {
      const int col = (pack * blockDim.x + threadIdx.x) * 8;
      body(pack, col < width ? col : 0, col < width);
    }
  };
  Floats<8> x[kThreadPacks], gain[kThreadPacks], result[kThreadPacks], next[kThreadPacks];
  for_packs([&](int pack, int col, bool) {
    x[pack] = load<8>(in[row] + col), gain[pack] = load_gain<8>(weight + col, gain_offset);
    result[pack] = addend ? load<8>(addend[row] + col) : Floats<8>{};
    next[pack] = next_out ? load_gain<8>(next_weight + col, gain_offset) : Floats<8>{};
  });
  const float of_sum = factor != nullptr ? *factor : 1;
  const auto inverse_rms_of_x = [&] {
    float squares = 0;
    for_packs([&](int pack, int, bool is_real) {
      for (int i = 0; i < 8 && is_real; ++i) squares += x[pack][i] * x[pack][i];
    });
    return rsqrtf(block_reduce(squares) / width + epsilon);
  };
  const float rstd = inverse_rms_of_x();
  for_packs([&](int pack, int col, bool is_real) {
    Floats<8>& sum = result[pack];
    for (int i = 0; i < 8; ++i) sum[i] = (sum[i] + x[pack][i] * (rstd * scale) * gain[pack][i]) * of_sum;
    if (is_real) store(out[row] + col, sum);
    x[pack] = unpair<T>(paired<T>(sum));
  });
  if (!next_out) return;
  const float next_rstd = inverse_rms_of_x();
  for_packs([&](int pack, int col, bool is_real) {
    for (int i = 0; i < 8; ++i) next[pack][i] *= x[pack][i] * next_rstd;
    if (is_real) store(next_out[row] + col, next[pack]);
  });
}

template <class In, class Out, class T, int N, bool kAdds>
void launch_norm(const Context& context, const Norm& op) {
  const Groups groups(op.in, op.weight);
  if constexpr (N == 8) {
    const auto threads = groups.grid(N).threads.x;
    const bool is_plain = !op.layer_norm && !op.bias && !op.stats && groups.per_row == 1;
    if (is_plain && groups.count <= context.target.processors && groups.width <= kMostThreads * kThreadPacks * N) {
      return launch(context, normalise_few<In, Out, T>, {static_cast<unsigned>(groups.count), threads}, groups.width,
                    op.out, op.in, op.weight.row<T>(), op.epsilon, op.gain_offset, op.scale, op.addend,
                    op.factor.row<float>(), op.next_out, op.next_weight.row<T>());
    }
  }
  launch(context, normalise<In, Out, T, N, kAdds>, groups.grid(N), groups, op.out, op.in, op.weight.row<T>(),
         op.bias.row<T>(), op.stats.row<NormStats>(), op.epsilon, op.layer_norm, op.gain_offset, op.scale, op.addend,
         op.factor.row<float>());
  if (op.next_out) run(context, op.next());
}

template <class T>
struct NormGradient {
  Matrix<T> d_in, d_out, in;
  const T* weight;
  const NormStats* stats;
  bool layer_norm, add;
  float gain_offset, scale;

  /// Writes the gradient of one group, and shows each pack to `visit(col, normalised input, d_out)`.
  template <int N, class Visit>
  __device__ __forceinline__ void of_group(const Groups& groups, int64_t group, const Visit& visit) const {
    const auto [mean, rstd] = stats[group];
    const T* x = groups.of(in, group);
    const T* dy = groups.of(d_out, group);
    T* dx = groups.of(d_in, group);
    if (N == 8 && add && threadIdx.x == 0) prefetch_l2(dx, groups.width * sizeof(T));
    float sum = 0;
    float dot = 0;
#pragma unroll 2
    for (int col = threadIdx.x * N; col < groups.width; col += blockDim.x * N) {
      const Floats<N> values = load<N>(x + col), d = load<N>(dy + col), gain = load_gain<N>(weight + col, gain_offset);
      for (int i = 0; i < N; ++i) {
        sum += d[i] * gain[i];
        dot += d[i] * gain[i] * (values[i] - mean);
      }
    }
    const float shift = layer_norm ? block_reduce(sum) / groups.width : 0;
    const float slope = block_reduce(dot) / groups.width * rstd;
    for (int col = threadIdx.x * N; col < groups.width; col += blockDim.x * N) {
      const Floats<N> d = load<N>(dy + col), gain = load_gain<N>(weight + col, gain_offset);
      Floats<N> normal = load<N>(x + col), result = add ? load<N>(dx + col) : Floats<N>{};
      for (int i = 0; i < N; ++i) {
        normal[i] = (normal[i] - mean) * rstd;
        result[i] += rstd * scale * (d[i] * gain[i] - shift - normal[i] * slope);
      }
      store(dx + col, result);
      visit(col, normal, d);
    }
  }
};

template <class T, int N>
__global__ void norm_input_gradient(Groups groups, NormGradient<T> op) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  if (groups.mine() >= 0)
    op.template of_group<N>(groups, groups.mine(), [](int, const Floats<N>&, const Floats<N>&) {});
}

/// A block takes many groups, and each thread keeps the sums for its own columns in shared memory.
template <class T, int N>
__global__ void norm_gradients(Groups groups, NormGradient<T> op, float* d_weight, float* d_bias) {
  if (!kIsCompiled<T>) return;
  extern __shared__ __align__(16) float all_sums[];
  const int width = groups.width, step = blockDim.x * N;
  float* sums = all_sums + threadIdx.y * width;
  float* bias_sums = sums + blockDim.y * width;
  for (int col = threadIdx.x * N; col < width; col += step) {
    store(sums + col, Floats<N>{});
    if (d_bias != nullptr) store(bias_sums + col, Floats<N>{});
  }
  pdl_wait();
  for (int64_t group = groups.mine(); group >= 0; group -= gridDim.x * blockDim.y) {
    op.template of_group<N>(groups, group, [&](int col, const Floats<N>& normal, const Floats<N>& d) {
      Floats<N> sum = load<N>(sums + col);
      for (int i = 0; i < N; ++i) sum[i] += op.scale * d[i] * normal[i];
      store(sums + col, sum);
      for (int i = 0; i < N && d_bias != nullptr; ++i) bias_sums[col + i] += d[i];
    });
  }
  constexpr int kAtomic = N == 8 ? 4 : 1;  // so that a warp's adds fill whole lines
  __syncthreads();
  for (int col = threadIdx.x * kAtomic; col < width; col += blockDim.x * kAtomic) {
    atomic_add(d_weight + col, load<kAtomic>(sums + col));
    if (d_bias != nullptr) atomic_add(d_bias + col, load<kAtomic>(bias_sums + col));
  }
}

template <class T, int N>
void normalise_backward(const Context& context, const NormBackward& op) {
  const Groups groups(op.in, op.weight);
  const NormGradient<T> gradient{
      op.d_in, op.d_out,       op.in,   op.weight.row<T>(), op.stats.row<NormStats>(), op.layer_norm,
      op.add,  op.gain_offset, op.scale};
  Grid grid = groups.grid(N);
  if (!op.d_weight) return launch(context, norm_input_gradient<T, N>, grid, groups, gradient);
  grid.blocks.x = std::min(grid.blocks.x, 1024 / (grid.threads.x * grid.threads.y) * context.target.processors);
  grid.shared_bytes = grid.threads.y * (op.d_weight.bytes() + op.d_bias.bytes());
  launch(context, norm_gradients<T, N>, grid, groups, gradient, op.d_weight.row<float>(), op.d_bias.row<float>());
}

}  // namespace

void run(const Context& context, const Norm& op) {
  const bool aligned =
      in_packs(op.weight.cols, op.out, op.in, op.weight, op.bias, op.addend, op.next_out, op.next_weight);
  const bool is_wide = (op.addend ? op.out : op.in).dtype == DType::f32;
  with_packs(op.weight.dtype, aligned, [&]<class T, int N>() {
    if (op.addend) return (is_wide ? launch_norm<T, float, T, N, true> : launch_norm<T, T, T, N, true>)(context, op);
    (is_wide ? launch_norm<float, T, T, N, false> : launch_norm<T, T, T, N, false>)(context, op);
  });
}

void run(const Context& context, const NormBackward& op) {
  with_packs(op.in.dtype, in_packs(op.weight.cols, op.d_weight, op.d_bias, op.d_in, op.d_out, op.in, op.weight),
             [&]<class T, int N>() { normalise_backward<T, N>(context, op); });
}

}  // namespace onefit::cuda
