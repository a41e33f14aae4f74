// Distillation's loss and its gradient, by a block for each row.
#include "backends/cuda/logits/logits.cuh"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 1024;

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    score_divergence(TokenScore* scores, Matrix<T> logits, Matrix<T> teacher_logits, const float* weights,
                     int vocabulary, int cols, float inverse, float cap, float beta) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  T* row = logits[blockIdx.x];
  const T* teacher = teacher_logits[blockIdx.x];
  const auto unseen = [](int, const Floats<N>&) {};
  const Softmax own = online_softmax<N>(row, vocabulary, inverse, unseen);
  const Softmax target = online_softmax<N>(teacher, vocabulary, inverse, unseen);
  const auto logprob = [&](float logit, const Softmax& of) { return (logit - of.top) * inverse - of.log_sum; };

  float loss = 0, slopes = 0;
  for (int token = threadIdx.x * N; token < vocabulary; token += kThreads * N) {
    const Floats<N> given = load<N>(row + token), taught = load<N>(teacher + token);
    for (int i = 0; i < N; ++i) {
      const DivergenceTerm term = DivergenceTerm::of(logprob(given[i], own), logprob(taught[i], target), beta);
      loss += token + i < vocabulary ? term.loss : 0;
      slopes += token + i < vocabulary ? term.slope : 0;
    }
  }
  loss = block_reduce(loss);
  slopes = block_reduce(slopes);
  if (threadIdx.x == 0) scores[blockIdx.x] = {-loss, own.entropy, 0};
  if (weights == nullptr) return;

  // From the end, which is the part still in the cache.
  const float weight = weights[blockIdx.x] * inverse;
  for (int token = cols - N - threadIdx.x * N; token >= 0; token -= kThreads * N) {
    Floats<N> values = load<N>(row + token);
    const Floats<N> taught = token < vocabulary ? load<N>(teacher + token) : values;
    for (int i = 0; i < N; ++i) {
      const float student = logprob(values[i], own);
      const float gradient =
          DivergenceTerm::of(student, logprob(taught[i], target), beta).slope - expf(student) * slopes;
      values[i] = token + i < vocabulary ? weight * gradient * soft_cap_slope(values[i], cap) : 0;
    }
    store(row + token, values);
  }
}

}  // namespace

void run(const Context& context, const ScoreDivergence& op) {
  const bool aligned = in_packs(op.logits.cols, op.logits) && in_packs(op.teacher_logits.cols, op.teacher_logits);
  with_packs(op.logits.dtype, aligned, [&]<class T, int N>() {
    launch(context, score_divergence<T, N>, {blocks_for(op.logits.rows, 1), kThreads}, op.scores.row<TokenScore>(),
           op.logits, op.teacher_logits, op.weights.row<float>(), op.vocabulary, op.logits.cols, 1 / op.temperature,
           op.cap, op.beta);
  });
}

}  // namespace onefit::cuda
