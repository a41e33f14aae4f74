// RoPE, and writing the KV cache.
#include "backends/cuda/attention/rope.cuh"

namespace onefit::cuda {
namespace {

/// A block a row, so that its angles are computed once for all heads.
template <class T, int N>
__global__ void apply_rope(Matrix<T> out, Matrix<T> q, Matrix<T> k, Matrix<T> v, Matrix<T> cache, const int32_t* slots,
                           Heads heads, Rotation rotation) {
  __shared__ alignas(16) float cosines[kMaxHeadDim / 2], sines[kMaxHeadDim / 2];
  pdl_wait();
  const int64_t row = blockIdx.x;
  for (int pair = threadIdx.x; pair < rotation.pairs; pair += blockDim.x) {
    const Angle angle = rotation.angle(rotation.radians<1>(row, pair)[0]);
    cosines[pair] = angle.cosine, sines[pair] = angle.sine;
  }
  __syncthreads();

  const int slot = cache ? slots[row] : -1;
  const int rotated = heads.query + heads.kv;
  const bool moves_values = slot >= 0 || v[row] != out[row] + rotated * heads.dim;
  const int per_head = Rotation::pack_pairs<N>(heads.dim);
  for (int item = threadIdx.x; item < (rotated + (moves_values ? heads.kv : 0)) * per_head; item += blockDim.x) {
    const int head = item / per_head;
    const T* in = head < heads.query ? q[row] + head * heads.dim
                  : head < rotated   ? k[row] + (head - heads.query) * heads.dim
                                     : v[row] + (head - rotated) * heads.dim;
    const PackPair at = rotation.pack_pair<N>(item % per_head, heads.dim);
    Floats<N> x = load<N>(in + at.first), y = load<N>(in + at.second);
    if (head < rotated && at.rotates) {
      const Floats<N> cosine = load<N>(cosines + at.first), sine = load<N>(sines + at.first);
      for (int i = 0; i < N; ++i) Angle{cosine[i], sine[i]}.rotate(x[i], y[i]);
    }
    const auto put = [&](T* to) {
      store(to + at.first, x);
      store(to + at.second, y);
    };
    put(out[row] + head * heads.dim);
    if (slot >= 0 && head >= heads.query) put(cache[slot / kPageTokens] + heads.page_offset(head - heads.query, slot));
  }
}

}  // namespace

void run(const Context& context, const Rope& op) {
  if (op.cache && op.cache.dtype == DType::e4m3) return run(context, NormRope{op});
  const bool aligned = rotates_packs(op) && in_packs(op.heads.dim / 2, op.out, op.q, op.k, op.v, op.cache);
  const auto launcher = [&]<class T, int N>() {
    const auto threads = static_cast<unsigned>(std::min<int64_t>(round_up(op.out.cols / (2 * N), kWarp), 256));
    launch(context, apply_rope<T, N>, {blocks_for(op.q.rows, 1), threads}, op.out, op.q, op.k, op.v, op.cache,
           op.slots.row<int32_t>(), op.heads, Rotation(op));
  };
  // Vision towers have heads of 72, whose halves are whole only in packs of four.
  const bool in_fours = op.frequencies.cols % 4 == 0 && in_packs(op.heads.dim, op.out, op.q, op.k, op.v, op.cache);
  if (!aligned && in_fours && op.q.dtype != DType::f32)
    return with_16_bits(op.q.dtype, [&]<class T>() { launcher.template operator()<T, 4>(); });
  with_packs(op.q.dtype, aligned, launcher);
}

}  // namespace onefit::cuda
