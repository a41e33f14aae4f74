// The experts' activation and its backward pass, where no GEMM has them as its epilogue.
#include "backends/cuda/moe/glu.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 4;

template <class T, int N>
void forward(const Context& context, const Permutation& order, const GroupedGlu& op) {
  const Matrix<T> hidden = op.hidden, gate_up = op.gate_up;
  const GluFormula glu = op.formula;
  for_packs<N>(context, op.hidden, [=] __device__(int64_t row, int col) {
    if (!order.is_used(row)) return;
    const T* own = gate_up[row] + glu.gate_col(col);
    const float weight = order.weight(row);
    T* to = hidden[row] + col;
    if constexpr (N == 1) {
      *to = weight * glu.value(*own, gate_up[row][glu.up_col(col)], Sigmoid{});
    } else {
      store_pairs(to, GluRuns{load_pairs(own), load_pairs(own + GluRuns::distance(glu))}.activate<T>(glu, weight));
    }
  });
}

/// A warp for each row.
template <class T, int N>
__global__ void glu_backward(Permutation order, Matrix<T> hidden, Matrix<T> gate_up, Matrix<T> d_hidden, GluFormula glu,
                             float* d_weights) {
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarp;
  pdl_wait();
  if (!order.is_used(row)) return;
  const float weight = order.weight(row);
  float sum = 0;
  for (int col = threadIdx.x % kWarp * N; col < glu.width; col += kWarp * N) {
    T* own = gate_up[row] + glu.gate_col(col);
    if constexpr (N == 1) {
      T* other = gate_up[row] + glu.up_col(col);
      float gate = *own, up = *other;
      const float d_value = d_hidden[row][col], value = glu.backward(gate, up, weight * d_value, Sigmoid{});
      sum += value * d_value;
      *own = gate, *other = up;
      if (hidden) hidden[row][col] = weight * value;
    } else {
      T* other = own + GluRuns::distance(glu);
      GluRuns runs{load_pairs(own), load_pairs(other)};
      Pairs values = load_pairs(d_hidden[row] + col);
      sum += runs.backward<T>(glu, weight, values);
      store_pairs(own, runs.first), store_pairs(other, runs.second);
      if (hidden) store_pairs(hidden[row] + col, values);
    }
  }
  sum = warp_reduce(sum);
  if (threadIdx.x % kWarp == 0) d_weights[order.pairs[row]] += sum;
}

}  // namespace

void run_glu(const Context& context, const Permutation& order, const GroupedGlu& op) {
  with_packs(op.hidden.dtype, in_packs(op.hidden.cols, op.gate_up),
             [&]<class T, int N>() { forward<T, N>(context, order, op); });
}

void run_glu(const Context& context, const Permutation& order, const GroupedGluBackward& op, const Tensor& d_hidden) {
  const GroupedGlu& glu = op.forward;
  with_packs(d_hidden.dtype, in_packs(d_hidden.cols, glu.gate_up), [&]<class T, int N>() {
    launch(context, glu_backward<T, N>, {blocks_for(order.count, kWarps), kWarps * kWarp}, order, glu.hidden,
           glu.gate_up, d_hidden, glu.formula, op.d_weights);
  });
}

}  // namespace onefit::cuda
