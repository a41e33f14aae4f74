// Generic attention, for fp32 and for head sizes that are no multiple of 8. A warp serves one vector, so it is slow.
#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/kv_cache.cuh"
#include "backends/cuda/attention/segments.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;

/// A head's vector, spread over a warp.
struct Vector {
  static constexpr int kEach = kMaxHeadDim / kWarp;
  float items[kEach] = {};

  template <class T>
  __device__ static Vector from(const T* memory, int dim) {
    Vector vector;
    for (int i = 0; i < kEach; ++i) {
      if (const int col = i * kWarp + threadIdx.x; col < dim) vector.items[i] = static_cast<float>(memory[col]);
    }
    return vector;
  }

  template <class T>
  __device__ void store(T* memory, int dim, float scale) const {
    for (int i = 0; i < kEach; ++i) {
      if (const int col = i * kWarp + threadIdx.x; col < dim) memory[col] = static_cast<T>(scale * items[i]);
    }
  }

  __device__ float dot(const Vector& other) const {
    float sum = 0;
    for (int i = 0; i < kEach; ++i) sum += items[i] * other.items[i];
    return warp_reduce(sum);
  }

  __device__ void blend(float rescale, float weight, const Vector& other) {
    for (int i = 0; i < kEach; ++i) items[i] = rescale * items[i] + weight * other.items[i];
  }
};

__device__ __forceinline__ float score_of(const Heads& heads, const Vector& query, const Vector& key) {
  return soft_cap(heads.scale() * query.dot(key), heads.score_cap);
}

/// Online softmax, one key at a time.
struct OnlineSoftmax {
  float row_max = kLowest;
  float row_sum = 0;
  Vector acc;

  __device__ OnlineSoftmax(const float* sinks, int head) {
    if (sinks != nullptr) add(sinks[head], {});
  }

  __device__ void add(float score, const Vector& value) {
    const float new_max = fmaxf(row_max, score);
    const float rescale = expf(row_max - new_max);
    const float weight = expf(score - new_max);
    row_max = new_max;
    row_sum = rescale * row_sum + weight;
    acc.blend(rescale, weight, value);
  }
};

/// The row and head that a warp serves.
struct Item {
  int row, head;

  __device__ explicit Item(int heads) {
    const int64_t index = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.y;
    row = index / heads;
    head = index % heads;
  }

  static Grid grid(int64_t rows, int heads) {
    return {blocks_for(rows * heads, kWarpsPerBlock), {kWarp, kWarpsPerBlock}};
  }
};

/// Without segments it is a decoding step, each of whose rows has a page table.
template <class T>
struct Problem {
  Matrix<T> out, q, k, v;
  KvCache<T> cache;
  float* lse;
  const float* sinks;
  const int32_t *positions, *page_starts, *pages;
  Segments segments;
  Heads heads;
  int rows;

  explicit Problem(const Forward& op)
      : out(op.out),
        q(op.q),
        k(op.k),
        v(op.v),
        cache(op.cache, op.heads),
        lse(op.lse.row<float>()),
        sinks(op.sinks.row<float>()),
        positions(op.positions.row<int32_t>()),
        page_starts(op.page_starts.row<int32_t>()),
        pages(op.pages.row<int32_t>()),
        segments(op),
        heads(op.heads),
        rows(narrow(op.q.rows)) {}

  __device__ Vector at(Matrix<T> matrix, int64_t row, int head) const {
    return Vector::from(matrix[row] + head * heads.dim, heads.dim);
  }

  __device__ Vector cached(int page, int head, int token) const {
    if (!cache.is_fp8) return Vector::from(cache.vector(page, head, token), heads.dim);
    Vector vector = Vector::from(cache.template vector<uint8_t>(page, head, token), heads.dim);
    const float scale = cache_scale(*cache.exponent(page, head, token));
    for (float& item : vector.items) item = scale * widen_e4m3(static_cast<uint8_t>(item));
    return vector;
  }

  /// Calls `body(score, key, value)` for all that a query sees.
  template <class Body>
  __device__ void for_keys(Item item, const Body& body) const {
    const int segment = segments.starts == nullptr ? item.row : segments.segment_of(item.row);
    const int parent = segments.parent(segment), before = parent < 0 ? 0 : segments.length(parent);
    const int position = cache ? positions[item.row] : before + item.row - segments.starts[segment];
    const auto read = [&](Matrix<T> packed, int first_head, int token) {
      const int head = item.head / heads.group();
      if (!cache)
        return at(packed, token < before ? segments.starts[parent] + token : item.row - position + token, head);
      return cached(pages[page_starts[segment] + token / kPageTokens], first_head + head, token);
    };
    const Vector query = at(q, item.row, item.head);
    for (int token = heads.first_visible(position); token <= position + segments.ahead(item.row); ++token) {
      const Vector key = read(k, 0, token);
      body(score_of(heads, query, key), key, read(v, heads.kv, token));
    }
  }
};

template <class T>
__global__ void attend(const __grid_constant__ Problem<T> op) {
  pdl_wait();
  const Item item(op.heads.query);
  if (item.row >= op.rows) return;
  OnlineSoftmax softmax(op.sinks, item.head);
  op.for_keys(item, [&](float score, const Vector&, const Vector& value) { softmax.add(score, value); });
  softmax.acc.store(op.out[item.row] + item.head * op.heads.dim, op.heads.dim, 1 / softmax.row_sum);
  if (op.lse != nullptr && threadIdx.x == 0)
    op.lse[int64_t{item.row} * op.heads.query + item.head] = softmax.row_max + logf(softmax.row_sum);
}

/// Also leaves delta = dO · O for each query and head.
template <class T>
__global__ void query_gradient(const __grid_constant__ Problem<T> op, Matrix<float> d_q, Matrix<T> d_out, float* deltas,
                               float* d_sinks) {
  pdl_wait();
  const Item item(op.heads.query);
  if (item.row >= op.rows) return;
  const int64_t index = int64_t{item.row} * op.heads.query + item.head;
  const Vector d = op.at(d_out, item.row, item.head);
  const float lse = op.lse[index], delta = d.dot(op.at(op.out, item.row, item.head));
  if (threadIdx.x == 0) {
    deltas[index] = delta;
    if (d_sinks != nullptr) atomicAdd(d_sinks + item.head, -expf(op.sinks[item.head] - lse) * delta);
  }
  Vector sum;
  op.for_keys(item, [&](float score, const Vector& key, const Vector& value) {
    sum.blend(1, expf(score - lse) * (d.dot(value) - delta) * soft_cap_slope(score, op.heads.score_cap), key);
  });
  sum.store(d_q[item.row] + item.head * op.heads.dim, op.heads.dim, op.heads.scale());
}

template <class T>
__global__ void key_gradient(const __grid_constant__ Problem<T> op, Matrix<T> d_k, Matrix<T> d_v, Matrix<T> d_out,
                             const float* deltas) {
  pdl_wait();
  const Heads& heads = op.heads;
  const Segments& segments = op.segments;
  const Item item(heads.kv);
  if (item.row >= op.rows) return;
  const int own = segments.segment_of(item.row), end = segments.end_of_family(own);
  const Vector key = op.at(op.k, item.row, item.head), value = op.at(op.v, item.row, item.head);
  Vector key_sum, value_sum;
  for (int segment = own; segment < end; ++segment) {
    const int first = segment == own ? item.row - segments.behind(item.row, own) : segments.starts[segment];
    int distance = (segment == own ? first : segments.starts[own + 1]) - item.row;
    for (int row = first; row < segments.starts[segment + 1] && distance < segments.window; ++row, ++distance) {
      for (int head = item.head * heads.group(); head < (item.head + 1) * heads.group(); ++head) {
        const int64_t index = int64_t{row} * heads.query + head;
        const Vector query = op.at(op.q, row, head), d = op.at(d_out, row, head);
        const float score = score_of(heads, query, key), probability = expf(score - op.lse[index]);
        const float d_score = probability * (d.dot(value) - deltas[index]);
        value_sum.blend(1, probability, d);
        key_sum.blend(1, d_score * soft_cap_slope(score, heads.score_cap), query);
      }
    }
  }
  key_sum.store(d_k[item.row] + item.head * heads.dim, heads.dim, heads.scale());
  value_sum.store(d_v[item.row] + item.head * heads.dim, heads.dim, 1);
}

}  // namespace

void run_generic(const Context& context, const Forward& op) {
  with_compute_dtype(op.q.dtype,
                     [&]<class T>() { launch(context, attend<T>, Item::grid(op.q.rows, op.heads.query), op); });
}

void run_generic(const Context& context, const AttentionBackward& op) {
  const Forward forward{op.forward};
  const int64_t rows = op.d_q.rows;
  // dQ waits in the workspace, as it may replace q, which dK needs.
  const Tensor d_q{context.workspace.data(), DType::f32, rows, op.d_q.cols, op.d_q.cols};
  float* deltas = d_q.row<float>(rows);
  with_compute_dtype(op.d_q.dtype, [&]<class T>() {
    launch(context, query_gradient<T>, Item::grid(rows, forward.heads.query), forward, d_q, op.d_out, deltas,
           op.d_sinks.row<float>());
    launch(context, key_gradient<T>, Item::grid(rows, forward.heads.kv), forward, op.d_k, op.d_v, op.d_out, deltas);
  });
  run(context, Copy{op.d_q, d_q});
  if (op.rope) run(context, rope_alone(*op.rope, op.d_q, op.d_q, true));
}

void run_generic(const Context& context, const PagedAttention& op) {
  if (op.rope) run(context, *op.rope);
  const Attention attention{.out = op.out, .q = op.q, .heads = op.heads, .sinks = op.sinks};
  run_generic(context, Forward{attention, op.cache, op.positions, op.page_starts, op.pages});
}

}  // namespace onefit::cuda
