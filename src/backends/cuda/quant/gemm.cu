// A four-bit linear module for a batch of decoding rows, on every card. All warps of a block read the same inputs, so
// the L1 cache serves most of them, and no warp waits for another. Past the last row it reads what happens to be there,
// on which no result depends.
#include "backends/cuda/quant/stream_k.cuh"

namespace onefit::cuda {
namespace {

template <class Decoder>
__global__ void __launch_bounds__(kFourBitThreads, 1) four_bit_gemm(const __grid_constant__ FourBitGemm<Decoder> op) {
  using T = typename Decoder::Element;
  if (!kIsCompiled<T>) return;
  __shared__ Decoder decoder;
  TileStream<Decoder> stream = op.stream_k.stream(op.weights);
  decoder.template fill<kFourBitThreads>(op.weights.slices[0]);
  __syncthreads();
  pdl_wait();
  const int rows = op.stream_k.rows;
  Floats<4> acc[kPassGroups] = {};
  while (stream.left() > 0) {
    const int tile = stream.tile(), k = stream.k();
    const Pairs* inputs = op.prepared + fragment_index(0, k, rows) + threadIdx.x % kWarp;
    stream.step(decoder, [&](int piece, const Pairs& upper, const Pairs& lower) {
      const auto multiply = [&](int first_group) {
        Pairs x[kPassGroups / 2];
#pragma unroll
        for (int i = 0; i < kPassGroups / 2; ++i) x[i] = inputs[((first_group + i) * kPieces + piece) * kWarp];
#pragma unroll
        for (int i = 0; i < kPassGroups / 2; ++i) mma<T>(acc[first_group + i], upper, lower, x[i]);
      };
      multiply(0);
      if (rows > kQuantizedPassRows / 2) multiply(kPassGroups / 2);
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
    launch(context, four_bit_gemm<Decoder>, {op.stream_k.blocks, kFourBitThreads}, op);
  });
  reduce_partials(context, pass);
}

}  // namespace onefit::cuda
