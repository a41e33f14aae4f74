// A four-bit linear module for a batch of decoding rows, on every card. A block pipelines its steps' inputs through
// shared memory. Past the last row it reads what happens to be there, on which no result depends.
#include "backends/cuda/quant/stream_k.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

using Stage = Pack<Pairs, kPassGroups * kPieces * kWarp>;

/// Compute capability 7.5 has room for one.
constexpr int stages_for(int capability) { return capability < 80 ? 1 : 2; }

template <class Decoder>
__global__ void __launch_bounds__(kFourBitThreads, 1) four_bit_gemm(const __grid_constant__ FourBitGemm<Decoder> op) {
  using T = typename Decoder::Element;
  constexpr int kStages = stages_for(kCapability);
  if (!kIsCompiled<T>) return;
  __shared__ Decoder decoder;
  extern __shared__ Pairs memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  const int groups = (op.stream_k.rows + kGroup - 1) / kGroup;
  const auto load_inputs = [&](Stage& stage, int k) {
    const Pairs* from = op.prepared + step_index(k < op.weights.size_k ? k : 0, groups);
    for (int at = threadIdx.x; at < groups * kPieces * kWarp; at += kFourBitThreads) copy_async(stage[at], from + at);
  };
  TileStream<Decoder> stream = op.stream_k.stream(op.weights);
  decoder.template fill<kFourBitThreads>(op.weights.slices[0]);
  pdl_wait();
  if (kStages > 1) load_inputs(stages[0], stream.k());
  Floats<4> acc[kPassGroups] = {};
  for (int stage = 0; stream.left() > 0; stage = (stage + 1) % kStages) {
    const int tile = stream.tile(), k = stream.k();
    if (kStages == 1) {
      __syncthreads();
      load_inputs(stages[0], k);
    }
    wait_for_copies();
    __syncthreads();
    if (kStages > 1 && stream.left() > 1) load_inputs(stages[(stage + 1) % kStages], k + kStepK);
    const Pairs* inputs = &stages[stage][threadIdx.x % kWarp];
    stream.step(decoder, [&](int piece, const Pairs& upper, const Pairs& lower) {
      const auto multiply = [&](int first_group) {
#pragma unroll
        for (int group = first_group; group < first_group + kPassGroups / 2; ++group)
          mma<T>(acc[group], upper, lower, Pairs(inputs[(group * kPieces + piece) * kWarp]));
      };
      multiply(0);
      if (groups > kPassGroups / 2) multiply(kPassGroups / 2);
    });
    if (k == 0) op.weights.lora_expand(acc, tile);
    if (stream.k() > 0 && stream.left() > 0) continue;
    op.stream_k.write_partial(tile, [&](int i) { return acc[i / 4][i % 4]; });
#pragma unroll
    for (Floats<4>& group : acc) group = {};
  }
}

/// Of four neighbours among the rows of all tiles.
__device__ __forceinline__ Floats<4> total(const StreamK& stream_k, int row, int position) {
  const int band = position / kBand, last = stream_k.owner((band + 1) * stream_k.band_steps - 1);
  Floats<4> sum{};
#pragma unroll 8
  for (int block = stream_k.owner(band * stream_k.band_steps); block <= last; ++block) {
    const Floats<4> values = load<4>(stream_k.partial(block, band, row) + position % kBand);
    for (int i = 0; i < 4; ++i) sum[i] += values[i];
  }
  return sum;
}

template <class T>
void reduce(const Context& context, const FourBitPass& pass) {
  const FourBitOutputs<T> op(pass.op);
  const StreamK stream_k(context, pass);
  for_packs<4>(context, pass.op.out, [op, stream_k] __device__(int row, int col) {
    const auto add = [](Floats<4>& sum, const Floats<4>& more) {
      for (int i = 0; i < 4; ++i) sum[i] += more[i];
    };
    const int position = op.gated ? col / 8 * kTile + col % 8 : col;
    Floats<4> value = op.addend ? load<4>(op.addend[row] + col) : Floats<4>{};
    if (op.bias != nullptr) add(value, load<4>(op.bias + col));
    add(value, total(stream_k, row, position));
    if (op.gated) {
      Floats<4> up = total(stream_k, row, position + 8);
      if (op.bias != nullptr) add(up, load<4>(op.bias + op.cols + col));
      for (int i = 0; i < 4; ++i) value[i] = activated(value[i], op.function) * up[i];
    }
    store(op.out[row] + col, value);
  });
}

}  // namespace

void reduce_partials(const Context& context, const FourBitPass& pass) {
  with_16_bits(pass.op.in.dtype, [&]<class T>() { reduce<T>(context, pass); });
}

void run_gemm(const Context& context, const FourBitPass& pass) {
  prepare_inputs(context, pass, InputOrder::fragments);
  with_decoder(pass.op, [&]<class Decoder>() {
    const FourBitGemm<Decoder> op(context, pass);
    const size_t bytes = stages_for(context.build.capability) * sizeof(Stage);
    launch(context, four_bit_gemm<Decoder>, {op.stream_k.blocks, kFourBitThreads, bytes}, op);
  });
  reduce_partials(context, pass);
}

}  // namespace onefit::cuda
