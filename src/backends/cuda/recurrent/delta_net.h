// The kernels of Gated DeltaNet. `select_kernel` says which an op takes.
#pragma once

#include "backends/cuda/kernels.h"

namespace onefit::cuda {

/// With no `d_in` it is the forward pass.
void run_generic_delta_net(const Context& context, const GatedDeltaNetBackward& op);

void run_delta_net_step(const Context& context, const GatedDeltaNet& op);

// The stages of the chunked kernel. `qkv` is [rows, channels], after the convolution, SiLU and the L2 norms.

/// Also keeps the paged state's tail.
void convolve_qkv(const Context& context, const GatedDeltaNet& op, const Tensor& qkv);
void convolve_qkv_backward(const Context& context, const GatedDeltaNetBackward& op, const Tensor& d_qkv);

/// From `qkv` to the readout, both in fp16.
void chunked_delta_rule(const Context& context, const GatedDeltaNet& op, const Tensor& qkv);

/// Given the readout's gradient in `d_out`, makes `qkv` its own gradient, and gives those of a and b.
void chunked_delta_rule_backward(const Context& context, const GatedDeltaNetBackward& op, const Tensor& qkv);

/// From the readout to the output. The backward pass gives z its gradient, and makes `d_out` the readout's.
void gate_readout(const Context& context, const GatedDeltaNet& op);
void gate_readout_backward(const Context& context, const GatedDeltaNetBackward& op);

}  // namespace onefit::cuda
