// Attention a block of queries at a time, so that scores take memory in proportion to the length, not its square.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/vector.h"
#include "ops/attention_tiles.h"

namespace onefit::cpu {
namespace {

float sink_of(const Tensor& sinks, int head) { return sinks ? sinks.row<float>()[head] : -INFINITY; }

/// Turns the scores from `begin` to `end` into probabilities, and the other `count` into zeros. Returns the
/// log-sum-exp.
VECTORISED float softmax(float* scores, int64_t begin, int64_t end, int64_t count, float sink) {
  const float row_max = std::max(sink, largest(scores + begin, end - begin));
  float sum = std::exp(sink - row_max);
#pragma omp simd reduction(+ : sum)
  for (int64_t i = begin; i < end; ++i) {
    scores[i] = exponential(scores[i] - row_max);
    sum += scores[i];
  }
  convert(scores + begin, scores + begin, end - begin, 1 / sum);
  std::fill(scores, scores + begin, 0.F);
  std::fill(scores + end, scores + count, 0.F);
  return row_max + std::log(sum);
}

void cap_scores(float* scores, int64_t count, float cap) {
  if (cap > 0) std::transform(scores, scores + count, scores, [cap](float x) { return soft_cap(x, cap); });
}

/// Turns the gradient of the probabilities into that of the scores.
VECTORISED void softmax_backward(float* gradient, const float* probabilities, int64_t count) {
  const float delta = dot(gradient, probabilities, count);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) gradient[i] = probabilities[i] * (gradient[i] - delta);
}

Tensor matrix_at(float* memory, int64_t rows, int64_t cols) {
  return {reinterpret_cast<std::byte*>(memory), DType::f32, rows, cols, cols};
}

/// Some queries of one segment and head, and the positions of the keys that any of them sees.
struct Block {
  int query_row, queries, first_position;
  int first_key, end_key;
  int head;
  Heads heads;
  const int32_t* lookahead;

  int keys() const { return end_key - first_key; }
  int kv_head() const { return head / heads.group(); }
  int end_of(int query) const { return first_position + query + 1 + (lookahead != nullptr ? lookahead[query] : 0); }

  Tensor of_queries(const Tensor& t) const {
    return t.row_range(query_row, queries).col_range(int64_t{head} * heads.dim, heads.dim);
  }
};

/// For a segment whose first row is at `position`.
template <class AnyAttention, class Body>
void for_blocks(const AnyAttention& op, int64_t segment, int position, int head, const Body& body) {
  const int32_t* starts = op.sequences.starts.template row<int32_t>(segment);
  for (int row = starts[0]; row < starts[1]; row += kCpuQueryBlock, position += kCpuQueryBlock) {
    Block block{.query_row = row,
                .queries = std::min<int>(kCpuQueryBlock, starts[1] - row),
                .first_position = position,
                .first_key = op.heads.first_visible(position),
                .head = head,
                .heads = op.heads,
                .lookahead = op.lookahead ? op.lookahead.template row<int32_t>(row) : nullptr};
    block.end_key = block.end_of(block.queries - 1);
    body(block);
  }
}

/// The keys or values of a segment and its parent, or their gradients.
struct PackedKeys {
  PackedKeys(const Tensor& all, const Sequences& sequences, int64_t segment)
      : all(all), own_row(*sequences.starts.row<int32_t>(segment)) {
    const int parent = sequences.parents ? *sequences.parents.row<int32_t>(segment) : -1;
    if (parent < 0) return;
    parent_row = *sequences.starts.row<int32_t>(parent);
    inherited = *sequences.starts.row<int32_t>(parent + 1) - parent_row;
  }

  /// Calls `body(vectors, first)` for runs of the block's keys, with the index of the first among them.
  template <class Body>
  void for_runs(const Block& block, const Body& body) const {
    const Tensor head = all.col_range(int64_t{block.kv_head()} * block.heads.dim, block.heads.dim);
    const int own = std::max(block.first_key, inherited);
    if (own > block.first_key) body(head.row_range(parent_row + block.first_key, own - block.first_key), 0);
    body(head.row_range(own_row + own - inherited, block.end_key - own), own - block.first_key);
  }

  Tensor all;
  int own_row, parent_row = 0, inherited = 0;
};

/// The same for a sequence's pages, which are gathered a run at a time.
struct CachedKeys {
  Tensor cache;
  const int32_t* pages;
  int first_head;  ///< Zero for the keys.
  float* buffer;

  template <class Body>
  void for_runs(const Block& block, const Body& body) const {
    CacheReader reader(cache, block.heads, pages);
    for (int first = block.first_key; first < block.end_key; first += kCpuKeyBlock) {
      const Tensor run = matrix_at(buffer, std::min<int64_t>(kCpuKeyBlock, block.end_key - first), block.heads.dim);
      for (int token = first; token < first + run.rows; ++token)
        std::copy_n(reader.vector(first_head + block.kv_head(), token), run.cols, run.row<float>(token - first));
      body(run, first - block.first_key);
    }
  }
};

/// scale · vectors · keysᵀ, [queries, keys], at `memory`.
template <class Keys>
Tensor dot_keys(const Block& block, const Tensor& vectors, const Keys& keys, float scale, float* memory) {
  const Tensor out = matrix_at(memory, block.queries, block.keys());
  keys.for_runs(block, [&](const Tensor& run, int first) {
    sgemm(out.col_range(first, run.rows), block.of_queries(vectors), run, Form::nt, scale, 0);
  });
  return out;
}

/// out = scale · weights · keys
template <class Keys>
void sum_keys(const Block& block, const Tensor& out, const Tensor& weights, const Keys& keys, float scale) {
  keys.for_runs(block, [&](const Tensor& run, int first) {
    sgemm(block.of_queries(out), weights.col_range(first, run.rows), run, Form::nn, scale, first > 0 ? 1 : 0);
  });
}

/// keys += scale · weightsᵀ · vectors
void add_to_keys(const Block& block, const PackedKeys& keys, const Tensor& weights, const Tensor& vectors,
                 float scale) {
  keys.for_runs(block, [&](const Tensor& run, int first) {
    sgemm(run, weights.col_range(first, run.rows), block.of_queries(vectors), Form::tn, scale, 1);
  });
}

template <class Keys>
Tensor capped_scores(const Block& block, const Tensor& q, const Keys& keys, float* memory) {
  const Tensor scores = dot_keys(block, q, keys, block.heads.scale(), memory);
  cap_scores(memory, scores.count(), block.heads.score_cap);
  return scores;
}

template <class AnyAttention, class Keys>
Tensor probabilities(const AnyAttention& op, const Block& block, const Keys& keys, float* memory,
                     const Tensor& lse = {}) {
  const Tensor scores = capped_scores(block, op.q, keys, memory);
  for (int i = 0; i < block.queries; ++i) {
    const float row_lse =
        softmax(scores.row<float>(i), op.heads.first_visible(block.first_position + i) - block.first_key,
                block.end_of(i) - block.first_key, block.keys(), sink_of(op.sinks, block.head));
    if (lse) lse.row<float>(block.query_row + i)[block.head] = row_lse;
  }
  return scores;
}

/// For one head of one segment. dQ comes last, as it may replace the queries.
void add_gradients(const AttentionBackward& op, const Tensor& d_k, const Tensor& d_v, int64_t segment, int head,
                   float* scratch) {
  const Attention& forward = op.forward;
  const Heads& heads = forward.heads;
  const auto packed = [&](const Tensor& t) { return PackedKeys(t, forward.sequences, segment); };
  const PackedKeys keys = packed(forward.k);
  for_blocks(forward, segment, keys.inherited, head, [&](const Block& block) {
    const Tensor p = probabilities(forward, block, keys, scratch);
    add_to_keys(block, packed(d_v), p, op.d_out, 1);
    const Tensor d_scores = dot_keys(block, op.d_out, packed(forward.v), 1, scratch + p.count());
    for (int64_t i = 0; i < block.queries; ++i) softmax_backward(d_scores.row<float>(i), p.row<float>(i), p.cols);
    if (heads.score_cap > 0) {
      capped_scores(block, forward.q, keys, scratch);
      for (int64_t i = 0; i < p.count(); ++i) d_scores.row<float>()[i] *= soft_cap_slope(scratch[i], heads.score_cap);
    }
    add_to_keys(block, packed(d_k), d_scores, forward.q, heads.scale());
    sum_keys(block, op.d_q, d_scores, keys, heads.scale());
  });
}

void add_sink_gradient(const AttentionBackward& op, int64_t head) {
  const Attention& forward = op.forward;
  const int64_t dim = forward.heads.dim;
  for (int64_t row = 0; row < op.d_out.rows; ++row) {
    const float delta = dot(op.d_out.row<float>(row) + head * dim, forward.out.row<float>(row) + head * dim, dim);
    const float probability = std::exp(forward.sinks.row<float>()[head] - forward.lse.row<float>(row)[head]);
    op.d_sinks.row<float>()[head] -= probability * delta;
  }
}

/// All the query heads of one KV head, so that each cached vector is read once.
VECTORISED void paged_attention(const PagedAttention& op, int64_t row, int kv_head, float* scores) {
  const Heads heads = op.heads;
  const int64_t dim = heads.dim;
  const int64_t length = *op.positions.row<int32_t>(row) + 1;
  const int first = heads.first_visible(static_cast<int>(length) - 1);
  CacheReader reader(op.cache, heads, op.pages.row<int32_t>() + *op.page_starts.row<int32_t>(row));
  const float* q = op.q.row<float>(row) + dim * kv_head * heads.group();
  float* out = op.out.row<float>(row) + dim * kv_head * heads.group();
  for (int token = first; token < length; ++token) {
    const float* key = reader.vector(kv_head, token);
    for (int h = 0; h < heads.group(); ++h) scores[h * length + token] = heads.scale() * dot(q + h * dim, key, dim);
  }
  for (int h = 0; h < heads.group(); ++h) {
    cap_scores(scores + h * length + first, length - first, heads.score_cap);
    softmax(scores + h * length, first, length, length, sink_of(op.sinks, kv_head * heads.group() + h));
  }
  std::fill_n(out, heads.group() * dim, 0.F);
  for (int token = first; token < length; ++token) {
    const float* value = reader.vector(heads.kv + kv_head, token);
    for (int h = 0; h < heads.group(); ++h) {
      const float probability = scores[h * length + token];
#pragma omp simd
      for (int64_t i = 0; i < dim; ++i) out[h * dim + i] += probability * value[i];
    }
  }
}

}  // namespace

void run(const Context& context, const Attention& op) {
  context.pool.run(op.sequences.count() * op.heads.query, [&](int64_t task, int thread) {
    const int64_t segment = task / op.heads.query;
    const PackedKeys keys(op.k, op.sequences, segment);
    const PackedKeys values(op.v, op.sequences, segment);
    for_blocks(op, segment, keys.inherited, static_cast<int>(task % op.heads.query), [&](const Block& block) {
      sum_keys(block, op.out, probabilities(op, block, keys, context.scratch(thread), op.lse), values, 1);
    });
  });
}

void run(const Context& context, const AttentionBackward& op) {
  const Attention& forward = op.forward;
  const Heads& heads = forward.heads;
  const Sequences& sequences = forward.sequences;
  if (op.d_sinks) context.pool.run(heads.query, [&op](int64_t head, int /*thread*/) { add_sink_gradient(op, head); });

  const Tensor sums = matrix_at(context.scratch(0), op.d_k.rows, 2 * op.d_k.cols);
  const Tensor d_k = sums.col_range(0, op.d_k.cols);
  const Tensor d_v = sums.col_range(op.d_k.cols, op.d_v.cols);
  const Context rest{context.pool, context.workspace.subspan(sequences.limits.rows * sums.cols * sizeof(float))};
  run(context, Fill{sums});
  const auto is_child = [&](int64_t segment) {
    return segment < sequences.count() && sequences.parents && *sequences.parents.row<int32_t>(segment) >= 0;
  };
  // A task owns one KV head of a segment and its children, since all their query heads add to the same gradients.
  context.pool.run(sequences.count() * heads.kv, [&](int64_t task, int thread) {
    const int64_t first = task / heads.kv;
    if (is_child(first)) return;
    const int first_head = static_cast<int>(task % heads.kv) * heads.group();
    for (int64_t segment = first; segment == first || is_child(segment); ++segment) {
      for (int head = first_head; head < first_head + heads.group(); ++head)
        add_gradients(op, d_k, d_v, segment, head, rest.scratch(thread));
    }
  });
  run(context, Copy{op.d_k, d_k});
  run(context, Copy{op.d_v, d_v});
  if (op.norm_rope) run(context, *op.norm_rope);
  if (!op.rope) return;
  for (const Tensor& gradient : {op.d_q, op.d_k}) run(context, rope_alone(*op.rope, gradient, gradient, true));
}

void run(const Context& context, const PagedPrefill& op) {
  context.pool.run(op.sequences.count() * op.heads.query, [&](int64_t task, int thread) {
    const int64_t segment = task / op.heads.query;
    const int32_t* pages = op.pages.row<int32_t>() + *op.page_starts.row<int32_t>(segment);
    const CachedKeys keys{op.cache, pages, 0, context.scratch(thread)};
    const CachedKeys values{op.cache, pages, op.heads.kv, keys.buffer};
    const int position = *op.positions.row<int32_t>(*op.sequences.starts.row<int32_t>(segment));
    for_blocks(op, segment, position, static_cast<int>(task % op.heads.query), [&](const Block& block) {
      sum_keys(block, op.out, probabilities(op, block, keys, keys.buffer + kCpuKeyBlock * op.heads.dim), values, 1);
    });
  });
}

void run(const Context& context, const PagedAttention& op) {
  if (op.rope) run(context, *op.rope);
  context.pool.run(op.q.rows * op.heads.kv, [&](int64_t task, int thread) {
    paged_attention(op, task / op.heads.kv, static_cast<int>(task % op.heads.kv), context.scratch(thread));
  });
}

}  // namespace onefit::cpu
