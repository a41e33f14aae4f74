#include "backends/cuda/recurrent/delta_net.h"

#include "ops/delta_net_workspace.h"

namespace onefit::cuda {
namespace {

Tensor qkv_in_workspace(const Context& context, const GatedDeltaNet& op, bool backward) {
  // Unit vectors and what is made of them need no range, and fp16 has three more bits than bf16. Gradients do need it.
  const DType dtype = backward ? op.in.dtype : DType::f16;
  const int64_t channels = op.heads.channels();
  return {context.workspace.data() + ChunkedDeltaWorkspace(op, backward).qkv, dtype, op.in.rows, channels, channels};
}

}  // namespace

void run(const Context& context, const GatedDeltaNet& op) {
  const DeltaNetKernel kernel = select_kernel(op, context.target);
  if (kernel == DeltaNetKernel::generic) return run_generic_delta_net(context, {.forward = op});
  if (kernel == DeltaNetKernel::step) return run_delta_net_step(context, op);
  const Tensor qkv = qkv_in_workspace(context, op, false);
  convolve_qkv(context, op, qkv);
  chunked_delta_rule(context, op, qkv);
  gate_readout(context, op);
}

void run(const Context& context, const GatedDeltaNetBackward& op) {
  if (select_kernel(op.forward, context.target) == DeltaNetKernel::generic) return run_generic_delta_net(context, op);
  const Tensor qkv = qkv_in_workspace(context, op.forward, true);
  gate_readout_backward(context, op);
  convolve_qkv(context, op.forward, qkv);
  chunked_delta_rule_backward(context, op, qkv);
  convolve_qkv_backward(context, op, qkv);
}

}  // namespace onefit::cuda
