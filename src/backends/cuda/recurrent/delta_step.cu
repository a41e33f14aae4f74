// A decoding step of Gated DeltaNet in one launch. A block has one value head of one row, with its state in registers,
// so the state crosses the memory bus once each way. It then takes the row's drafts in turn, and writes each one's
// state.
#include "backends/cuda/recurrent/delta_net.cuh"

namespace onefit::cuda::delta {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // that share a row of the state
constexpr int kRowsAtOnce = kThreads / kRowLanes;
constexpr int kRows = kDim / kRowsAtOnce, kQuads = kDim / 4 / kRowLanes;  // of a thread

struct Token {
  Quad qkv[3][kWarp];
  Quad z[kWarp], readout[kWarp];
  float decay, beta;
};

__device__ __forceinline__ float dot(const Quad& a, const Quad& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

/// The first of a lane's channels of q, k or v.
__device__ __forceinline__ int channel_of(const DeltaHeads& heads, int head, int part) {
  const int key_head = head / heads.group();
  return 4 * lane() + (part == 0 ? heads.q_col(key_head) : part == 1 ? heads.k_col(key_head) : heads.v_col(head));
}

/// This thread's first quad of row `i` of its part of the state.
__device__ __forceinline__ float4* state_row(const DeltaStatePages& pages, const Segment& segment, int head, int i,
                                             bool written) {
  float* first = pages.matrix(segment, written, head * kDim + threadIdx.x / kRowLanes + i * kRowsAtOnce, 0);
  return reinterpret_cast<float4*>(first) + threadIdx.x % kRowLanes;
}

/// By the whole block. All but the projected row is fetched before the PDL wait.
template <class T>
__device__ __forceinline__ void read_token(Token& token, const DeltaNetInputs<T>& inputs, const Segment& segment,
                                           int head) {
  const int row = segment.begin;
  if (warp() < 3) {
    const int channel = channel_of(inputs.heads, head, warp());
    Convolution convolution;
    convolution.load_taps(inputs, channel);
    convolution.seek(inputs, segment, 0, channel);
    pdl_wait();
    token.qkv[warp()][lane()] = activate(convolution.next(load<4>(inputs.at(row, channel))), warp() < 2);
  } else {
    const DeltaDecay decay = inputs.decay(head);
    pdl_wait();
    if (warp() == 3) token.z[lane()] = load<4>(inputs.at(row, inputs.heads.z_col(head) + 4 * lane()));
    if (threadIdx.x == kThreads - 1) {
      const DeltaGates gates = inputs.gates(row, head, decay);
      token.decay = expf(gates.log_decay);
      token.beta = gates.beta;
    }
  }
  __syncthreads();
}

/// By the whole block: the delta rule, which leaves the readout in `token`.
__device__ __forceinline__ void update_state(Quad (&state)[kRows][kQuads], Token& token, const DeltaStatePages& pages,
                                             const Segment& segment, int head, bool is_written) {
  const int first_row = threadIdx.x / kRowLanes, first_quad = threadIdx.x % kRowLanes;
  const Quad *q = token.qkv[0] + first_quad, *k = token.qkv[1] + first_quad;
  const float decay = token.decay;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int col = first_row + i * kRowsAtOnce;  // of the values
    float recalled = 0, readout = 0;
#pragma unroll
    for (int j = 0; j < kQuads; ++j) recalled += dot(state[i][j], k[j * kRowLanes]);
    const float update = token.beta * (token.qkv[2][col / 4][col % 4] - decay * warp_reduce<kRowLanes>(recalled));
    float4* to = is_written ? state_row(pages, segment, head, i, true) : nullptr;
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const Quad key = k[j * kRowLanes];
#pragma unroll
      for (int e = 0; e < 4; ++e) state[i][j][e] = decay * state[i][j][e] + update * key[e];
      if (is_written) __stcs(to + j * kRowLanes, same_bits<float4>(state[i][j]));
      readout += dot(state[i][j], q[j * kRowLanes]);
    }
    readout = warp_reduce<kRowLanes>(readout);
    if (first_quad == 0) token.readout[col / 4][col % 4] = readout;
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    delta_step(Matrix<T> out, const __grid_constant__ DeltaNetInputs<T> inputs) {
  if constexpr (kIsCompiled<T>) {
    __shared__ Token token;
    const DeltaHeads& heads = inputs.heads;
    const DeltaStatePages& pages = inputs.state;
    const int first = blockIdx.x / heads.value, head = blockIdx.x % heads.value;
    const Segment own{first, first, 1};
    if (pages.is_draft(own)) return pdl_wait();

    // The state is fetched while the projection's GEMM still runs. It and the weights were written before this step's
    // page tables were uploaded, and no launch overlaps an upload.
    const bool is_read = pages.is_read(own);
    Quad state[kRows][kQuads];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float4* from = is_read ? state_row(pages, own, head, i, false) : nullptr;
#pragma unroll
      for (int j = 0; j < kQuads; ++j) state[i][j] = is_read ? same_bits<Quad>(__ldcs(from + j * kRowLanes)) : Quad{};
    }
    const Pack<T, 4> gain = load_raw<4>(inputs.norm + 4 * lane());
    int end = first + 1;
    while (end < inputs.rows && pages.is_draft({end, end, 1})) ++end;
#pragma unroll 1
    for (int row = first; row < end; ++row) {
      const Segment segment{row, row, 1};
      const bool is_written = pages.is_written(segment);
      read_token(token, inputs, segment, head);
      update_state(state, token, pages, segment, head, is_written);
      if (const int part = warp(); part == 3) {
        store_quad(out[row] + head * kDim + 4 * lane(),
                   gated_norm(token.readout[lane()], token.z[lane()], widen(gain), inputs.norm_epsilon));
      } else if (part == 2 || (part < 2 && head % heads.group() == 0)) {
        inputs.template keep_tail<Pack<T, 4>>(segment, channel_of(heads, head, part));
      }
    }
  }
}

}  // namespace
}  // namespace onefit::cuda::delta

namespace onefit::cuda {

void run_delta_net_step(const Context& context, const GatedDeltaNet& op) {
  const unsigned blocks = op.in.rows * op.heads.value;
  with_16_bits(op.in.dtype, [&]<class T>() {
    launch(context, delta::delta_step<T>, {blocks, delta::kThreads}, op.out, DeltaNetInputs<T>(op));
  });
}

}  // namespace onefit::cuda
