#include "ops/delta_net.h"

#include <limits>

#include "ops/delta_net_workspace.h"
#include "ops/kernel_selection.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool has_valid_state(const GatedDeltaNet& op) {
  const PagedState& state = op.state;
  const int64_t size = size_of(state.pool.dtype), page_bytes = state.pool.cols * size;
  const int64_t end = (state.offset + op.heads.tail_elements()) * size +
                      round_up(op.heads.state_floats() * kFloat, kDeltaStateAlignment);
  return state.pool.dtype == op.in.dtype && state.pool.contiguous() && page_bytes % kDeltaStateAlignment == 0 &&
         state.offset * size % kDeltaStateAlignment == 0 && end <= state.read.cols * page_bytes &&
         end <= std::numeric_limits<uint32_t>::max() && indexes(op.positions, op.in.rows) && !op.sequences.parents &&
         is_dense(state.read, DType::i32, op.segments(), state.write.cols) &&
         is_dense(state.write, DType::i32, op.segments(), state.read.cols);
}

bool has_valid_segments(const GatedDeltaNet& op) {
  const auto& [starts, parents, limits] = op.sequences;
  return op.in.rows <= limits.rows && op.segments() <= limits.sequences &&
         (starts ? indexes(starts, op.segments() + 1) : bool{op.state.pool}) &&
         (!parents || indexes(parents, op.segments())) && (!op.state.pool || has_valid_state(op));
}

int64_t workspace_of(const GatedDeltaNet& op, const Target& target, bool backward) {
  switch (select_kernel(op, target)) {
    case DeltaNetKernel::generic:
      return GenericDeltaWorkspace(op, target, backward).bytes;
    case DeltaNetKernel::chunked:
      return ChunkedDeltaWorkspace(op, backward).bytes;
    case DeltaNetKernel::step:
      break;
  }
  return kNoWorkspace;
}

/// The fast kernels read projected rows four numbers at a time.
bool in_quads(const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data) % 8 == 0 && t.stride % 4 == 0; }

}  // namespace

OpInfo op_info(const GatedDeltaNet& op, const Target& target) {
  const DeltaHeads& heads = op.heads;
  const auto& [filter, a_log, dt_bias, norm] = op.weights;
  const DType dtype = op.in.dtype;
  const bool is_generic = select_kernel(op, target) == DeltaNetKernel::generic;
  const bool valid = heads.value % heads.key == 0 && op.in.cols == heads.projected_cols() &&
                     is(op.out, dtype, op.in.rows, heads.value_cols()) && alike(op.readout, op.out) &&
                     is_dense(filter, dtype, heads.channels(), heads.taps) && is(a_log, DType::f32, 1, heads.value) &&
                     alike(dt_bias, a_log) && is(norm, dtype, 1, heads.value_dim) && has_valid_segments(op) &&
                     (is_generic || (in_quads(op.in) && in_packs(8, op.out, op.readout)));
  const int64_t states = op.state.pool ? 2 * op.segments() * heads.state_floats() * kFloat : 0;
  return {valid, workspace_of(op, target, false), {4 * op.in.bytes() + states}};
}

OpInfo op_info(const GatedDeltaNetBackward& op, const Target& target) {
  const GatedDeltaNet& forward = op.forward;
  const auto fits = [](const Tensor& grad, const Tensor& value) {
    return !grad || is_dense(grad, DType::f32, value.rows, value.cols);
  };
  const DeltaNetWeights &grads = op.d_weights, &weights = forward.weights;
  const bool is_generic = select_kernel(forward, target) == DeltaNetKernel::generic;
  const bool valid = op_info(forward, target).valid && !forward.state.pool && alike(op.d_out, forward.out) &&
                     alike(op.d_in, forward.in) && op.d_in.data != forward.in.data &&
                     op.d_out.data != forward.readout.data && fits(grads.filter, weights.filter) &&
                     fits(grads.a_log, weights.a_log) && fits(grads.dt_bias, weights.dt_bias) &&
                     fits(grads.norm, weights.norm) && (is_generic || (in_quads(op.d_in) && in_packs(8, op.d_out)));
  return {valid, workspace_of(forward, target, true), {12 * forward.in.bytes()}};
}

}  // namespace onefit
