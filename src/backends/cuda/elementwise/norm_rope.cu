// QK-norm with RoPE and the write to the KV cache, and its backward pass. A group of lanes takes a head, and each lane
// keeps eight pairs in registers: pairs that rotate together or, after those, elements that pass through.
#include <bit>

#include "backends/cuda/attention/rope.cuh"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanePairs = 8;

struct LanePairs {
  Floats<kLanePairs> x{}, y{};

  template <class Function>
  __device__ __forceinline__ LanePairs with(const LanePairs& other, const Function& function) const {
    LanePairs result;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      result.x[i] = function(x[i], other.x[i]), result.y[i] = function(y[i], other.y[i]);
    return result;
  }

  __device__ __forceinline__ LanePairs times(float factor) const {
    return with(*this, [factor](float value, float) { return factor * value; });
  }
};

/// Heads are numbered as in the output. A group that has no head still takes part in the shuffles.
template <class T, int N>
struct HeadOp {
  Matrix<T> q, k, v;
  const T *query_weight, *key_weight;
  Rotation rotation;
  Heads heads;
  QueryTemperature temperature;
  int query_pitch, lanes;
  float epsilon, gain_offset;
  bool norms_values;

  explicit HeadOp(const NormRope& op)
      : q(op.rope.q),
        k(op.rope.k),
        v(op.rope.v),
        query_weight(op.query_weight.row<T>()),
        key_weight(op.key_weight.row<T>()),
        rotation(op.rope),
        heads(op.rope.heads),
        temperature(op.temperature),
        query_pitch(op.query_pitch()),
        lanes(narrow(std::bit_ceil(blocks_for(heads.dim / 2, kLanePairs)))),
        epsilon(op.epsilon),
        gain_offset(op.gain_offset),
        norms_values(op.norms_values) {}

  __device__ int first_pair() const { return (threadIdx.x & (lanes - 1)) * kLanePairs; }
  __device__ bool is_value(int head) const { return head >= heads.query + heads.kv; }
  __device__ bool is_normed(int head) const { return is_value(head) ? norms_values : weight(head) != nullptr; }
  __device__ const T* weight(int head) const {
    return head < heads.query ? query_weight : is_value(head) ? nullptr : key_weight;
  }

  __device__ T* input(int row, int head) const {
    if (head < heads.query) return q[row] + head * query_pitch;
    return is_value(head) ? v[row] + (head - heads.query - heads.kv) * heads.dim
                          : k[row] + (head - heads.query) * heads.dim;
  }

  /// Calls `body(index among the lane's pairs, their columns)` for each pack.
  template <class Body>
  __device__ __forceinline__ void for_own(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; i += N) {
      if (first_pair() + i < heads.dim / 2) body(i, rotation.pack_pair<1>(first_pair() + i, heads.dim));
    }
  }

  template <class Element>
  __device__ __forceinline__ LanePairs read(const Element* head) const {
    LanePairs pairs;
    for_own([&](int i, const PackPair& at) {
      const Floats<N> x = load<N>(head + at.first), y = load<N>(head + at.second);
      for (int j = 0; j < N; ++j) pairs.x[i + j] = x[j], pairs.y[i + j] = y[j];
    });
    return pairs;
  }

  template <class Element>
  __device__ __forceinline__ void write(Element* head, const LanePairs& pairs) const {
    for_own([&](int i, const PackPair& at) {
      Floats<N> x, y;
      for (int j = 0; j < N; ++j) x[j] = pairs.x[i + j], y[j] = pairs.y[i + j];
      store(head + at.first, x);
      store(head + at.second, y);
    });
  }

  /// Over the head.
  __device__ __forceinline__ float mean_product(const LanePairs& a, const LanePairs& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) sum += a.x[i] * b.x[i] + a.y[i] * b.y[i];
    for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullMask, sum, distance);
    return sum / heads.dim;
  }

  __device__ __forceinline__ float inverse_rms(int head, const LanePairs& in) const {
    const float mean = mean_product(in, in);
    return is_normed(head) ? rsqrtf(mean + epsilon) : 1;
  }

  __device__ __forceinline__ LanePairs with_gain(int head, const LanePairs& pairs) const {
    if (weight(head) == nullptr) return pairs;
    return pairs.with(read(weight(head)), [this](float value, float gain) { return value * (gain + gain_offset); });
  }

  /// With the queries' temperature. `direction` is -1 for the gradient.
  __device__ __forceinline__ LanePairs rotated(int row, int head, LanePairs pairs, int direction) const {
    if (is_value(head)) return pairs;
    const int position = rotation.positions[row];
    for_own([&](int i, const PackPair& at) {
      if (!at.rotates) return;
      const Floats<N> frequencies = load<N>(rotation.frequencies + at.first);
#pragma unroll
      for (int j = 0; j < N; ++j)
        rotation.angle(direction * position, frequencies[j]).rotate(pairs.x[i + j], pairs.y[i + j]);
    });
    return head < heads.query && temperature.beta != 0 ? pairs.times(temperature.factor(position)) : pairs;
  }

  /// Of the input. `d_weight` gets this head's part of the weight's gradient.
  __device__ __forceinline__ LanePairs gradient(int row, int head, const LanePairs& in, const LanePairs& d_out,
                                                LanePairs& d_weight) const {
    const float factor = inverse_rms(head, in);
    const LanePairs normal = in.times(factor), d_normed = rotated(row, head, d_out, -1);
    d_weight = d_normed.with(normal, [](float d, float x) { return d * x; });
    const LanePairs d_normal = with_gain(head, d_normed);
    const float mean = mean_product(d_normal, normal), slope = is_normed(head) ? mean : 0;
    return d_normal.with(normal, [=](float d, float x) { return factor * (d - x * slope); });
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    norm_rope(const __grid_constant__ HeadOp<T, N> op, Matrix<T> out, Matrix<T> cache, const int32_t* slots, int rows) {
  if (!kIsCompiled<T>) return;
  const Heads& heads = op.heads;
  const unsigned count = heads.query + 2 * heads.kv;
  const unsigned item = blockIdx.x * (kThreads / op.lanes) + threadIdx.x / op.lanes;
  // From the last row, which the GEMM left in the L2 cache.
  const int row = rows - 1 - static_cast<int>(item / count), head = item % count;
  pdl_wait();
  const LanePairs in = row >= 0 ? op.read(op.input(row, head)) : LanePairs{};
  const int slot = row >= 0 && cache && head >= heads.query ? slots[row] : -1;
  const LanePairs normed = op.with_gain(head, in).times(op.inverse_rms(head, in));
  if (row < 0) return;
  const LanePairs result = op.rotated(row, head, normed, 1);
  op.write(out[row] + head * heads.dim, result);
  if (slot >= 0) op.write(cache[slot / kPageTokens] + heads.page_offset(head - heads.query, slot), result);
}

/// With `kSums`, a block takes many heads, and each group keeps its sums for the two weights in shared memory.
template <class T, int N, bool kSums>
__global__ void __launch_bounds__(kThreads) norm_rope_backward(const __grid_constant__ HeadOp<T, N> op, Matrix<T> d_out,
                                                               float* d_query_weight, float* d_key_weight, int rows) {
  extern __shared__ __align__(16) float all_sums[];  // [groups, 2, head size]
  if (!kIsCompiled<T>) return;
  const Heads& heads = op.heads;
  const bool has_one_source = heads.kv > 0 && op.v.data == op.k.data;
  const unsigned count = heads.query + (has_one_source ? 1 : 2) * heads.kv;
  const int groups = kThreads / op.lanes, group = threadIdx.x / op.lanes;
  float* sums = all_sums + 2 * group * heads.dim;
  if (kSums) op.write(sums, LanePairs{}), op.write(sums + heads.dim, LanePairs{});
  pdl_wait();
  for (unsigned first = blockIdx.x * groups; first < rows * count; first += gridDim.x * groups) {
    const bool is_real = first + group < rows * count;
    const int row = is_real ? (first + group) / count : 0, head = (first + group) % count;
    const auto read_if = [&op](bool wanted, const T* from) { return wanted ? op.read(from) : LanePairs{}; };
    const auto add = [](float a, float b) { return a + b; };
    const LanePairs in = read_if(is_real, op.input(row, head));
    LanePairs d_weight;
    LanePairs d_in = op.gradient(row, head, in, read_if(is_real, d_out[row] + head * heads.dim), d_weight);
    if (kSums && is_real && !op.is_value(head)) {
      float* own = head < heads.query ? sums : sums + heads.dim;
      op.write(own, op.read(own).with(d_weight, add));
    }
    if (has_one_source) {
      const LanePairs d_value = read_if(is_real && head >= heads.query, d_out[row] + (head + heads.kv) * heads.dim);
      d_in = d_in.with(op.gradient(row, heads.query + heads.kv, in, d_value, d_weight), add);
    }
    if (is_real) op.write(op.input(row, head), d_in);
  }
  if (!kSums) return;
  __syncthreads();
  for (int col = threadIdx.x; col < 2 * heads.dim; col += kThreads) {
    float sum = 0;
    for (int each = 0; each < groups; ++each) sum += all_sums[2 * each * heads.dim + col];
    float* d_weight = col < heads.dim ? d_query_weight : d_key_weight;
    if (d_weight != nullptr) atomicAdd(d_weight + col % heads.dim, sum);
  }
}

bool is_in_packs(const NormRope& op, const Tensor& out) {
  const Rope& rope = op.rope;
  return in_packs(rope.heads.dim / 2 | rope.frequencies.cols, out, rope.q, rope.k, rope.v, rope.cache, op.query_weight,
                  op.key_weight);
}

}  // namespace

void run(const Context& context, const NormRope& op) {
  const Rope& rope = op.rope;
  with_packs(rope.q.dtype, is_in_packs(op, rope.out), [&]<class T, int N>() {
    const HeadOp<T, N> heads(op);
    const unsigned blocks = blocks_for(rope.out.count() / rope.heads.dim, kThreads / heads.lanes);
    launch(context, norm_rope<T, N>, {blocks, kThreads}, heads, rope.out, rope.cache, rope.slots.row<int32_t>(),
           rope.out.rows);
  });
}

void run(const Context& context, const NormRopeBackward& op) {
  with_packs(op.d_out.dtype, is_in_packs(op.forward, op.d_out), [&]<class T, int N>() {
    const HeadOp<T, N> heads(op.forward);
    const int dim = op.forward.rope.heads.dim, groups = kThreads / heads.lanes;
    const bool sums = op.d_query_weight || op.d_key_weight;
    Grid grid{blocks_for(op.d_out.count() / dim, groups), kThreads, sums ? 2 * groups * dim * sizeof(float) : 0};
    if (sums) grid.blocks.x = std::min<unsigned>(grid.blocks.x, 3 * context.target.processors);
    launch(context, sums ? norm_rope_backward<T, N, true> : norm_rope_backward<T, N, false>, grid, heads, op.d_out,
           op.d_query_weight.row<float>(), op.d_key_weight.row<float>(), op.d_out.rows);
  });
}

}  // namespace onefit::cuda
