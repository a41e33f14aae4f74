// The stages of chunked Gated DeltaNet before and after the delta rule. A warp takes one head through a run of tokens,
// and asks for several of them before it uses the first.
#include "backends/cuda/recurrent/delta_net.cuh"

namespace onefit::cuda::delta {
namespace {

constexpr int kConvRun = 16;
constexpr int kConvBackwardRun = 32, kConvBackwardBatch = 7;  // With the three tokens after it, a run is five batches.
constexpr int kNormRun = 8, kNormWarps = 8;

static_assert((kConvBackwardRun + kTaps - 1) % kConvBackwardBatch == 0);

/// A warp's part of the convolution: a block has one head of one chunk.
struct ConvRun {
  Segment segment;
  int first, channel;
  bool is_normed;

  template <class T>
  __device__ ConvRun(const DeltaNetInputs<T>& inputs, int tokens) {
    const int heads = inputs.heads.channels() / kDim, head = blockIdx.x % heads;
    const Chunk chunk = Chunk::in_slot(inputs.segments, blockIdx.x / heads);
    segment = chunk.segment;
    first = chunk.first + warp() * tokens;
    channel = head * kDim + 4 * lane();
    is_normed = head < 2 * inputs.heads.key;
  }
};

template <class T, class Out>
__global__ void __launch_bounds__(kChunk / kConvRun * kWarp)
    delta_conv(Matrix<Out> qkv, const __grid_constant__ DeltaNetInputs<T> inputs) {
  if constexpr (kIsCompiled<T>) {
    pdl_wait();
    const ConvRun run(inputs, kConvRun);
    const int tokens = run.segment.length - run.first, row = run.segment.begin + run.first;
    if (tokens <= 0) return;
    Pack<T, 4> x[kConvRun];
#pragma unroll
    for (int i = 0; i < kConvRun; ++i) x[i] = load_raw<4>(inputs.at(row + min(i, tokens - 1), run.channel));
    Convolution convolution;
    convolution.load_taps(inputs, run.channel);
    convolution.seek(inputs, run.segment, run.first, run.channel);
#pragma unroll
    for (int i = 0; i < kConvRun; ++i) {
      const Quad y = activate(convolution.next(widen(x[i])), run.is_normed);
      if (i < tokens) store_quad(qkv[row + i] + run.channel, y);
    }
  }
}

template <class T>
__global__ void delta_keep_tails(const __grid_constant__ DeltaNetInputs<T> inputs) {
  const int heads = inputs.heads.channels() / kDim;
  pdl_wait();
  inputs.template keep_tail<Pack<T, 4>>(inputs.segments[blockIdx.x / heads], blockIdx.x % heads * kDim + 4 * lane());
}

/// From the gradient of `activate(x)` to that of x.
__device__ __forceinline__ Quad activate_back(const Quad& x, Quad d, bool is_normed) {
  Quad y, slope;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gate = sigmoid(x[i]);
    y[i] = x[i] * gate;
    slope[i] = gate + y[i] * (1 - gate);
  }
  if (is_normed) {
    const float scale = rsqrtf(head_dot(y, y) + kL2Epsilon), along = head_dot(y, d) * scale * scale;
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = (d[i] - along * y[i]) * scale;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] *= slope[i];
  return d;
}

/// The convolution's transpose, which has a token's gradient once it has seen those of the three outputs after it.
struct TransposedConvolution {
  Quad pending[kTaps - 1] = {};  // oldest first

  __device__ __forceinline__ Quad next(const Convolution& convolution, const Quad& d_output) {
    Quad done;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Quad& taps = convolution.taps[i];
      done[i] = pending[0][i] + taps[0] * d_output[i];
      pending[0][i] = pending[1][i] + taps[1] * d_output[i];
      pending[1][i] = pending[2][i] + taps[2] * d_output[i];
      pending[2][i] = taps[3] * d_output[i];
    }
    return done;
  }
};

/// Adds what the first tokens of its children give to those of a segment's last three that are the run's.
template <class T>
__device__ __forceinline__ void add_children(const Matrix<T>& d_in, const Matrix<T>& d_qkv,
                                             const DeltaNetInputs<T>& inputs, const ConvRun& run,
                                             Convolution& convolution) {
  const Segment& parent = run.segment;
  Quad sums[kTaps - 1] = {};
  for (int index = parent.index + 1; inputs.segments.parent_of(index) == parent.index; ++index) {
    const Segment child = inputs.segments[index];
    TransposedConvolution transposed;
    convolution.seek(inputs, parent, parent.length, run.channel);
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      const bool real = i < child.length;
      const Quad x = widen(load_quad_if(real, inputs.at(child.begin + i, run.channel)));
      const Quad d = widen(load_quad_if(real, d_qkv[child.begin + i] + run.channel));
      const Quad part = transposed.next(convolution, activate_back(convolution.next(x), d, run.is_normed));
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i][e] += part[e];
    }
  }
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    const int token = parent.length - (kTaps - 1) + i;
    if (token < run.first || token >= run.first + kConvBackwardRun) continue;
    T* to = d_in[parent.begin + token] + run.channel;
    const Quad own = load<4>(to);
    store_quad(to, {own[0] + sums[i][0], own[1] + sums[i][1], own[2] + sums[i][2], own[3] + sums[i][3]});
  }
}

/// A run, but for what its children add. The filter's gradient and the L2 norm each cost a fifth of the instructions.
template <bool kTrainsFilter, bool kIsNormed, class T>
__device__ __forceinline__ void convolve_run_back(const Matrix<T>& d_in, float* d_filter, const Matrix<T>& d_qkv,
                                                  const DeltaNetInputs<T>& inputs, const ConvRun& run,
                                                  Convolution& convolution) {
  const int tokens = run.segment.length - run.first, row = run.segment.begin + run.first;
  const T *from = inputs.at(row, run.channel), *d_from = d_qkv[row] + run.channel;
  T* to = d_in[row] + run.channel;
  TransposedConvolution transposed;
  Quad d_taps[4] = {};
#pragma unroll 1
  for (int first = 0; first < min(tokens, kConvBackwardRun) + kTaps - 1; first += kConvBackwardBatch) {
    Pack<T, 4> x[kConvBackwardBatch], d[kConvBackwardBatch];
#pragma unroll
    for (int i = 0; i < kConvBackwardBatch; ++i, from += inputs.stride, d_from += d_qkv.stride) {
      x[i] = load_quad_if(first + i < tokens, from);
      d[i] = load_quad_if(first + i < tokens, d_from);
    }
#pragma unroll
    for (int i = 0; i < kConvBackwardBatch; ++i) {
      const Quad d_output = activate_back(convolution.next(widen(x[i])), widen(d[i]), kIsNormed);
      const Quad d_input = transposed.next(convolution, d_output);
      const int done = first + i - (kTaps - 1);
      if (done >= 0 && done < tokens) store_quad(to + done * d_in.stride, d_input);
      if constexpr (kTrainsFilter) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const float own = first + i < kConvBackwardRun ? d_output[e] : 0;
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) d_taps[e][tap] += own * convolution.window[tap][e];
        }
      }
    }
  }
  if constexpr (kTrainsFilter) {
#pragma unroll
    for (int e = 0; e < 4; ++e) atomic_add(d_filter + (run.channel + e) * kTaps, d_taps[e]);
  }
}

template <class T, bool kTrainsFilter>
__global__ void __launch_bounds__(kChunk / kConvBackwardRun * kWarp, kTrainsFilter ? 6 : 8)
    delta_conv_backward(Matrix<T> d_in, float* d_filter, Matrix<T> d_qkv,
                        const __grid_constant__ DeltaNetInputs<T> inputs) {
  if constexpr (kIsCompiled<T>) {
    pdl_wait();
    const ConvRun run(inputs, kConvBackwardRun);
    const int tokens = run.segment.length - run.first;
    if (tokens <= 0) return;
    Convolution convolution;
    convolution.load_taps(inputs, run.channel);
    convolution.seek(inputs, run.segment, run.first, run.channel);
    if (run.is_normed) {
      convolve_run_back<kTrainsFilter, true>(d_in, d_filter, d_qkv, inputs, run, convolution);
    } else {
      convolve_run_back<kTrainsFilter, false>(d_in, d_filter, d_qkv, inputs, run, convolution);
    }
    if (tokens < kConvBackwardRun + kTaps - 1 && inputs.segments.parent_of(run.segment.index + 1) == run.segment.index)
      add_children(d_in, d_qkv, inputs, run, convolution);
  }
}

/// A warp's part of the gated norm. Rows past the last stand for it, and are not written.
struct NormRun {
  int first, last, col, z_col;

  template <class T>
  __device__ explicit NormRun(const DeltaNetInputs<T>& inputs)
      : first((blockIdx.x / inputs.heads.value * kNormWarps + warp()) * kNormRun),
        last(inputs.rows - 1),
        col(blockIdx.x % inputs.heads.value * kDim + 4 * lane()),
        z_col(inputs.heads.z_col(0) + col) {}

  __device__ int row(int i) const { return min(first + i, last); }
  __device__ bool is_real(int i) const { return first + i <= last; }
};

template <class T>
__global__ void __launch_bounds__(kNormWarps* kWarp)
    delta_norm(Matrix<T> out, Matrix<Fp16> readout, const __grid_constant__ DeltaNetInputs<T> inputs) {
  if constexpr (kIsCompiled<T>) {
    const NormRun run(inputs);
    pdl_wait();
    Pack<Fp16, 4> x[kNormRun];
    Pack<T, 4> z[kNormRun];
#pragma unroll
    for (int i = 0; i < kNormRun; ++i) {
      x[i] = load_quad_if(run.is_real(i), readout[run.row(i)] + run.col);
      z[i] = load_raw<4>(inputs.at(run.row(i), run.z_col));
    }
    const Quad gain = load<4>(inputs.norm + 4 * lane());
#pragma unroll
    for (int i = 0; i < kNormRun; ++i) {
      const Quad y = gated_norm(widen(x[i]), widen(z[i]), gain, inputs.norm_epsilon);
      if (run.is_real(i)) store_quad(out[run.row(i)] + run.col, y);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kNormWarps* kWarp, 2)
    delta_norm_backward(Matrix<T> d_in, float* d_gain, Matrix<T> d_out, Matrix<Fp16> readout,
                        const __grid_constant__ DeltaNetInputs<T> inputs) {
  if constexpr (kIsCompiled<T>) {
    __shared__ Quad parts[kNormWarps][kWarp];
    const NormRun run(inputs);
    pdl_wait();
    Pack<Fp16, 4> xs[kNormRun];
    Pack<T, 4> zs[kNormRun], ds[kNormRun];
#pragma unroll
    for (int i = 0; i < kNormRun; ++i) {
      xs[i] = load_raw<4>(readout[run.row(i)] + run.col);
      zs[i] = load_raw<4>(inputs.at(run.row(i), run.z_col));
      ds[i] = load_quad_if(run.is_real(i), d_out[run.row(i)] + run.col);
    }
    const Quad gain = load<4>(inputs.norm + 4 * lane());
    Quad sum{};
#pragma unroll
    for (int i = 0; i < kNormRun; ++i) {
      Quad unit = widen(xs[i]), z = widen(zs[i]), d = widen(ds[i]), d_z;
      const float scale = rsqrtf(head_dot(unit, unit) / kDim + inputs.norm_epsilon);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float gate = sigmoid(z[e]), silu = z[e] * gate;
        unit[e] *= scale;
        d_z[e] = d[e] * unit[e] * gain[e] * (gate + silu * (1 - gate));
        sum[e] += d[e] * silu * unit[e];
        d[e] *= silu * gain[e];
      }
      const float along = head_dot(d, unit) / kDim;
#pragma unroll
      for (int e = 0; e < 4; ++e) d[e] = scale * (d[e] - along * unit[e]);
      if (!run.is_real(i)) continue;
      store_quad(d_in[run.row(i)] + run.z_col, d_z);
      store_quad(d_out[run.row(i)] + run.col, d);
    }
    if (d_gain == nullptr) return;
    parts[warp()][lane()] = sum;
    __syncthreads();
    if (warp() > 0) return;
    for (int other = 1; other < kNormWarps; ++other) {
#pragma unroll
      for (int e = 0; e < 4; ++e) sum[e] += parts[other][lane()][e];
    }
    atomic_add(d_gain + 4 * lane(), sum);
  }
}

Grid conv_grid(const GatedDeltaNet& op, unsigned run) {
  return {slots_of(op) * (op.heads.channels() / kDim), kChunk / run * kWarp};
}

Grid norm_grid(const GatedDeltaNet& op) {
  return {blocks_for(op.in.rows, kNormWarps * kNormRun) * op.heads.value, kNormWarps * kWarp};
}

}  // namespace
}  // namespace onefit::cuda::delta

namespace onefit::cuda {

using namespace delta;

void convolve_qkv(const Context& context, const GatedDeltaNet& op, const Tensor& qkv) {
  with_16_bits(op.in.dtype, [&]<class T>() {
    const DeltaNetInputs<T> inputs(op);
    if (qkv.dtype == DType::f16) {
      launch(context, delta_conv<T, Fp16>, conv_grid(op, kConvRun), qkv, inputs);
    } else {
      launch(context, delta_conv<T, T>, conv_grid(op, kConvRun), qkv, inputs);
    }
    const unsigned tails = op.segments() * (op.heads.channels() / kDim);
    if (op.state.pool) launch(context, delta_keep_tails<T>, {tails, kWarp}, inputs);
  });
}

void convolve_qkv_backward(const Context& context, const GatedDeltaNetBackward& op, const Tensor& d_qkv) {
  with_16_bits(op.d_in.dtype, [&]<class T>() {
    const auto kernel = op.d_weights.filter ? delta_conv_backward<T, true> : delta_conv_backward<T, false>;
    launch(context, kernel, conv_grid(op.forward, kConvBackwardRun), op.d_in, op.d_weights.filter.row<float>(), d_qkv,
           DeltaNetInputs<T>(op.forward));
  });
}

void gate_readout(const Context& context, const GatedDeltaNet& op) {
  with_16_bits(op.in.dtype, [&]<class T>() {
    launch(context, delta_norm<T>, norm_grid(op), op.out, op.readout, DeltaNetInputs<T>(op));
  });
}

void gate_readout_backward(const Context& context, const GatedDeltaNetBackward& op) {
  with_16_bits(op.d_in.dtype, [&]<class T>() {
    launch(context, delta_norm_backward<T>, norm_grid(op.forward), op.d_in, op.d_weights.norm.row<float>(), op.d_out,
           op.forward.readout, DeltaNetInputs<T>(op.forward));
  });
}

}  // namespace onefit::cuda
