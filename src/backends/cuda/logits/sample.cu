// Sampling without a sort: top-k, top-p and min-p are a search for a threshold, and the sample is by Gumbel-max.
#include "backends/cuda/logits/logits.cuh"

namespace onefit::cuda {
namespace {

constexpr int kSearchThreads = 1024;
constexpr int kSampleThreads = 256;

/// The highest logit such that the weights of those from it up reach `wanted`. Each pass settles two bits of it, and a
/// bf16 has no more than its first 16, an fp16 than its first 20.
template <int N, class T, class Weigh>
__device__ float search(const T* row, int cols, float floor, float wanted, const Weigh& weigh) {
  constexpr int kLowBits = std::is_same_v<T, Bf16> ? 16 : std::is_same_v<T, Fp16> ? 12 : 0;
  uint32_t found = 0;
  for (int shift = 30; shift >= kLowBits; shift -= 2) {
    float bounds[3], sums[3] = {};
    for (uint32_t j = 0; j < 3; ++j) bounds[j] = fmaxf(value_of(found | (j + 1) << shift), floor);
    for_logits<N>(row, 0, cols, [&](int, const Floats<N>& logits) {
      if (largest(logits) < bounds[0]) return;
      for (int i = 0; i < N; ++i) {
        const float weight = weigh(logits[i]);
        for (int j = 0; j < 3; ++j) sums[j] += logits[i] >= bounds[j] ? weight : 0;
      }
    });
    uint32_t reached = 0;
    for (const float sum : sums) reached += block_reduce(sum) >= wanted;
    found |= reached << shift;
  }
  return fmaxf(value_of(found), floor);
}

/// The lowest logit that top-k, top-p and min-p all keep.
template <class T, int N>
__global__ void __launch_bounds__(kSearchThreads)
    find_threshold(float* thresholds, Matrix<T> logits, const Sampler* samplers, int cols) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const Sampler sampler = samplers[blockIdx.x];
  if (!sampler.truncates()) return;
  const T* row = logits[blockIdx.x];
  float max_logit = kLowest;
  for_logits<N>(row, 0, cols, [&](int, const Floats<N>& values) { max_logit = fmaxf(max_logit, largest(values)); });
  max_logit = block_reduce(max_logit, Max());
  float bound = sampler.min_p > 0 ? max_logit + sampler.temperature * logf(sampler.min_p) : kLowest;
  if (sampler.top_k > 0 && sampler.top_k < cols)
    bound = search<N>(row, cols, bound, sampler.top_k, [](float) { return 1.F; });
  if (sampler.top_p < 1) {
    const auto mass = [max_logit, scale = kLog2E / sampler.temperature](float x) {
      return fast_exp2((x - max_logit) * scale);
    };
    float total = 0;
    for_logits<N>(row, 0, cols, [&](int, const Floats<N>& values) {
      for (int i = 0; i < N; ++i) total += values[i] >= bound ? mass(values[i]) : 0;
    });
    bound = search<N>(row, cols, bound, sampler.top_p * block_reduce(total), mass);
  }
  thresholds[blockIdx.x] = fminf(bound, max_logit);
}

__device__ __noinline__ float exact_score(Sampler sampler, float logit, int token) {
  return sampler.score(logit, token);
}

/// The token with the highest `Sampler::score`. Scores are compared by fast logarithms, and exactly only if that is
/// close.
class BestToken {
 public:
  __device__ explicit BestToken(const Sampler& sampler)
      : sampler_(sampler), inverse_temperature_(sampler.temperature > 0 ? 1 / sampler.temperature : 0) {}

  /// Of tokens with the same score, the first stays.
  __device__ __forceinline__ void add(float logit, int token) {
    float estimate = logit;
    bool is_close = false;
    if (sampler_.temperature > 0) {
      constexpr float kLn2 = 1 / kLog2E;
      const float unit = random_unit(sampler_.key, token);
      // The exponential variate is at least `unit`, so most tokens are out before their logarithms are taken.
      if (unit > fast_exp2(kLog2E * (logit * inverse_temperature_ - floor_))) return;
      const float exponential = unit < 0x1p-7F ? unit * (1 + unit / 2) : -kLn2 * __log2f(1 - unit);
      estimate = logit * inverse_temperature_ - kLn2 * __log2f(exponential);
      // Several times what the two estimates can be off by. If they are not finite, the exact scores decide.
      is_close = !(fabsf(estimate - estimate_) > 1e-3F + 4e-6F * fabsf(estimate)) && logit > kLowest;
    }
    const bool wins = is_close ? exact_score(sampler_, logit, token) > score() : estimate > estimate_;
    if (wins) estimate_ = estimate, logit_ = logit, token_ = token;
  }

  /// By all lanes that are active: from now on each skips the tokens that are well below the best of them.
  __device__ __forceinline__ void raise_floor() {
#if __CUDA_ARCH__ >= 800
    const float best = value_of(__reduce_max_sync(__activemask(), order_of(estimate_)));
#else
    const float best = estimate_;
#endif
    floor_ = best - (1e-2F + 1e-5F * fabsf(best));
  }

  __device__ float score() const { return exact_score(sampler_, logit_, token_); }
  __device__ int token() const { return token_; }

 private:
  Sampler sampler_;
  float inverse_temperature_;
  float estimate_ = kLowest, logit_ = kLowest, floor_ = kLowest;
  int token_ = 0;
};

/// Several blocks share a row, and the last to finish compares their winners.
template <class T, int N>
__global__ void gumbel_max(int32_t* tokens, Matrix<T> logits, const Sampler* samplers, const float* thresholds,
                           int cols, Ranked* winners, unsigned* counters) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const int row = blockIdx.x, splits = gridDim.y;
  const Sampler sampler = samplers[row];
  const float bound = sampler.truncates() ? thresholds[row] : kLowest;
  const int each = round_up(ceil_div(cols, splits), N), begin = min(cols, int(blockIdx.y) * each);
  BestToken best(sampler);
  bool overflowed = false;
  for_logits<N>(logits[row], begin, min(cols, begin + each), [&](int token, const Floats<N>& values) {
    for (int i = 0; i < N; ++i) {
      overflowed |= !(values[i] < INFINITY);
      if (values[i] >= bound) best.add(values[i], token + i);
    }
    best.raise_floor();
  });
  Ranked winner = block_reduce(overflowed ? ranked(INFINITY, kNoToken) : ranked(best.score(), best.token()), Max());
  if (splits > 1) {
    if (threadIdx.x == 0) winners[row * splits + blockIdx.y] = winner;
    if (!is_last_block(counters + row, splits)) return;
    winner = warp_reduce(threadIdx.x < splits ? __ldcg(winners + row * splits + threadIdx.x) : 0, Max());
  }
  if (threadIdx.x == 0) tokens[row] = token_of(winner);
}

template <class T>
void edit_logits(const Context& context, const EditLogits& op) {
  const Matrix<T> logits(op.logits);
  const LogitEdit* edits = op.edits.row<LogitEdit>();
  for_packs<1>(context, op.edits.col_range(0, 1), [=] __device__(int64_t index, int64_t) {
    T& logit = logits[edits[index].row][edits[index].token];
    logit = edits[index].apply(logit);
  });
}

template <class T>
void mask_logits(const Context& context, const MaskLogits& op) {
  const Matrix<T> logits(op.logits);
  const Matrix<uint32_t> masks(op.masks);
  for_packs<1>(context, op.logits.head(op.masks.rows), [=] __device__(int64_t index, int64_t token) {
    if (!MaskLogits::allows(masks[index], token)) logits[masks[index][0]][token] = static_cast<T>(-INFINITY);
  });
}

}  // namespace

void run(const Context& context, const MaskLogits& op) {
  with_compute_dtype(op.logits.dtype, [&]<class T>() { mask_logits<T>(context, op); });
}

void run(const Context& context, const EditLogits& op) {
  with_compute_dtype(op.logits.dtype, [&]<class T>() { edit_logits<T>(context, op); });
}

void run(const Context& context, const Sample& op) {
  static_assert(kSampleSplits <= kWarp);
  const auto rows = static_cast<unsigned>(op.logits.rows);
  const auto splits =
      static_cast<unsigned>(std::clamp<int64_t>(4 * context.target.processors / rows, 1, kSampleSplits));
  auto* winners = context.scratch<Ranked>();
  auto* thresholds = reinterpret_cast<float*>(winners + rows * kSampleSplits);
  const Sampler* samplers = op.samplers.row<Sampler>();
  with_packs(op.logits.dtype, in_packs(8, op.logits), [&]<class T, int N>() {
    if (op.truncate)
      launch(context, find_threshold<T, N>, {rows, kSearchThreads}, thresholds, op.logits, samplers, op.logits.cols);
    launch(context, gumbel_max<T, N>, {{rows, splits}, kSampleThreads}, op.tokens.row<int32_t>(), op.logits, samplers,
           thresholds, op.logits.cols, winners, context.counters);
  });
}

}  // namespace onefit::cuda
