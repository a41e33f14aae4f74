// How the four-bit GEMMs for a batch of decoding rows share out their work.
//
// The matrix is cut into bands, of a tile for each warp, and each band into steps of K. One block an SM takes an even
// share of all the steps (stream-K). A second kernel adds up the blocks' partials, in a fixed order.
#pragma once

#include "backends/cuda/quant/tile_stream.cuh"

namespace onefit::cuda {

constexpr int kBand = kQuantizedBand;
constexpr int kPassGroups = kQuantizedPassRows / kGroup;
static_assert(kBand == kFourBitWarps * kTile);

/// Which block takes which steps, counted through all bands, and where the partials go.
struct StreamK {
  int band_steps, steps, blocks, rows;
  float* partials;

  /// Of the grids that end as early, it takes the smallest, which has the fewest partials.
  StreamK(const Context& context, const FourBitPass& pass)
      : band_steps(narrow(ceil_div(pass.op.in.cols, kStepK))),
        steps(band_steps * narrow(ceil_div(pass.op.weight.rows, kBand))),
        blocks(narrow(ceil_div(steps, ceil_div(steps, context.target.processors)))),
        rows(narrow(pass.op.in.rows)),
        partials(pass.partials) {}

  __device__ int first_step(int block) const { return block * steps / blocks; }
  __device__ int owner(int step) const { return ((step + 1) * blocks - 1) / steps; }

  /// Each next partial has a later block or a later band, so the sum of the two indexes it.
  __device__ float* partial(int block, int band, int row) const {
    return partials + ((block + band) * rows + row) * kBand;
  }

  /// This warp's tiles of the block's steps.
  template <class Decoder>
  __device__ __forceinline__ TileStream<Decoder> stream(const FourBitWeights<Decoder>& weights) const {
    return {weights, static_cast<int>(threadIdx.x / kWarp), kFourBitWarps, first_step(blockIdx.x),
            first_step(blockIdx.x + 1)};
  }

  /// `value(i)` is number i of the lane's accumulators for that tile, four for each group of input rows.
  template <class Value>
  __device__ __forceinline__ void write_partial(int tile, const Value& value) const {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    float* to = partial(blockIdx.x, tile / kFourBitWarps, 2 * t) + tile % kFourBitWarps * kTile + g;
#pragma unroll
    for (int i = 0; i < 4 * kPassGroups; ++i) {
      const int row = i / 4 * kGroup + i % 2;
      if (row + 2 * t < rows) to[row * kBand + i % 4 / 2 * 8] = value(i);
    }
  }
};

template <class Decoder>
struct FourBitGemm {
  FourBitWeights<Decoder> weights;
  StreamK stream_k;
  const Pairs* prepared;

  FourBitGemm(const Context& context, const FourBitPass& pass)
      : weights(pass), stream_k(context, pass), prepared(reinterpret_cast<const Pairs*>(pass.prepared)) {}
};

/// The second kernel, with the bias, the residual and the activation.
void reduce_partials(const Context& context, const FourBitPass& pass);

}  // namespace onefit::cuda
