// The main loop of flash attention's forward pass, for every card: K loads during the GEMM with V, and V during that
// with K.
#pragma once

#include "backends/cuda/attention/scores.cuh"
#include "ops/attention_tiles.h"

namespace onefit::cuda {

constexpr int64_t kSharedLimit = shared_memory_limit(kCapability);

/// Calls `body.operator()<T, kDim>()` with the dtype and the padded head size.
template <class Body>
void with_padded_head(DType dtype, const Heads& heads, const Body& body) {
  with_16_bits(dtype, [&]<class T>() {
    const int dim = padded_head_dim(heads.dim);
    if (dim == 64) return body.template operator()<T, 64>();
    if (dim == 96) return body.template operator()<T, 96>();
    if (dim == 128) return body.template operator()<T, 128>();
    if (dim == 256) return body.template operator()<T, 256>();
    body.template operator()<T, 512>();
  });
}

/// One warp's share of a tile of queries. With a head wider than `warp_dim`, several warps compute the same scores.
template <class T, int kDim, ForwardTiles kTiles>
struct FlashWarp {
  static constexpr int kThreads = kTiles.warps(kDim) * kWarp;
  static constexpr int kKeys = kTiles.keys, kStrips = kTiles.warp_queries / 16;
  static constexpr int kAcross = kDim / kTiles.warp_dim;

  using Keys = Tile<kKeys, kDim>;
  struct Shared {
    Tile<kTiles.queries, kDim> q;
    Keys k, v;
  };
  static_assert(sizeof(Shared) == kTiles.shared_bytes(kDim));

  const int first_query = threadIdx.x / kWarp / kAcross * kTiles.warp_queries;
  const int first_col = threadIdx.x / kWarp % kAcross * kTiles.warp_dim;
  WarpTile<kTiles.warp_queries, kTiles.warp_dim> out;
  OnlineSoftmax softmax[kStrips];

  /// The queries may still be loading. `fill(tile, index, is_values)` starts to load a tile of keys or values, and
  /// `hide(strip, index, query)` masks the scores of the 16 queries from that one on.
  template <class Fill, class Hide>
  __device__ __forceinline__ void attend(Shared& shared, int tiles, const ScoreScale& scale, const Fill& fill,
                                         const Hide& hide) {
    fill(shared.k, 0, false);
#pragma unroll 1
    for (int index = 0; index < tiles; ++index) {
      wait_for_copies();
      __syncthreads();
      fill(shared.v, index, true);
      WarpTile<kTiles.warp_queries, kKeys> scores;
      scores.template add_gemm<T, kDim>(
          [&](int m, int k) { return shared.q.template load_a<Major::k>(first_query + m, k); },
          [&](int n, int k) { return shared.k.template load_b<Major::k>(n, k); });

      wait_for_copies();
      __syncthreads();
      if (index + 1 < tiles) fill(shared.k, index + 1, false);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        scale.cap(scores.at[strip]);
        hide(scores.at[strip], index, first_query + 16 * strip);
        softmax[strip].update(scores.at[strip], out.at[strip], scale.exponent);
      }
      out.template add_gemm<T, kKeys>(
          [&](int m, int k) { return scores.template as_a<T>(m, k); },
          [&](int n, int k) { return shared.v.template load_b<Major::mn>(first_col + n, k); });
    }
  }
};

}  // namespace onefit::cuda
