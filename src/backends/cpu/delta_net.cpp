#include "backends/cpu/kernels.h"
#include "backends/cpu/vector.h"
#include "ops/delta_net_formulas.h"

namespace onefit::cpu {
namespace {

/// One thread has all the columns of a key head, so its sums have a fixed order.
struct SimdLanes {
  template <class Body>
  ONEFIT_SHARED static void each(int count, const Body& body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Term>
  ONEFIT_SHARED static float sum(int count, const Term& term) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < count; ++i) total += term(i);
    return total;
  }

  ONEFIT_SHARED static bool is_first() { return true; }
  ONEFIT_SHARED static void add(float* to, float value) { *to += value; }
};

using DeltaFormulas = DeltaNetFormulas<float, SimdLanes>;

VECTORISED void recur_columns(const DeltaFormulas& formulas, int segment, int first, int count, int thread) {
  for (int col = first; col < first + count; ++col) formulas.recur(segment, col, thread);
}

}  // namespace

void run(const Context& context, const GatedDeltaNetBackward& op) {
  const DeltaHeads& heads = op.forward.heads;
  const GenericDeltaWorkspace layout(op.forward, {.processors = context.pool.size()}, bool{op.d_in});
  const DeltaFormulas formulas(op, layout, context.workspace.data());
  const auto run_stage = [&](DeltaStage stage, int64_t outer, int64_t inner) {
    context.pool.split(outer * inner, heads.key_dim, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) formulas.run(stage, i / inner, i % inner);
    });
  };
  formulas.for_stages(run_stage, [&] {
    const int cols = heads.group() * heads.value_dim;
    context.pool.run(op.forward.segments() * heads.key, [&](int64_t task, int thread) {
      recur_columns(formulas, task / heads.key, task % heads.key * cols, cols, thread);
    });
  });
}

void run(const Context& context, const GatedDeltaNet& op) { run(context, GatedDeltaNetBackward{.forward = op}); }

}  // namespace onefit::cpu
