// The threads along x share a run of columns. They read it twice; the second time it comes from the L1 cache.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

struct Runs {
  int64_t count;
  int per_row;
  int width;

  Runs(const Tensor& in, const Tensor& weight)
      : count(in.count() / weight.cols), per_row(in.cols / weight.cols), width(weight.cols) {}

  /// Two packs a thread keep the memory busy. With few runs only the time of one matters, and each thread takes one.
  Grid grid(int pack) const {
    const int per_thread = count > 512 ? 2 * pack : pack;
    const auto threads = static_cast<unsigned>(std::min<int64_t>(round_up(ceil_div(width, per_thread), kWarp), 512));
    const unsigned per_block = threads == kWarp ? 4 : 1;
    return {blocks_for(count, per_block), {threads, per_block}};
  }

  __device__ int64_t mine() const { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

  template <class T>
  __device__ T* of(Matrix<T> matrix, int64_t run) const {
    return per_row == 1 ? matrix[run] : matrix[run / per_row] + run % per_row * width;
  }
};

template <int N, class T>
__device__ __forceinline__ Floats<N> load_gain(const T* weight, float offset) {
  Floats<N> gain = load<N>(weight);
  for (int i = 0; i < N; ++i) gain[i] += offset;
  return gain;
}

template <class In, class T, int N>
__global__ void normalise(Runs runs, Matrix<T> out, Matrix<In> in, const T* weight, const T* bias, NormStats* stats,
                          float epsilon, bool centred, float gain_offset) {
  await_inputs();
  const int64_t run = runs.mine();
  if (run >= runs.count) return;
  const In* x = runs.of(in, run);
  const auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll 2
    for (int col = threadIdx.x * N; col < runs.width; col += blockDim.x * N) {
      const Floats<N> values = load<N>(x + col);
      for (int i = 0; i < N; ++i) sum += term(values[i]);
    }
    return across_block(sum) / runs.width;
  };
  const float mean = centred ? mean_of([](float v) { return v; }) : 0;
  const float inverse = rsqrtf(mean_of([mean](float v) { return (v - mean) * (v - mean); }) + epsilon);
  if (stats != nullptr && threadIdx.x == 0) stats[run] = {mean, inverse};
  for (int col = threadIdx.x * N; col < runs.width; col += blockDim.x * N) {
    const Floats<N> values = load<N>(x + col);
    const Floats<N> gain = load_gain<N>(weight + col, gain_offset);
    Floats<N> result = bias != nullptr ? load<N>(bias + col) : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] += (values[i] - mean) * inverse * gain[i];
    store(runs.of(out, run) + col, result);
  }
}

template <class T, int N>
__global__ void norm_input_gradient(Runs runs, Matrix<T> d_in, Matrix<T> d_out, Matrix<T> in, const T* weight,
                                    const NormStats* stats, bool centred, bool add, float gain_offset) {
  await_inputs();
  const int64_t run = runs.mine();
  if (run >= runs.count) return;
  const auto [mean, inverse] = stats[run];
  const T* x = runs.of(in, run);
  const T* dy = runs.of(d_out, run);
  T* dx = runs.of(d_in, run);
  if (N == 8 && add && threadIdx.x == 0) prefetch(dx, runs.width * sizeof(T));
  float sum = 0;
  float along = 0;
#pragma unroll 2
  for (int col = threadIdx.x * N; col < runs.width; col += blockDim.x * N) {
    const Floats<N> values = load<N>(x + col), d = load<N>(dy + col), gain = load_gain<N>(weight + col, gain_offset);
    for (int i = 0; i < N; ++i) {
      sum += d[i] * gain[i];
      along += d[i] * gain[i] * (values[i] - mean);
    }
  }
  const float shift = centred ? across_block(sum) / runs.width : 0;
  const float slope = across_block(along) / runs.width * inverse * inverse;
  for (int col = threadIdx.x * N; col < runs.width; col += blockDim.x * N) {
    const Floats<N> values = load<N>(x + col), d = load<N>(dy + col), gain = load_gain<N>(weight + col, gain_offset);
    Floats<N> result = add ? load<N>(dx + col) : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] += inverse * (d[i] * gain[i] - shift - (values[i] - mean) * slope);
    store(dx + col, result);
  }
}

template <class T, int N>
void norm_parameter_gradients(const Context& context, const NormBackward& op) {
  constexpr int64_t kRunsEach = 32;
  const Runs runs(op.in, op.weight);
  const Matrix<T> d_out(op.d_out), in(op.in);
  const NormStats* stats = op.stats.row<NormStats>();
  float* d_weight = op.d_weight.row<float>();
  float* d_bias = op.d_bias.row<float>();
  const Tensor shape{.rows = ceil_div(runs.count, kRunsEach), .cols = runs.width};
  for_packs<N>(context, shape, [=] __device__(int64_t part, int64_t col) {
    Floats<N> weight_sum{}, bias_sum{};
#pragma unroll 4
    for (int64_t run = part * kRunsEach; run < min(runs.count, (part + 1) * kRunsEach); ++run) {
      const Floats<N> values = load<N>(runs.of(in, run) + col), d = load<N>(runs.of(d_out, run) + col);
      for (int i = 0; i < N; ++i) {
        weight_sum[i] += d[i] * (values[i] - stats[run].mean) * stats[run].inverse_deviation;
        bias_sum[i] += d[i];
      }
    }
    add_to(d_weight + col, weight_sum);
    if (d_bias != nullptr) add_to(d_bias + col, bias_sum);
  });
}

}  // namespace

void run(const Context& context, const Norm& op) {
  const Runs runs(op.in, op.weight);
  with_packs(op.out.dtype, in_packs(runs.width, op.out, op.in, op.weight, op.bias), [&]<class T, int N>() {
    with_activations(op.in.dtype, [&]<class In>() {
      launch(context, normalise<In, T, N>, runs.grid(N), runs, op.out, op.in, op.weight.row<T>(), op.bias.row<T>(),
             op.stats.row<NormStats>(), op.epsilon, op.centred, op.gain_offset);
    });
  });
}

void run(const Context& context, const NormBackward& op) {
  const Runs runs(op.in, op.weight);
  with_packs(op.in.dtype, in_packs(runs.width, op.d_weight, op.d_bias, op.d_in, op.d_out, op.in, op.weight),
             [&]<class T, int N>() {
               if (op.d_weight) norm_parameter_gradients<T, N>(context, op);
               launch(context, norm_input_gradient<T, N>, runs.grid(N), runs, op.d_in, op.d_out, op.in,
                      op.weight.row<T>(), op.stats.row<NormStats>(), op.centred, op.add, op.gain_offset);
             });
}

}  // namespace onefit::cuda
