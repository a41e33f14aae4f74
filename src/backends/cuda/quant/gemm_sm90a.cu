// A four-bit linear module for a batch of decoding rows, on Hopper. The weights are wgmma's A operand, in registers.
// The inputs are prepared as its panels, so that one bulk copy brings a step of them into a ring in shared memory.
#include "backends/cuda/quant/stream_k.cuh"
#include "backends/cuda/wgmma.cuh"

namespace onefit::cuda {
namespace {

constexpr int kStages = 4;
constexpr int kAhead =
    2;  // The other stages let the warpgroups drift apart, so that some decode while others multiply.
constexpr int kPanels = kStepK / kPanelCols;
static_assert(kQuantizedPassRows == kPanelCols);

template <class Decoder>
struct Shared {
  Panel stages[kStages][kPanels];
  Decoder decoder;
  Mbarrier full[kStages], empty[kStages];
};

/// By one thread: starts to copy the inputs of the block's `index`-th step, if it has so many.
template <class Decoder>
__device__ __forceinline__ void load_inputs(const FourBitGemm<Decoder>& op, Shared<Decoder>& shared, int index) {
  constexpr int kBytes = sizeof(shared.stages[0]);
  const int step = op.stream_k.first_step(blockIdx.x) + index, stage = index % kStages;
  if (step >= op.stream_k.first_step(blockIdx.x + 1)) return;
  shared.empty[stage].wait(index / kStages - 1);
  shared.full[stage].arrive_expect_tx(kBytes);
  bulk_copy(shared.stages[stage], op.prepared + step % op.stream_k.band_steps * (kBytes / sizeof(Pairs)), kBytes,
            shared.full[stage]);
}

template <class Decoder>
__device__ __forceinline__ void add_lora(const FourBitWeights<Decoder>& weights, Accumulator<kQuantizedPassRows>& acc,
                                         int tile) {
  Floats<4> groups[kPassGroups] = {};
  weights.lora_expand(groups, tile);
#pragma unroll
  for (int i = 0; i < 4 * kPassGroups; ++i) acc[i] += groups[i / 4][i % 4];
}

template <class Decoder>
__global__ void __launch_bounds__(kFourBitThreads, 1) four_bit_wgmma(const __grid_constant__ FourBitGemm<Decoder> op) {
  auto& shared = shared_as<Shared<Decoder>>();
  TileStream<Decoder> stream = op.stream_k.stream(op.weights);
  shared.decoder.template fill<kFourBitThreads>(op.weights.slices[0]);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kFourBitWarps);
  }
  __syncthreads();
  pdl_wait();
  for (int index = 0; index < kAhead && threadIdx.x == 0; ++index) load_inputs(op, shared, index);
  Accumulator<kQuantizedPassRows> acc{};
  for (int index = 0; stream.left() > 0; ++index) {
    if (threadIdx.x == 0) load_inputs(op, shared, index + kAhead);
    __syncwarp();
    const int tile = stream.tile(), k = stream.k(), stage = uniform(index % kStages);
    Pairs a[8];
    stream.step(shared.decoder, [&](int piece, const Pairs& upper, const Pairs& lower) {
      const int half = piece / 4, word = piece % 4;
      a[2 * word] = {upper[0], lower[0], upper[1], lower[1]};
      a[2 * word + 1] = {upper[2], lower[2], upper[3], lower[3]};
      if (word < 3) return;
      if (half == 0) shared.full[stage].wait(index / kStages);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i) wgmma<false>(acc, a[i], shared.stages[stage][2 * half + i / 4].k_major(i % 4), true);
      wgmma_commit();
      wgmma_wait(acc);
    });
    shared.empty[stage].warp_arrives();
    if (k == 0 && op.weights.ranks > 0) add_lora(op.weights, acc, tile);
    if (stream.k() > 0 && stream.left() > 0) continue;
    op.stream_k.write_partial(tile, [&](int i) { return acc[i]; });
    acc = {};
  }
}

template <class Decoder>
void launch_wgmma(const Context& context, const FourBitPass& pass) {
  const FourBitGemm<Decoder> op(context, pass);
  launch(context, four_bit_wgmma<Decoder>, {op.stream_k.blocks, kFourBitThreads, sizeof(Shared<Decoder>)}, op);
}

}  // namespace

void run_sm90a(const Context& context, const FourBitPass& pass) {
  prepare_inputs(context, pass, InputOrder::panels);
  const bool is_int4 = std::holds_alternative<Int4Matrix>(pass.op.quantized[0]);
  (is_int4 ? launch_wgmma<Int4Decoder<Bf16>> : launch_wgmma<Bnb4Decoder<Bf16>>)(context, pass);
  reduce_partials(context, pass);
}

}  // namespace onefit::cuda
