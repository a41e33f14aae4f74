// What the four-bit decoding kernels share: a warp's walk through tiles of 16 rows, whose codes go from global memory
// straight to registers, and from there through a decoder to the A operand of the tensor cores.
#pragma once

#include "backends/cuda/elementwise/activation.cuh"
#include "backends/cuda/quant/inputs.cuh"

namespace onefit::cuda {

constexpr int kTile = 16;  // weight rows of one MMA

/// Calls `body.operator()<Decoder>()` with the decoder of the op's format and dtype.
template <class Body>
void with_decoder(const FusedLinear& op, const Body& body) {
  with_16_bits(op.in.dtype, [&]<class T>() {
    if (std::holds_alternative<Int4Matrix>(op.quantized[0])) return body.template operator()<Int4Decoder<T>>();
    body.template operator()<Bnb4Decoder<T>>();
  });
}

template <class T>
struct FourBitOutputs {
  Matrix<T> out, addend;
  const T* bias;
  int rows, cols;
  bool gated;
  Activation function;

  explicit FourBitOutputs(const FusedLinear& op)
      : out(op.out),
        addend(op.addend),
        bias(op.bias.row<T>()),
        rows(narrow(op.out.rows)),
        cols(narrow(op.out.cols)),
        gated(op.gated()),
        function(op.function) {}
};

/// The stacked slices, and LoRA's B matrix, which extends their K a little.
template <class Decoder>
struct FourBitWeights {
  using T = typename Decoder::Element;

  typename Decoder::View slices[FusedLinear::kMaxSlices]{};
  int first_rows[FusedLinear::kMaxSlices]{};
  Matrix<T> lora_b, rank_values;
  int ranks, input_rows, size_k, tiles, tile_steps;
  int tile_rows, lower_rows;  // from one tile to the next, and from a tile's row g to its row g + 8

  explicit FourBitWeights(const FourBitPass& pass)
      : lora_b(pass.op.lora_b),
        rank_values(pass.rank_values),
        ranks(narrow(pass.op.lora_a.rows)),
        input_rows(narrow(pass.op.in.rows)),
        size_k(narrow(pass.op.in.cols)),
        tiles(narrow(pass.op.weight.rows / kTile)),
        tile_steps(narrow(ceil_div(size_k, kStepK))),
        tile_rows(pass.op.gated() ? kTile / 2 : kTile),
        lower_rows(pass.op.gated() ? narrow(pass.op.out.cols) : kTile / 2) {
    for (int i = 0, first_row = 0; i < FusedLinear::kMaxSlices; ++i) {
      first_rows[i] = first_row;
      if (i >= std::ssize(pass.op.quantized)) continue;
      const auto& matrix = std::get<typename Decoder::Source>(pass.op.quantized[i]);
      slices[i] = typename Decoder::View(matrix);
      first_row += narrow(matrix.rows);
    }
  }

  /// A gated tile has 8 rows of the gate and the same 8 of up. Tiles past the end repeat the last one.
  __device__ __forceinline__ int row_of(int tile, int i) const {
    return min(tile, tiles - 1) * tile_rows + i % 8 + i / 8 * lower_rows;
  }

  __device__ __forceinline__ SliceRow<typename Decoder::View> locate(int tile, int i) const {
    const int row = row_of(tile, i);
    const int slice = (row >= first_rows[1]) + (row >= first_rows[2]) + (row >= first_rows[3]);
    return {slices[slice], row - first_rows[slice]};
  }

  __device__ __forceinline__ const uint8_t* codes_of(int tile, int i) const {
    const auto [slice, row] = locate(tile, i);
    return slice.codes + int64_t{row} * (size_k >> 1);
  }

  /// Adds LoRA's part of a tile to a warp's accumulators, of which each has eight input rows.
  template <int kGroups>
  __device__ __forceinline__ void lora_expand(Floats<4> (&acc)[kGroups], int tile) const {
    const int g = threadIdx.x % kWarp / 4;
#pragma unroll 1
    for (int first = 0; first < ranks; first += 32) {
      const int k = first + threadIdx.x % 4 * 8;
      const Pairs upper = load_pairs_if(k < ranks, lora_b[row_of(tile, g)] + k);
      const Pairs lower = load_pairs_if(k < ranks, lora_b[row_of(tile, g + 8)] + k);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int row = group * kGroup + g;
        mma<T>(acc[group], upper, lower, load_pairs_if(k < ranks && row < input_rows, rank_values[row] + k));
      }
    }
  }
};

/// A run of steps, counted through every `stride`-th tile from `first_tile` on. It reads one step ahead, and the first
/// as it is made, which needs no `pdl_wait`.
template <class Decoder>
class TileStream {
 public:
  __device__ __forceinline__ TileStream(const FourBitWeights<Decoder>& weights, int first_tile, int stride, int begin,
                                        int end)
      : weights_(weights),
        stride_(stride),
        tile_(first_tile + begin / weights.tile_steps * stride),
        k_(begin % weights.tile_steps * kStepK),
        left_(end - begin) {
    find_rows();
    if (left_ == 0) return;
    scales_.fetch(weights.slices[0], k_, weights.size_k);
    for (int half = 0; half < 2; ++half) fetch_codes(half);
  }

  /// Of the next step.
  __device__ __forceinline__ int tile() const { return tile_; }
  __device__ __forceinline__ int k() const { return k_; }
  __device__ __forceinline__ int left() const { return left_; }

  /// Moves on, and calls `use(piece, weights of row g, those of row g + 8)` for the step that it leaves.
  template <class Use>
  __device__ __forceinline__ void step(const Decoder& decoder, const Use& use) {
    const Pairs scales = scales_.resolve(weights_.slices[0]);
    --left_;
    k_ += kStepK;
    if (k_ >= weights_.size_k) {
      k_ = 0;
      tile_ += stride_;
      find_rows();
    }
    if (left_ > 0) scales_.fetch(weights_.slices[0], k_, weights_.size_k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pairs upper = codes_[0][half], lower = codes_[1][half];
      if (left_ > 0) fetch_codes(half);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        use(4 * half + word, decoder.decode(upper[word], scales[2 * half]),
            decoder.decode(lower[word], scales[2 * half + 1]));
      }
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }

  __device__ __forceinline__ void find_rows() {
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_[i] = weights_.codes_of(tile_, lane() / 4 + 8 * i);
    scales_.seek([this](int i) { return weights_.locate(tile_, lane() / 4 + 8 * i); }, weights_.size_k);
  }

  /// Past K it reads the last codes again, which then meet zeros.
  __device__ __forceinline__ void fetch_codes(int half) {
    const unsigned k = min(k_ + half * kHalfK + lane() % 4 * 32, weights_.size_k - 32);
#pragma unroll
    for (int i = 0; i < 2; ++i) codes_[i][half] = stream_wide(rows_[i] + k / 2);
  }

  /// The L2 cache fetches the row's next step with it.
  __device__ __forceinline__ static Pairs stream_wide(const void* from) {
#if __CUDA_ARCH__ >= 800
    Pairs pairs;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "l"(from));
    return pairs;
#else
    return stream_pairs(from);
#endif
  }

  const FourBitWeights<Decoder>& weights_;
  const int stride_;
  int tile_, k_, left_;
  const uint8_t* rows_[2];  // g and g + 8
  Pairs codes_[2][2]{};
  typename Decoder::Scales scales_;
};

}  // namespace onefit::cuda
