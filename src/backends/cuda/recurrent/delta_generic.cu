// Gated DeltaNet by the formulas that the CPU runs, with a warp for each row of a state.
#include "backends/cuda/device.cuh"
#include "backends/cuda/recurrent/delta_net.h"
#include "ops/delta_net_formulas.h"

namespace onefit::cuda {
namespace {

struct WarpLanes {
  template <class Body>
  __device__ static void each(int count, const Body& body) {
#pragma unroll 1
    for (int i = threadIdx.x % kWarp; i < count; i += kWarp) body(i);
  }

  template <class Term>
  __device__ static float sum(int count, const Term& term) {
    float total = 0;
    each(count, [&](int i) { total += term(i); });
    return warp_reduce(total);
  }

  __device__ static bool is_first() { return threadIdx.x % kWarp == 0; }
  __device__ static void add(float* to, float value) { atomicAdd(to, value); }
};

template <class T>
using Formulas = DeltaNetFormulas<T, WarpLanes>;

constexpr int kWarps = GenericDeltaWorkspace::kWarpsPerSm;

template <class T>
__global__ void delta_stage(const __grid_constant__ Formulas<T> formulas, DeltaStage stage, int64_t items, int inner) {
  const int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  pdl_wait();
  if (item < items) formulas.run(stage, item / inner, item % inner);
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    delta_recurrence(const __grid_constant__ Formulas<T> formulas, int64_t tasks, int value_cols) {
  const int worker = blockIdx.x * kWarps + threadIdx.x / kWarp;
  pdl_wait();
  for (int64_t task = worker; task < tasks; task += gridDim.x * kWarps)
    formulas.recur(task / value_cols, task % value_cols, worker);
}

}  // namespace

void run_generic_delta_net(const Context& context, const GatedDeltaNetBackward& op) {
  const GenericDeltaWorkspace layout(op.forward, context.target, bool{op.d_in});
  const int value_cols = op.forward.heads.value_cols();
  const int64_t tasks = op.forward.segments() * value_cols;
  with_compute_dtype(op.forward.in.dtype, [&]<class T>() {
    const Formulas<T> formulas(op, layout, context.workspace.data());
    const auto run_stage = [&](DeltaStage stage, int64_t outer, int inner) {
      launch(context, delta_stage<T>, {blocks_for(outer * inner, 128), 128}, formulas, stage, outer * inner, inner);
    };
    formulas.for_stages(run_stage, [&] {
      const unsigned blocks = blocks_for(std::min(tasks, layout.workers), kWarps);
      launch(context, delta_recurrence<T>, {blocks, kWarps * kWarp}, formulas, tasks, value_cols);
    });
  });
}

}  // namespace onefit::cuda
