// The grouped GEMM for every card, with `mma`. Inputs are gathered as they are copied to shared memory. Codes wait in
// registers for one step, and are dequantised on their way there. LoRA extends K by its ranks.
#include "backends/cuda/moe/decoder.cuh"
#include "backends/cuda/moe/grouped.cuh"
#include "backends/cuda/tile.cuh"

namespace onefit::cuda {
namespace {

constexpr int kThreads = 8 * kWarp;
constexpr int kSide = 128;  // of a block's tile
constexpr int kStepK = 64;

struct Stage {
  Tile<kSide, kStepK> a;
  union {
    Tile<kSide, kStepK> b_by_n;
    Tile<kStepK, kSide> b_by_k;
  };
};

template <class T, bool kTransposed>
class BlockGemm {
 public:
  __device__ __forceinline__ BlockGemm(const GroupedArguments<T>& op, const RowTile& tile)
      : op_(op), tile_(tile), decoder_(op.b, op.b.format), expert_(op.b.find(tile.expert)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sources_[i] = op.a.index(op.order, min(own_row(i), tile.end - 1));
  }

  __device__ __forceinline__ void run(Stage (&stages)[2]) {
    const int main_steps = (op_.size_k + kStepK - 1) / kStepK, steps = main_steps + (op_.rank + kStepK - 1) / kStepK;
    for (int step = -1; step < steps; ++step) {
      const int next = step + 1;
      if (next < main_steps) {
        fetch(stages[next % 2], next * kStepK);
      } else if (next < steps) {
        fetch_lora(stages[next % 2], (next - main_steps) * kStepK);
      }
      if (step >= 0 && warp_row_ < tile_.rows()) multiply(stages[step % 2], kTransposed && step < main_steps);
      if (next < main_steps && op_.b.format != ExpertFormat::dense) dequantize(stages[next % 2]);
      wait_for_copies();
      __syncthreads();
    }
    acc_.for_pairs([&](float even, float odd, int m, int n) {
      const int row = tile_.begin + warp_row_ + lane_row() + m, col = first_n_ + warp_col_ + lane_col() + n;
      if (row >= tile_.end || col >= op_.size_n) return;
      const Floats<2> bias = op_.bias ? load<2>(op_.bias[tile_.expert] + col) : Floats<2>{};
      store<2>(op_.out[row] + col, {even + bias[0], odd + bias[1]});
    });
  }

 private:
  /// A thread dequantises 32 adjacent numbers of the tile of `b`, which has so many such runs in a row.
  static constexpr int kRuns = (kTransposed ? kStepK : kSide) / 32;

  __device__ __forceinline__ int own_row(int i) const { return tile_.begin + threadIdx.x / 8 + 32 * i; }

  __device__ __forceinline__ static auto& b_of(Stage& stage) {
    if constexpr (kTransposed) {
      return stage.b_by_n;
    } else {
      return stage.b_by_k;
    }
  }

  __device__ __forceinline__ void fetch(Stage& stage, int k) {
    const int own = k + threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      copy_async(stage.a.chunk(threadIdx.x / 8 + 32 * i, threadIdx.x % 8), op_.a.matrix[sources_[i]] + own,
                 own_row(i) < tile_.end && own < op_.size_k);
    }
    const ExpertView& b = op_.b;
    const int first_row = kTransposed ? first_n_ : k, first_col = kTransposed ? k : first_n_;
    if (b.format == ExpertFormat::dense) {
      const T* corner = reinterpret_cast<const T*>(expert_.values) + first_row * b.cols + first_col;
      return b_of(stage).template fill<kThreads>([&](int row) { return corner + row * b.cols; }, b.rows - first_row,
                                                 b.cols - first_col);
    }
    // Past the edges it reads the last codes again. They meet zeros, or give columns that are not stored.
    const int row = min(first_row + threadIdx.x / kRuns, b.rows - 1),
              col = min(first_col + threadIdx.x % kRuns * 32, b.cols - 32);
    block_ = decoder_.block(b.blocks_of(row), col);
    scale_ = b.stored_scale(expert_, block_);
    const bool is_wide = b.format == ExpertFormat::fp8;
    const Pairs* from = reinterpret_cast<const Pairs*>(expert_.values) + (row * b.cols + col) / 32 * (is_wide ? 2 : 1);
    codes_[0] = *from;
    if (is_wide) codes_[1] = from[1];
  }

  __device__ __forceinline__ void dequantize(Stage& stage) const {
    with_quantized_format(op_.b.format, [&]<ExpertFormat kFormat>() {
      const auto scale = decoder_.template scale<kFormat>(scale_, expert_, block_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int word = i * kCodeWords<kFormat>;
        b_of(stage).chunk(threadIdx.x / kRuns, threadIdx.x % kRuns * 4 + i) =
            decoder_.template decode<kFormat>(&codes_[word / 4][word % 4], scale);
      }
    });
  }

  __device__ __forceinline__ void fetch_lora(Stage& stage, int first) const {
    const int ranks = op_.rank - first;
    stage.a.fill<kThreads>([&](int row) { return op_.ranks[tile_.begin + row] + first; }, tile_.rows(), ranks);
    stage.b_by_k.fill<kThreads>([&](int row) { return op_.lora[tile_.expert * op_.rank + first + row] + first_n_; },
                                ranks, op_.size_n - first_n_);
  }

  __device__ __forceinline__ void multiply(const Stage& stage, bool by_n) {
    const auto a = [&](int m, int k) { return stage.a.load_a<Major::k>(warp_row_ + m, k); };
    if (by_n) {
      acc_.add_gemm<T, kStepK>(a, [&](int n, int k) { return stage.b_by_n.load_b<Major::k>(warp_col_ + n, k); });
    } else {
      acc_.add_gemm<T, kStepK>(a, [&](int n, int k) { return stage.b_by_k.load_b<Major::mn>(warp_col_ + n, k); });
    }
  }

  const GroupedArguments<T>& op_;
  const RowTile tile_;
  const ExpertDecoder<T> decoder_;
  const ExpertBytes expert_;
  const int first_n_ = blockIdx.x % ((op_.size_n + kSide - 1) / kSide) * kSide;
  const int warp_row_ = threadIdx.x / kWarp / 4 * 64, warp_col_ = threadIdx.x / kWarp % 4 * 32;
  int sources_[4];
  Pairs codes_[2] = {};
  uint32_t scale_ = 0;
  int block_ = 0;
  WarpTile<64, 32> acc_;
};

template <class T, bool kTransposed>
__global__ void __launch_bounds__(kThreads, shared_memory_limit(kCapability) < 4 * sizeof(Stage) ? 1 : 2)
    grouped_gemm(const __grid_constant__ GroupedArguments<T> op) {
  if (!kIsCompiled<T>) return;
  pdl_wait();
  const RowTile tile = tile_in_slot<kSide>(op.order, blockIdx.x / ((op.size_n + kSide - 1) / kSide));
  if (tile.rows() > 0) BlockGemm<T, kTransposed>(op, tile).run(shared_as<Stage[2]>());
}

}  // namespace

void run_mma(const Context& context, const GroupedGemm& op) {
  const Grid grid{tile_slots(op.order, kSide) * blocks_for(op.n(), kSide), kThreads, 2 * sizeof(Stage)};
  with_16_bits(op.out.dtype, [&]<class T>() {
    launch(context, op.form == Form::nt ? grouped_gemm<T, true> : grouped_gemm<T, false>, grid, op);
  });
}

}  // namespace onefit::cuda
