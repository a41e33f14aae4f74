// The router's kernels. A warp takes a token, and lane j holds its j-th choice.
#include "backends/cuda/device.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 8;
static_assert(kMaxTopK <= kWarp);

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int token_of_warp() { return blockIdx.x * kWarps + threadIdx.x / kWarp; }

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullMask, value);
#else
  return warp_reduce(value, Max{});
#endif
}

/// Above zero, and in the order of the numbers. NaN comes last.
__device__ __forceinline__ uint32_t order_key(float x) {
  const uint32_t bits = __float_as_uint(x + 0.F);
  return x != x ? UINT32_MAX : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

/// Of all a token's logits.
struct ExpertSoftmax {
  float top = kLowest, sum = 0;

  template <class T>
  __device__ __forceinline__ ExpertSoftmax(const T* logits, int experts) {
    for (int i = lane(); i < experts; i += kWarp) top = fmaxf(top, logits[i]);
    top = warp_reduce(top, Max{});
    for (int i = lane(); i < experts; i += kWarp) sum += expf(static_cast<float>(logits[i]) - top);
    sum = warp_reduce(sum);
  }

  __device__ __forceinline__ float operator()(float logit) const { return expf(logit - top) / sum; }
};

template <class T>
struct Router {
  Matrix<int32_t> choices, replayed;
  Matrix<float> weights;
  Matrix<T> logits;
  const void* expert_scales;
  int tokens, experts, top_k;
  float scale;
  bool renormalize, has_wide_scales;

  explicit Router(const Route& op)
      : choices(op.choices),
        replayed(op.replayed),
        weights(op.weights),
        logits(op.logits),
        expert_scales(op.expert_scales.data),
        tokens(narrow(op.logits.rows)),
        experts(narrow(op.logits.cols)),
        top_k(narrow(op.choices.cols)),
        scale(op.scale),
        renormalize(op.renormalize),
        has_wide_scales(op.expert_scales.dtype == DType::f32) {}

  __device__ __forceinline__ float scale_of(int expert) const {
    if (expert_scales == nullptr) return scale;
    return scale * (has_wide_scales ? static_cast<const float*>(expert_scales)[expert]
                                    : static_cast<float>(static_cast<const T*>(expert_scales)[expert]));
  }

  /// This lane's weight before the scales, or zero if it holds no choice.
  template <class Logit>
  __device__ __forceinline__ float probability(const Logit* own, int choice) const {
    const float logit = lane() < top_k ? static_cast<float>(own[choice]) : kLowest;
    if (!renormalize) return ExpertSoftmax(own, experts)(logit);
    const float mass = expf(logit - warp_reduce(logit, Max{}));
    return mass / warp_reduce(mass);
  }

  /// `own` and `keys` are the warp's shared memory. Each lane looks after every 32nd expert.
  __device__ __forceinline__ void route(int token, float* own, uint32_t* keys) const {
    int choice = replayed && lane() < top_k ? replayed[token][lane()] : 0;
#pragma unroll 4
    for (int i = lane(); i < experts; i += kWarp) {
      own[i] = static_cast<float>(__ldcg(logits[token] + i));
      keys[i] = order_key(own[i]);
    }
    __syncwarp();
    const bool is_given = replayed && __all_sync(kFullMask, choice >= 0 && choice < experts);
    for (int j = 0; j < top_k && !is_given; ++j) {
      uint32_t best = 0, place = 0;
#pragma unroll 4
      for (int i = lane(); i < experts; i += kWarp) {
        if (keys[i] > best) best = keys[i], place = i;
      }
      const int winner = ~warp_max(best == warp_max(best) ? ~place : 0);
      if (lane() == winner % kWarp) keys[winner] = 0;
      if (lane() == j) choice = winner;
    }
    const float weight = probability(own, choice);
    if (lane() >= top_k) return;
    choices[token][lane()] = choice;
    weights[token][lane()] = weight * scale_of(choice);
  }
};

template <class T>
__global__ void route_tokens(const __grid_constant__ Router<T> op) {
  extern __shared__ float routing_memory[];
  float* own = routing_memory + threadIdx.x / kWarp * 2 * op.experts;
  pdl_wait();
  if (token_of_warp() < op.tokens) op.route(token_of_warp(), own, reinterpret_cast<uint32_t*>(own + op.experts));
}

template <class T>
struct RouterInputs {
  Matrix<T> normed, weight, in;
  Matrix<float> wide_in;  // in the place of `in`
  const T *gain, *bias;
  int cols;
  float epsilon, gain_offset;
};

/// A block takes one token and an expert for each warp. The token's last block chooses.
template <class T, int N>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    fused_router(const __grid_constant__ Router<T> router, const __grid_constant__ RouterInputs<T> op,
                 unsigned* counters) {
  extern __shared__ __align__(16) float router_inputs[];
  const int token = blockIdx.y, expert = token_of_warp();
  const T* weight = op.weight[min(expert, router.experts - 1)];
  constexpr int kAtOnce = 12;
  Pack<T, N> weights[kAtOnce];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) weights[j] = load_raw<N>(weight + min(first + j * kWarp * N, op.cols - N));
  };
  fetch(lane() * N);
  if (N > 1 && threadIdx.x == 0 && op.gain != nullptr) prefetch_l2(op.gain, op.cols * sizeof(T));
  pdl_wait();
  const float bias = op.bias != nullptr && expert < router.experts ? static_cast<float>(op.bias[expert]) : 0;
  float squares = 0;
  for (int col = threadIdx.x * N; col < op.cols; col += blockDim.x * N) {
    Floats<N> x = op.wide_in ? load<N>(op.wide_in[token] + col) : load<N>(op.in[token] + col);
    const Floats<N> gain = op.gain != nullptr ? load<N>(op.gain + col) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) squares += x[i] * x[i], x[i] *= op.gain != nullptr ? gain[i] + op.gain_offset : 1;
    store_raw(router_inputs + col, x);
  }
  squares = block_reduce(squares);
  const float factor = op.gain != nullptr ? rsqrtf(squares / op.cols + op.epsilon) : 1;
  T* normed = reinterpret_cast<T*>(router_inputs + op.cols);
  for (int col = threadIdx.x * N; col < op.cols; col += blockDim.x * N) {
    Floats<N> x = load_raw<N>(router_inputs + col);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] *= factor;
    store<N>(normed + col, x);
    if (op.normed && blockIdx.x == 0) store<N>(op.normed[token] + col, x);
  }
  __syncthreads();
  float sum = 0;
  for (int first = lane() * N; first < op.cols; first += kAtOnce * kWarp * N) {
    if (first >= kAtOnce * kWarp * N) fetch(first);
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (first + j * kWarp * N >= op.cols) break;
      const Floats<N> x = load<N>(normed + first + j * kWarp * N), w = widen(weights[j]);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += x[i] * w[i];
    }
  }
  sum = warp_reduce(sum);
  if (lane() == 0 && expert < router.experts) router.logits[token][expert] = sum + bias;
  if (is_last_block(counters + token, gridDim.x) && threadIdx.x < kWarp)
    router.route(token, router_inputs, reinterpret_cast<uint32_t*>(router_inputs + router.experts));
}

template <class T>
__global__ void count_routing(Matrix<float> picks, Matrix<float> probabilities, const __grid_constant__ Router<T> op,
                              const int32_t* segments) {
  const int token = token_of_warp();
  pdl_wait();
  const int segment = token < op.tokens ? segments[token] : -1;
  if (segment < 0) return;
  const ExpertSoftmax softmax(op.logits[token], op.experts);
  for (int i = lane(); i < op.experts; i += kWarp) atomicAdd(probabilities[segment] + i, softmax(op.logits[token][i]));
  if (lane() < op.top_k) atomicAdd(picks[segment] + op.choices[token][lane()], 1.F);
}

/// A warp for each segment.
__global__ void balancing_loss(float* losses, Matrix<float> d_probabilities, Matrix<float> picks,
                               Matrix<float> probabilities, const float* weights, const int32_t* parents, int experts) {
  const int segment = blockIdx.x;
  pdl_wait();
  const int parent = parents != nullptr ? parents[segment] : -1;
  const auto pooled = [&](const Matrix<float>& m, int i) { return m[segment][i] + (parent >= 0 ? m[parent][i] : 0); };
  float rows = 0, products = 0;
  for (int i = lane(); i < experts; i += kWarp)
    rows += pooled(probabilities, i), products += pooled(probabilities, i) * pooled(picks, i);
  rows = warp_reduce(rows), products = warp_reduce(products);
  const float factor = rows == 0 ? 0 : experts / (rows * rows);
  if (lane() == 0) losses[segment] = factor * products;
  for (int i = lane(); i < experts; i += kWarp) {
    const float slope = weights[segment] * factor * pooled(picks, i);
    atomicAdd(d_probabilities[segment] + i, slope);
    if (parent >= 0) atomicAdd(d_probabilities[parent] + i, slope);
  }
}

template <class T>
__global__ void route_backward(const __grid_constant__ Router<T> op, Matrix<T> d_logits, Matrix<float> d_weights,
                               float* d_expert_scales, Matrix<float> d_probabilities, const int32_t* segments) {
  const int token = token_of_warp();
  pdl_wait();
  if (token >= op.tokens) return;
  const T* logits = op.logits[token];
  const bool is_chosen = lane() < op.top_k;
  const int choice = is_chosen ? op.choices[token][lane()] : 0;
  const float probability = op.probability(logits, choice);
  const float share = is_chosen ? probability * d_weights[token][lane()] : 0;
  if (is_chosen && d_expert_scales != nullptr) atomicAdd(d_expert_scales + choice, share * op.scale);
  const float term = share * op.scale_of(choice), sum = warp_reduce(term);
  const float direct = term - (op.renormalize ? probability * sum : 0);

  const ExpertSoftmax softmax(logits, op.experts);
  const int segment = d_probabilities ? segments[token] : -1;
  const auto balancing = [&](int i) { return segment >= 0 ? d_probabilities[segment][i] : 0; };
  float mean = 0;
  for (int i = lane(); i < op.experts; i += kWarp) mean += softmax(logits[i]) * balancing(i);
  mean = warp_reduce(mean) + (op.renormalize ? 0 : sum);
  for (int first = 0; first < op.experts; first += kWarp) {
    const int i = first + lane();
    float slope = i < op.experts ? softmax(logits[i]) * (balancing(i) - mean) : 0;
    for (int j = 0; j < op.top_k; ++j) {
      const float more = __shfl_sync(kFullMask, direct, j);
      if (__shfl_sync(kFullMask, choice, j) == i) slope += more;
    }
    if (i < op.experts) d_logits[token][i] = slope;
  }
}

Grid warp_for_each_token(const Tensor& logits, size_t shared_bytes = 0) {
  return {blocks_for(logits.rows, kWarps), kWarps * kWarp, shared_bytes};
}

}  // namespace

void run(const Context& context, const Route& op) {
  const Grid grid = warp_for_each_token(op.logits, kWarps * 2 * op.logits.cols * sizeof(float));
  with_compute_dtype(op.logits.dtype, [&]<class T>() { launch(context, route_tokens<T>, grid, op); });
}

void run(const Context& context, const FusedRouter& op) {
  const Tensor& logits = op.route.logits;
  const Grid grid{{blocks_for(logits.cols, kWarps), static_cast<unsigned>(logits.rows)},
                  kWarps * kWarp,
                  2 * std::max(op.in.cols, logits.cols) * sizeof(float)};
  with_packs(logits.dtype, in_packs(op.in.cols, op.in, op.normed, op.weight, op.norm_weight), [&]<class T, int N>() {
    const RouterInputs<T> inputs{.normed = op.normed,
                                 .weight = op.weight,
                                 .in = op.in,
                                 .wide_in = op.in.dtype == DType::f32 ? op.in : Tensor{},
                                 .gain = op.norm_weight.row<T>(),
                                 .bias = op.bias.row<T>(),
                                 .cols = narrow(op.in.cols),
                                 .epsilon = op.epsilon,
                                 .gain_offset = op.gain_offset};
    launch(context, fused_router<T, N>, grid, op.route, inputs, context.counters);
  });
}

void run(const Context& context, const CountRouting& op) {
  with_compute_dtype(op.logits.dtype, [&]<class T>() {
    launch(context, count_routing<T>, warp_for_each_token(op.logits), op.stats.picks, op.stats.probabilities,
           Route{.choices = op.choices, .logits = op.logits}, op.segments.row<int32_t>());
  });
}

void run(const Context& context, const BalancingLoss& op) {
  run(context, Fill{op.d_probabilities});
  launch(context, balancing_loss, {static_cast<unsigned>(op.losses.rows), kWarp}, op.losses.row<float>(),
         op.d_probabilities, op.stats.picks, op.stats.probabilities, op.weights.row<float>(), op.parents.row<int32_t>(),
         narrow(op.stats.picks.cols));
}

void run(const Context& context, const RouteBackward& op) {
  with_compute_dtype(op.d_logits.dtype, [&]<class T>() {
    launch(context, route_backward<T>, warp_for_each_token(op.d_logits), op.forward, op.d_logits, op.d_weights,
           op.d_expert_scales.row<float>(), op.d_probabilities, op.segments.row<int32_t>());
  });
}

}  // namespace onefit::cuda
