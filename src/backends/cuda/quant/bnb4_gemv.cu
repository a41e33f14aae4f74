// A four-bit linear module for so few rows that only the weights' bytes and the launch take time.
//
// A block takes a few tiles whole, and its warps take even shares of all their steps of K. Codes go from global memory
// straight to registers, where lanes 0 and 1 of a row have one scale group and lanes 2 and 3 the next. So that the
// tensor cores keep the two apart, each input row has two columns, each with zeros in the place of the other's group.
#include "backends/cuda/quant/bnb4_linear.cuh"

namespace onefit::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kStep = 4 * kScaleGroup;  // a cache line of each row
constexpr int kMaxTiles = 16;

struct Shared {
  LookupTable table;
  /// Each next partial has a later warp or a later tile, so the sum of the two indexes it.
  float partials[kWarps + kMaxTiles - 1][kGemvRows][kTile];
};

template <class T>
class Gemv {
 public:
  /// Starts to read the weights, which needs no `pdl_wait`.
  __device__ __forceinline__ Gemv(const Bnb4Linear<T>& op, Shared& shared) : op_(op), shared_(shared) {
    find_rows();
    if (left_ > 0) fetch();
  }

  __device__ __forceinline__ void mainloop() {
    const bool has_input = g_ % kGemvRows < op_.rows && g_ / kGemvRows == t_ / 2;
    const T* input = op_.in[g_ % kGemvRows] + 32 * t_;
    while (left_ > 0) {
      const int tile = tile_, k = k_;
      const Pairs codes[2][2] = {{codes_[0][0], codes_[0][1]}, {codes_[1][0], codes_[1][1]}};
      const float scales[2] = {rows_[0].slice->scale(scales_[0]), rows_[1].slice->scale(scales_[1])};
      advance();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first = k + 2 * kScaleGroup * half;
        const bool real = has_input && first + 32 * t_ < op_.size_k;
        Floats<4> group_acc{};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          mma<T>(group_acc, shared_.table.look_up(codes[0][half][word]), shared_.table.look_up(codes[1][half][word]),
                 load_pairs_if(real, input + first + 8 * word));
        }
        for (int i = 0; i < 2; ++i) {
          const float scale = __shfl_sync(kFullMask, scales[i], 4 * g_ + 2 * half + t_ / 2);
          for (int n = 2 * i; n < 2 * i + 2; ++n) acc_[n] += scale * group_acc[n];
        }
      }
      if (k == 0) lora_expand(tile);
      if (k_ == 0 || left_ == 0) write_partial(tile);
    }
  }

  /// Adds up the warps' partials. A thread has one tile, input row and weight row at a time.
  __device__ __forceinline__ void epilogue() const {
    const int row = threadIdx.x / kTile % kGemvRows, i = threadIdx.x % kTile;
    for (int tile = threadIdx.x / (kGemvRows * kTile); tile < tiles_; tile += kWarps * kWarp / (kGemvRows * kTile)) {
      const int col = row_of(tile, i);
      float value = op_.bias != nullptr ? static_cast<float>(op_.bias[col]) : 0;
      if (op_.addend && row < op_.rows) value += static_cast<float>(op_.addend[row][col]);
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        if (max(first_step(warp), tile * tile_steps_) < min(first_step(warp + 1), (tile + 1) * tile_steps_)) {
          value += shared_.partials[warp + tile][row][i];
        }
      }
      if (op_.gated()) value = activated(value, op_.function) * __shfl_down_sync(kFullMask, value, kTile / 2);
      if (row < op_.rows && col < op_.cols) op_.out[row][col] = value;
    }
  }

 private:
  __device__ __forceinline__ int first_tile(int block) const { return block * (op_.weight_rows / kTile) / gridDim.x; }
  __device__ __forceinline__ int first_step(int warp) const { return warp * tiles_ * tile_steps_ / kWarps; }

  /// A gated tile has 8 rows of the gate and the same 8 of up.
  __device__ __forceinline__ int row_of(int tile, int i) const {
    return op_.gated() ? (first_tile_ + tile) * 8 + i % 8 + i / 8 * op_.cols : (first_tile_ + tile) * kTile + i;
  }

  __device__ __forceinline__ void find_rows() {
    for (int i = 0; i < 2; ++i) rows_[i] = op_.find(row_of(tile_, g_ + 8 * i));
  }

  __device__ __forceinline__ void advance() {
    if (--left_ == 0) return;
    k_ += kStep;
    if (k_ >= op_.size_k) {
      k_ = 0;
      ++tile_;
      find_rows();
    }
    fetch();
  }

  /// Past K it reads the last codes again, which then meet zeros. Lane t reads the scale of group t.
  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint8_t* codes = rows_[i].slice->codes + (rows_[i].first >> 1);
      for (int half = 0; half < 2; ++half) {
        codes_[i][half] = stream_pairs(codes + (min(k_ + 2 * kScaleGroup * half + 32 * t_, op_.size_k - 32) >> 1));
      }
      scales_[i] = rows_[i].slice->stored_scale(rows_[i].first + min(k_ + kScaleGroup * t_, op_.size_k - kScaleGroup));
    }
  }

  /// LoRA's B matrix extends K a little, which goes with a tile's first step.
  __device__ __forceinline__ void lora_expand(int tile) {
    for (int first = 0; first < op_.ranks; first += 32) {
      const int k = first + 8 * t_;
      mma<T>(acc_, load_pairs_if(k < op_.ranks, op_.lora_b[row_of(tile, g_)] + k),
             load_pairs_if(k < op_.ranks, op_.lora_b[row_of(tile, g_ + 8)] + k),
             load_pairs_if(k < op_.ranks && g_ < op_.rows, op_.rank_values[g_] + k));
    }
  }

  __device__ __forceinline__ void write_partial(int tile) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float both_groups = acc_[n] + __shfl_down_sync(kFullMask, acc_[n], 2);
      if (t_ < 2) shared_.partials[warp_ + tile][2 * t_ + n % 2][g_ + n / 2 * 8] = both_groups;
      acc_[n] = 0;
    }
  }

  const Bnb4Linear<T>& op_;
  Shared& shared_;
  const int warp_ = threadIdx.x / kWarp, g_ = threadIdx.x % kWarp / 4, t_ = threadIdx.x % 4;
  const int first_tile_ = first_tile(blockIdx.x), tiles_ = first_tile(blockIdx.x + 1) - first_tile_;
  const int tile_steps_ = (op_.size_k + kStep - 1) / kStep;
  // The step that has been fetched, and how many are left with it.
  int tile_ = first_step(warp_) / tile_steps_, k_ = first_step(warp_) % tile_steps_ * kStep;
  int left_ = first_step(warp_ + 1) - first_step(warp_);
  WeightRow rows_[2];  // g and g + 8
  Pairs codes_[2][2];
  Bnb4View::StoredScale scales_[2];
  Floats<4> acc_{};
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 1) bnb4_gemv(const __grid_constant__ Bnb4Linear<T> op) {
  if (!kIsCompiled<T>) return;
  __shared__ Shared shared;
  Gemv<T> gemv(op, shared);
  shared.table.fill<T, kWarps * kWarp>(op.slices[0].codebook);
  __syncthreads();
  pdl_wait();
  gemv.mainloop();
  __syncthreads();
  gemv.epilogue();
}

}  // namespace

template <class T>
void run_gemv(const Context& context, const Bnb4Linear<T>& op) {
  const int tiles = op.weight_rows / kTile;
  const int blocks = std::min(tiles, narrow(round_up(ceil_div(tiles, kMaxTiles), context.target.processors)));
  launch(context, bnb4_gemv<T>, {blocks, kWarps * kWarp}, op);
}

template void run_gemv(const Context& context, const Bnb4Linear<Bf16>& op);
template void run_gemv(const Context& context, const Bnb4Linear<Fp16>& op);

}  // namespace onefit::cuda
