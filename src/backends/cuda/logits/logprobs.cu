// Log-probabilities from logits, by a block or a cluster for each row.
#include "backends/cuda/logits/logits.cuh"
#include "backends/cuda/sm90.cuh"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kPrefetchLogits = 1024;  // of a row, that one thread prefetches

struct Ranking {
  Softmax softmax;
  int ahead;
};

/// The target, whose logit is `own`, need not be among these.
template <int N, class T>
__device__ __forceinline__ Ranking rank_target(const T* row, int count, float inverse, int target, float own) {
  const float just_below = value_of(order_of(own) - 1 - (own == 0));
  int ahead = 0;
  const Softmax softmax = online_softmax<N>(row, count, inverse, [&](int token, const Floats<N>& values) {
    if (token + N <= target || token >= target) {
      const float bound = token < target ? just_below : own;
      for (int i = 0; i < N; ++i) ahead += values[i] > bound;
    } else {
      for (int i = 0; i < N; ++i) ahead += values[i] > (token + i < target ? just_below : own);
    }
  });
  return {softmax, block_reduce(ahead)};
}

/// These logits' part of the mean of a whole row, for label smoothing.
template <class T>
__device__ __forceinline__ float mean_logit(const T* row, int count, int vocabulary) {
  float sum = 0;
  for (int token = threadIdx.x; token < count; token += blockDim.x) sum += static_cast<float>(row[token]);
  return block_reduce(sum) / vocabulary;
}

/// Of a row's log-probability and of its entropy, in the loss.
struct RowWeight {
  float logprob, entropy;
  float on_target, on_each;  ///< The label's mass.
};

struct RowWeights {
  const float* logprobs;
  const float* entropies;  ///< May be null.
  float smoothing, on_each;

  RowWeights(const ScoreLogits& op)  // NOLINT(google-explicit-constructor)
      : logprobs(op.weights.row<float>()),
        entropies(op.entropy_weights.row<float>()),
        smoothing(op.label_smoothing),
        on_each(op.label_smoothing / op.vocabulary) {}
  __device__ explicit operator bool() const { return logprobs != nullptr; }
  __device__ RowWeight operator[](int row) const {
    return {logprobs[row], entropies != nullptr ? entropies[row] : 0, 1 - smoothing, on_each};
  }
};

/// The first `vocabulary` logits are part of the softmax. The target need not be among them.
template <int N, class T>
__device__ __forceinline__ void write_gradient(T* to, const T* row, int cols, int vocabulary, int target,
                                               const Softmax& softmax, RowWeight given_weight, float inverse,
                                               float cap) {
  // From the end, which is the part still in the cache.
  const float weight = given_weight.logprob * inverse, scale = inverse * kLog2E, shift = softmax.log_sum * kLog2E;
  const float bonus = given_weight.entropy * inverse, uniform = weight * given_weight.on_each;
#pragma unroll 4
  for (int token = cols - N - threadIdx.x * N; token >= 0; token -= blockDim.x * N) {
    const Floats<N> given = load<N>(row + token);
    Floats<N> values;
    if (bonus == 0) {
      for (int i = 0; i < N; ++i) values[i] = weight * fast_exp2((given[i] - softmax.top) * scale - shift) - uniform;
    } else {
      for (int i = 0; i < N; ++i) {
        const float bits = (given[i] - softmax.top) * scale - shift;
        values[i] = (weight + bonus * (bits * (1 / kLog2E) + softmax.entropy)) * fast_exp2(bits) - uniform;
      }
    }
    if (token + N > vocabulary || unsigned(target - token) < N) {
      for (int i = 0; i < N; ++i)
        values[i] =
            token + i >= vocabulary ? 0 : values[i] - (token + i == target ? weight * given_weight.on_target : 0);
    }
    if (cap > 0) {
      for (int i = 0; i < N; ++i) values[i] *= token + i < vocabulary ? soft_cap_slope(given[i], cap) : 0;
    }
    store(to + token, values);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    score_logits(TokenScore* scores, Matrix<T> logits, const int32_t* targets, RowWeights weights, int vocabulary,
                 int cols, float inverse, float cap) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  T* row = logits[blockIdx.x];
  if (const int first = threadIdx.x * kPrefetchLogits; N == 8 && first + kPrefetchLogits <= vocabulary)
    prefetch_l2(row + first, kPrefetchLogits * sizeof(T));
  const int target = max(targets[blockIdx.x], 0);
  const float own = row[target];
  const auto [softmax, ahead] = rank_target<N>(row, vocabulary, inverse, target, own);
  const float mean = weights.smoothing > 0 ? mean_logit(row, vocabulary, vocabulary) : 0;
  const float logprob =
      smooth_logprob((own - softmax.top) * inverse - softmax.log_sum, own, mean, inverse, weights.smoothing);
  if (threadIdx.x == 0) scores[blockIdx.x] = {logprob, softmax.entropy, ahead + 1};
  if (weights) write_gradient<N>(row, row, cols, vocabulary, target, softmax, weights[blockIdx.x], inverse, cap);
}

/// Each block of a cluster holds `each` logits of the row in shared memory, so that they are read only once.
__global__ void score_in_cluster(TokenScore* scores, Matrix<Bf16> logits, const int32_t* targets, RowWeights weights,
                                 int vocabulary, int cols, int each, float inverse, float cap) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(16) Bf16 held[];
  __shared__ Mbarrier has_logits, has_summaries;
  __shared__ ShardScore summaries[kLogprobCluster];
  __shared__ int aheads[kLogprobCluster];
  const int row = blockIdx.x / kLogprobCluster, part = blockIdx.x % kLogprobCluster, first = part * each;
  const int width = min(each, cols - first), count = min(width, vocabulary - first);
  pdl_wait();
  if (threadIdx.x == 0) {
    has_logits.init(1);
    has_summaries.init(1);
    has_summaries.arrive_expect_tx(sizeof(summaries) + sizeof(aheads));
    has_logits.arrive_expect_tx(width * sizeof(Bf16));
    bulk_copy(held, logits[row] + first, width * sizeof(Bf16), has_logits);
  }
  const int target = targets[row];
  const float own = logits[row][target];
  const RowWeight weight = weights[row];
  __syncthreads();
  cluster_arrive();
  has_logits.wait(0);
  const auto [softmax, ahead] =
      count > 0 ? rank_target<8>(held, count, inverse, target - first, own) : Ranking{{kLowest}};
  const float mean = weights.smoothing > 0 ? mean_logit(held, count, vocabulary) : 0;
  cluster_wait();
  if (threadIdx.x < kLogprobCluster) {
    has_summaries.send(threadIdx.x, summaries + part, {softmax, own, mean});
    has_summaries.send(threadIdx.x, aheads + part, ahead);
  }
  has_summaries.wait(0);
  TokenScore score;
  const Softmax whole = join_shards(summaries, kLogprobCluster, 1, inverse, score, weights.smoothing);
  if (threadIdx.x == 0 && part == 0) {
    score.rank = 1;
    for (const int more : aheads) score.rank += more;
    scores[row] = score;
  }
  write_gradient<8>(logits[row] + first, held, width, count, target - first, whole, weight, inverse, cap);
#endif
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    summarise_shard(ShardScore* scores, Matrix<T> logits, const int32_t* targets, int first, int count, int vocabulary,
                    float inverse, bool smooths) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const T* row = logits[blockIdx.x];
  const int target = targets[blockIdx.x] - first;
  const Softmax softmax =
      count > 0 ? online_softmax<N>(row, count, inverse, [](int, const Floats<N>&) {}) : Softmax{kLowest};
  const float mean = smooths ? mean_logit(row, count, vocabulary) : 0;
  if (threadIdx.x == 0)
    scores[blockIdx.x] = {softmax, target >= 0 && target < count ? static_cast<float>(row[target]) : kLowest, mean};
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    score_shard(TokenScore* scores, Matrix<T> logits, const int32_t* targets, RowWeights weights,
                const ShardScore* summaries, int shards, int first, int count, int cols, float inverse, float cap) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  TokenScore score;
  const Softmax softmax = join_shards(summaries + blockIdx.x, shards, gridDim.x, inverse, score, weights.smoothing);
  if (threadIdx.x == 0) scores[blockIdx.x] = score;
  if (!weights) return;
  T* row = logits[blockIdx.x];
  write_gradient<N>(row, row, cols, count, targets[blockIdx.x] - first, softmax, weights[blockIdx.x], inverse, cap);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) top_logits(Matrix<int32_t> out, Matrix<T> logits, int cols, int count) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const T* row = logits[blockIdx.x];
  const Softmax softmax = online_softmax<N>(row, cols, 1, [](int, const Floats<N>&) {});
  Ranked previous = ~Ranked{0};
  for (int place = 0; place < count; ++place) {
    Ranked best = 0;
    for_logits<N>(row, 0, cols, [&](int token, const Floats<N>& values) {
      for (int i = 0; i < N; ++i) {
        if (const Ranked entry = ranked(values[i], token + i); entry < previous) best = max(best, entry);
      }
    });
    previous = block_reduce(best, Max());
    if (threadIdx.x > 0) continue;
    reinterpret_cast<TopToken*>(out[blockIdx.x])[place] = {token_of(previous),
                                                           value_of(previous >> 32) - softmax.top - softmax.log_sum};
  }
}

template <class T, int N>
void cap_logits(const Context& context, const SoftCap& op) {
  const Matrix<T> logits(op.logits);
  for_packs<N>(context, op.logits, [=, cap = op.cap] __device__(int64_t row, int64_t col) {
    Floats<N> values = load<N>(logits[row] + col);
    for (int i = 0; i < N; ++i) values[i] = soft_cap(values[i], cap);
    store(logits[row] + col, values);
  });
}

}  // namespace

void run(const Context& context, const SoftCap& op) {
  with_packs(op.logits.dtype, in_packs(op.logits.cols, op.logits),
             [&]<class T, int N>() { cap_logits<T, N>(context, op); });
}

void run(const Context& context, const ScoreLogits& op) {
  if (select_kernel(op, context.target, context.build) == LogprobKernel::cluster) {
    const int64_t each = logits_per_block(op);
    return launch(context, score_in_cluster,
                  {blocks_for(op.logits.rows * kLogprobCluster, 1), 128, each * sizeof(Bf16), kLogprobCluster},
                  op.scores.row<TokenScore>(), op.logits, op.targets.row<int32_t>(), op, op.vocabulary, op.logits.cols,
                  each, 1 / op.temperature, op.cap);
  }
  with_packs(op.logits.dtype, in_packs(op.weights ? op.logits.cols : 8, op.logits), [&]<class T, int N>() {
    launch(context, score_logits<T, N>, {blocks_for(op.logits.rows, 1), kThreads}, op.scores.row<TokenScore>(),
           op.logits, op.targets.row<int32_t>(), op, op.vocabulary, op.logits.cols, 1 / op.temperature, op.cap);
  });
}

void run(const Context& context, const SummarizeShard& shard) {
  const ScoreLogits& op = shard.op;
  with_packs(op.logits.dtype, in_packs(8, op.logits), [&]<class T, int N>() {
    launch(context, summarise_shard<T, N>, {blocks_for(op.logits.rows, 1), kThreads}, op.scores.row<ShardScore>(),
           op.logits, op.targets.row<int32_t>(), shard.first, shard.count(), op.vocabulary, 1 / op.temperature,
           op.label_smoothing > 0);
  });
}

void run(const Context& context, const ScoreShard& op) {
  const ScoreLogits& own = op.shard.op;
  with_packs(own.logits.dtype, in_packs(own.logits.cols, own.logits), [&]<class T, int N>() {
    launch(context, score_shard<T, N>, {blocks_for(own.logits.rows, 1), kThreads}, own.scores.row<TokenScore>(),
           own.logits, own.targets.row<int32_t>(), own, op.summaries.row<ShardScore>(),
           op.summaries.rows / own.logits.rows, op.shard.first, op.shard.count(), own.logits.cols, 1 / own.temperature,
           own.cap);
  });
}

void run(const Context& context, const TopLogits& op) {
  with_packs(op.logits.dtype, in_packs(8, op.logits), [&]<class T, int N>() {
    launch(context, top_logits<T, N>, {blocks_for(op.logits.rows, 1), kThreads}, op.out, op.logits, op.logits.cols,
           op.count());
  });
}

}  // namespace onefit::cuda
