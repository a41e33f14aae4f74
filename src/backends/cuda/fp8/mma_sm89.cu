// The GEMM on FP8 weights for every card, with `mma`. Ada and later multiply in FP8. Where the input is in 16 bits, as
// on older cards, the codes are widened to match.
//
// Weights go from global memory straight into fragments, in an order of k that the tokens in shared memory follow. The
// blocks that split K leave their sums in the workspace, and the last one adds them up.
#include "backends/cuda/fp8/split.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

constexpr int kPassTokens = 64;  // of the epilogue
constexpr int kBand = 16;        // tiles of tokens that share a pass over the weights

/// acc += a · b over the 16 codes that a lane has of each row, so over a K of 64.
__device__ __forceinline__ void mma_e4m3(Floats<4>& acc, const Pairs& upper, const Pairs& lower, const Pairs& b) {
#if __CUDA_ARCH__ >= 890
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(upper[i]), "r"(lower[i]), "r"(upper[i + 1]), "r"(lower[i + 1]), "r"(b[i]), "r"(b[i + 1]));
  }
#else
  // A build that lacks the card's own architecture.
  const auto wide = [](uint32_t codes) { return widen_e4m3_pair<Fp16>(static_cast<uint16_t>(codes)); };
#pragma unroll
  for (int i = 0; i < 4; ++i)
    mma<Fp16>(acc, wide(upper[i]), wide(lower[i]), wide(upper[i] >> 16), wide(lower[i] >> 16), wide(b[i]),
              wide(b[i] >> 16));
#endif
}

/// The first or the second eight of 16 codes.
template <class T>
__device__ __forceinline__ Pairs widened(const Pairs& codes, int part) {
  Pairs wide;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wide[i] = widen_e4m3_pair<T>(static_cast<uint16_t>(codes[2 * part + i / 2] >> i % 2 * 16));
  return wide;
}

/// One group of K for a block's tokens.
template <bool kWidens>
struct Stage {
  static constexpr int kTokens = kWidens ? kFp8Tile / 2 : kFp8Tile, kChunks = kWidens ? 16 : 8;

  Pairs chunks[kTokens][kChunks];
  Pairs scales[kTokens / 4];

  /// Swizzled, so that the chunks that a quarter of a warp reads lie in different banks.
  __device__ Pairs& chunk(int token, int index) { return chunks[token][index ^ token % 2 * (kWidens ? 1 : 4)]; }
  __device__ float2 scale_pair(int index) const { return reinterpret_cast<const float2*>(scales)[index]; }
};

template <class T, bool kWidens>
class Block {
 public:
  static constexpr int kTokens = Stage<kWidens>::kTokens, kChunks = Stage<kWidens>::kChunks;

  union Shared {
    Stage<kWidens> stages[2];
    TokenSums<kPassTokens> sums;
  };

  const int split, tile = blockIdx.y, first_token, tokens;
  Floats<4> acc[kTokens / 8] = {};

  __device__ Block(const SplitGemm<T>& op, Matrix<uint8_t> in)
      : split(blockIdx.x % op.splits),
        first_token((blockIdx.z * kBand + blockIdx.x / op.splits) * kTokens),
        tokens(min(kTokens, op.tokens - first_token)),
        op_(op),
        in_(in),
        row_(op.row_of(tile, threadIdx.x / kWarp * 16 + lane_row())) {}

  __device__ __forceinline__ void multiply(Shared& shared) {
    const int first = op_.first_group(split), end = op_.first_group(split + 1);
    Weights next = fetch(first);
    pdl_wait();
    fill(shared.stages[first % 2], first);
    op_.add_lora(acc, row_, first_token, split);
    for (int group = first; group < end; ++group) {
      const Weights weights = next;
      wait_for_copies();
      __syncthreads();
      if (group + 1 < end) next = fetch(group + 1), fill(shared.stages[(group + 1) % 2], group + 1);
      add_group(shared.stages[group % 2], weights);
    }
  }

 private:
  /// Of a lane's two rows: 16 codes from each half of the group.
  struct Weights {
    Pairs upper[2], lower[2];
    float2 scales;
  };

  __device__ __forceinline__ Weights fetch(int group) const {
    const Fp8Stack& stack = op_.weights;
    const Fp8Stack::Place upper = stack.find(row_), lower{upper.slice, upper.row + 8};
    Weights weights{{}, {}, {stack.scale(stack.scales_of(upper), group), stack.scale(stack.scales_of(lower), group)}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = group * kFp8Block + 64 * half + threadIdx.x % 4 * 16;
      if (col >= stack.cols) break;
      weights.upper[half] = stream_pairs(stack.codes_of(upper) + col);
      weights.lower[half] = stream_pairs(stack.codes_of(lower) + col);
    }
    return weights;
  }

  __device__ __forceinline__ void fill(Stage<kWidens>& stage, int group) const {
    constexpr int kChunkCols = kFp8Block / kChunks;
    const int index = threadIdx.x % kChunks, col = group * kFp8Block + index * kChunkCols;
    for (int token = threadIdx.x / kChunks; token < round_up(tokens, 8); token += kSplitThreads / kChunks) {
      const bool real = token < tokens && col < op_.weights.cols;
      const int64_t at = (first_token + token) * in_.stride + col;
      copy_async(stage.chunk(token, index), in_.data + (real ? at * (16 / kChunkCols) : 0), real);
    }
    if (!kWidens && threadIdx.x < kTokens / 4)
      copy_async(stage.scales[threadIdx.x], op_.in_scales[group] + first_token + 4 * threadIdx.x);
  }

  __device__ __forceinline__ void add_group(Stage<kWidens>& stage, const Weights& weights) {
    const int t = threadIdx.x % 4;
    [[maybe_unused]] Pairs upper[4], lower[4];
    if constexpr (kWidens) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        upper[i] = widened<T>(weights.upper[i / 2], i % 2), lower[i] = widened<T>(weights.lower[i / 2], i % 2);
    }
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) {
      if (j % 2 == 0 && 8 * j >= tokens) break;
      const int token = 8 * j + lane_row();
      Floats<4> sums{};
      if constexpr (kWidens) {
#pragma unroll
        for (int i = 0; i < 4; ++i) mma<T>(sums, upper[i], lower[i], stage.chunk(token, i / 2 * 8 + 2 * t + i % 2));
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) mma_e4m3(sums, weights.upper[i], weights.lower[i], stage.chunk(token, 4 * i + t));
      }
      promote(acc[j], sums.items, weights.scales, kWidens ? float2{1, 1} : stage.scale_pair(4 * j + t));
    }
  }

  const SplitGemm<T>& op_;
  const Matrix<uint8_t> in_;  // Its stride counts elements of either size.
  const int row_;
};

/// Whether this is the last of its tile's blocks, whose accumulators then hold the sums of all.
template <class Own>
__device__ __forceinline__ bool gather_splits(Own& block, int splits, Matrix<float> partials, unsigned* counters) {
  const int first = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x - block.split;
  const auto place = [&](int split, int j) { return partials[first + split] + 4 * (j * kSplitThreads + threadIdx.x); };
#pragma unroll
  for (int j = 0; j < Own::kTokens / 8; ++j) {
    if (8 * j < block.tokens) store_raw(place(block.split, j), block.acc[j]);
    block.acc[j] = {};
  }
  if (!is_last_block(counters + first, splits)) return false;
  for (int split = 0; split < splits; ++split) {
#pragma unroll
    for (int j = 0; j < Own::kTokens / 8; ++j) {
      if (8 * j >= block.tokens) break;
      const auto part = same_bits<Floats<4>>(__ldcg(reinterpret_cast<const float4*>(place(split, j))));
      for (int i = 0; i < 4; ++i) block.acc[j][i] += part[i];
    }
  }
  return true;
}

template <class T, bool kWidens>
__global__ void __launch_bounds__(kSplitThreads, 2)
    fp8_mma_gemm(const __grid_constant__ SplitGemm<T> op, Matrix<uint8_t> in, Matrix<float> partials,
                 unsigned* counters) {
  if (!kIsCompiled<T> || (!kWidens && kCapability < 80)) return;
  using Own = Block<T, kWidens>;
  auto& shared = shared_as<typename Own::Shared>();
  Own block(op, in);
  if (block.tokens <= 0) return pdl_wait();
  block.multiply(shared);
  if (op.splits > 1 && !gather_splits(block, op.splits, partials, counters)) return;
#pragma unroll
  for (int first = 0; first < Own::kTokens; first += kPassTokens) {
    __syncthreads();
    shared.sums.store(block.acc + first / 8);
    __syncthreads();
    for (int own = threadIdx.x / kWarp; own < min(kPassTokens, block.tokens - first); own += kSplitWarps) {
      const int token = block.first_token + first + own;
      op.finish(block.tile, token, op.inverse_rms(token), [&](int at) { return load<4>(&shared.sums.at[own][at]); });
    }
  }
}

template <class T, bool kWidens>
void launch_mma(const Context& context, const Fp8Gemm& gemm) {
  using Own = Block<T, kWidens>;
  const unsigned tiles_m = blocks_for(gemm.out.rows, Own::kTokens);
  const unsigned tiles_n = blocks_for(gemm.out.cols, gemm.gated ? kFp8Tile / 2 : kFp8Tile);
  const auto splits =
      static_cast<unsigned>(tiles_m > kBand ? 1 : fp8_splits(tiles_m * tiles_n, gemm.k(), context.target));
  const dim3 blocks{std::min<unsigned>(tiles_m, kBand) * splits, tiles_n, blocks_for(tiles_m, kBand)};
  launch(context, fp8_mma_gemm<T, kWidens>, {blocks, kSplitThreads, sizeof(typename Own::Shared)},
         SplitGemm<T>(gemm, splits), gemm.in, gemm.partials, context.counters);
}

}  // namespace

void run_mma(const Context& context, const Fp8Gemm& gemm) {
  expect(gemm.in.dtype != DType::e4m3 || context.build.capability >= 80, "a 16-bit input in the build for 7.5");
  with_16_bits(gemm.out.dtype, [&]<class T>() {
    (gemm.in.dtype == DType::e4m3 ? launch_mma<T, false> : launch_mma<T, true>)(context, gemm);
  });
}

}  // namespace onefit::cuda
