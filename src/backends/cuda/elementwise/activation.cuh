#pragma once

#include "backends/cuda/device.cuh"

namespace onefit::cuda {

struct Sigmoid {
  __device__ float operator()(float x) const { return sigmoid(x); }
};

/// f(x) * up.
template <Activation kFunction, int N>
__device__ __forceinline__ Floats<N> activated(Floats<N> x, const Floats<N>& up) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] *= gate_of<kFunction>(x[i], Sigmoid{}).factor * up[i];
  return x;
}

/// f(x), for a function with `has_fused_glu`.
__device__ __forceinline__ float activated(float x, Activation function) {
  if (function == Activation::silu) return x * sigmoid(x);
  return x * gate_of<Activation::gelu_tanh>(x, Sigmoid{}).factor;
}

/// Replaces `x` and `up` with their gradients.
template <Activation kFunction, int N>
__device__ __forceinline__ void activation_backward(Floats<N>& x, Floats<N>& up, const Floats<N>& d_out) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Gate gate = gate_of<kFunction>(x[i], Sigmoid{});
    const float d_x = d_out[i] * up[i] * gate.slope;
    up[i] = d_out[i] * x[i] * gate.factor;
    x[i] = d_x;
  }
}

}  // namespace onefit::cuda
