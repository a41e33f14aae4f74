// A four-bit linear module for so few rows that only the weights' bytes and the launch take time.
//
// A block takes a few tiles whole, and its warps take even shares of all their steps. A row or two of inputs
// each block prepares for itself in shared memory, and the whole module is one launch.
#include "backends/cuda/quant/tile_stream.cuh"

namespace onefit::cuda {
namespace {

constexpr int kMaxTiles = 16;  // of a block
constexpr int kMaxStagedRows = 2;

/// Each next partial has a later warp or a later tile, so the sum of the two indexes it.
constexpr int kPartials = kFourBitWarps + kMaxTiles - 1;

/// For the partials and the inputs. It is the same for every shape, so that an SM need not change its L1 cache.
constexpr int64_t dynamic_bytes(int capability) { return (capability < 80 ? 31 : 48) * kKiB; }
static_assert(kPartials * kGemvRows * kTile * sizeof(float) <= dynamic_bytes(75));

/// Inputs in shared memory are [steps, rows, pieces, lanes t], in packs. A spare piece keeps rows from sharing banks.
constexpr int kStagedRow = (kPieces + 1) * 4;

__device__ __forceinline__ unsigned staged_index(unsigned row, unsigned k, unsigned rows) {
  return (k / kStepK * rows + row) * kStagedRow + piece_of(k) * 4 + lane_of(k);
}

template <class Decoder>
struct Gemv {
  using T = typename Decoder::Element;

  FourBitWeights<Decoder> weights;
  FourBitInputs<T> inputs;
  FourBitOutputs<T> outputs;
  const Pairs* prepared;
};

/// A thread's share of a block's work.
template <class Decoder>
class GemvBlock {
 public:
  using T = typename Decoder::Element;

  __device__ __forceinline__ GemvBlock(const Gemv<Decoder>& op, float* partials)
      : op_(op), partials_(partials), stream_(op.weights, first_tile_, 1, first_step(warp_), first_step(warp_ + 1)) {}

  /// For rows in shared memory.
  __device__ __forceinline__ void multiply_staged(const Decoder& decoder, const Pairs* inputs) {
    Floats<4> acc[1] = {};
    while (stream_.left() > 0) {
      const int tile = stream_.tile(), k = stream_.k();
      const Pairs* x =
          inputs + staged_index(g_, 32 * t_, rows_) + static_cast<unsigned>(k) / kStepK * rows_ * kStagedRow;
      stream_.step(decoder, [&](int piece, const Pairs& upper, const Pairs& lower) {
        mma<T>(acc[0], upper, lower, load_pairs_if(g_ < rows_, x + 4 * piece));
      });
      finish_step(acc, tile, k);
    }
  }

  /// For so many groups of rows in global memory, which it reads half a step ahead.
  template <int kGroups>
  __device__ __forceinline__ void multiply_prepared(const Decoder& decoder) {
    constexpr int kAhead = kPieces / 2;
    Floats<4> acc[kGroups] = {};
    Pairs x[kAhead][kGroups];
    const Pairs* inputs = op_.prepared + min(g_, rows_ - 1) * 4 + t_;
    const Pairs* from = inputs + step_index(stream_.k(), kGroups);
    const auto fetch = [&](int piece) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) x[piece % kAhead][group] = from[(group * kPieces + piece) * kWarp];
    };
#pragma unroll
    for (int piece = 0; piece < kAhead; ++piece) fetch(piece);
    while (stream_.left() > 0) {
      const int tile = stream_.tile(), k = stream_.k();
      stream_.step(decoder, [&](int piece, const Pairs& upper, const Pairs& lower) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) mma<T>(acc[group], upper, lower, x[piece % kAhead][group]);
        if (piece == kAhead) from = inputs + step_index(stream_.k(), kGroups);
        fetch((piece + kAhead) % kPieces);
      });
      finish_step(acc, tile, k);
    }
  }

  /// Adds up the warps' partials. Half a warp has a tile and an input row at a time.
  __device__ __forceinline__ void epilogue() const {
    const FourBitOutputs<T>& outputs = op_.outputs;
    Output output = start_output(threadIdx.x / kTile);
    __syncthreads();  // while the addend is on its way
    for (int first = 2 * warp_; first < tiles_ * rows_;) {
      float value = output.before;
#pragma unroll 4
      for (int index = output.first_partial; index <= output.last_partial; ++index)
        value += partial(index, output.row)[threadIdx.x % kTile];
      if (outputs.gated) value = activated(value, outputs.function) * __shfl_down_sync(kFullMask, value, kTile / 2);
      if (output.last_partial >= 0 && output.col < outputs.cols) outputs.out[output.row][output.col] = value;
      first += 2 * kFourBitWarps;
      output = start_output(first + threadIdx.x / kTile % 2);
    }
  }

 private:
  struct Output {
    int row = 0, col = 0, first_partial = 0, last_partial = -1;
    float before = 0;  // the addend and the bias
  };

  __device__ __forceinline__ Output start_output(unsigned item) const {
    if (item >= tiles_ * rows_) return {};
    const FourBitOutputs<T>& outputs = op_.outputs;
    const unsigned tile = item / rows_, steps = op_.weights.tile_steps;
    const int row = item - tile * rows_, col = op_.weights.row_of(first_tile_ + tile, threadIdx.x % kTile);
    const float addend = outputs.addend ? static_cast<float>(outputs.addend[row][col]) : 0;
    const float bias = outputs.bias != nullptr ? static_cast<float>(outputs.bias[col]) : 0;
    const int first = tile * steps / warp_steps_ + tile, last = ((tile + 1) * steps - 1) / warp_steps_ + tile;
    return {row, col, first, last, addend + bias};
  }

  __device__ __forceinline__ int first_tile(int block) const { return block * op_.weights.tiles / gridDim.x; }
  __device__ __forceinline__ float* partial(int index, int row) const {
    return partials_ + (index * rows_ + row) * kTile;
  }

  __device__ __forceinline__ int first_step(int warp) const {
    return min(warp * warp_steps_, tiles_ * op_.weights.tile_steps);
  }

  /// LoRA goes with a tile's first step.
  template <int kGroups>
  __device__ __forceinline__ void finish_step(Floats<4> (&acc)[kGroups], int tile, int k) const {
    if (k == 0) op_.weights.lora_expand(acc, tile);
    if (stream_.k() > 0 && stream_.left() > 0) return;
#pragma unroll
    for (int n = 0; n < 4 * kGroups; ++n) {
      const int row = n / 4 * kGroup + 2 * t_ + n % 2;
      if (row < rows_) partial(warp_ + tile - first_tile_, row)[g_ + n % 4 / 2 * 8] = acc[n / 4][n % 4];
      acc[n / 4][n % 4] = 0;
    }
  }

  const Gemv<Decoder>& op_;
  float* const partials_;
  const int warp_ = threadIdx.x / kWarp, g_ = threadIdx.x % kWarp / 4, t_ = threadIdx.x % 4, rows_ = op_.inputs.rows;
  const int first_tile_ = first_tile(blockIdx.x), tiles_ = first_tile(blockIdx.x + 1) - first_tile_;
  const int warp_steps_ = (tiles_ * op_.weights.tile_steps + kFourBitWarps - 1) / kFourBitWarps;
  TileStream<Decoder> stream_;
};

/// With no groups the inputs are staged. With one its registers leave room for the next module's `prepare_inputs`.
template <class Decoder, int kGroups>
__global__ void __launch_bounds__(kFourBitThreads + (kGroups == 1 ? kPrepareWarps * kWarp / 2 : 0), 1)
    four_bit_gemv(const __grid_constant__ Gemv<Decoder> op) {
  if (!kIsCompiled<typename Decoder::Element>) return;
  __shared__ Decoder decoder;
  extern __shared__ Pairs memory[];
  GemvBlock<Decoder> block(op, reinterpret_cast<float*>(memory));
  decoder.template fill<kFourBitThreads>(op.weights.slices[0]);
  if constexpr (kGroups == 0) {
    const int rows = op.inputs.rows;
    Pairs* staged = memory + kPartials * rows * kTile / 4;
    op.inputs.prefetch();
    pdl_wait();
    op.inputs.template prepare<kFourBitWarps, 4>(
        0, rows, [=](int row, int k, const Pairs& x) { staged[staged_index(row, k, rows)] = x; });
    __syncthreads();
    block.multiply_staged(decoder, staged);
  } else {
    __syncthreads();
    pdl_wait();
    block.template multiply_prepared<kGroups>(decoder);
  }
  block.epilogue();
}

template <class Decoder>
void launch_gemv(const Context& context, const FourBitPass& pass) {
  using T = typename Decoder::Element;
  const Gemv<Decoder> op{FourBitWeights<Decoder>(pass), FourBitInputs<T>(pass.op), FourBitOutputs<T>(pass.op),
                         reinterpret_cast<const Pairs*>(pass.prepared)};
  const int tiles = op.weights.tiles, rows = op.inputs.rows;
  const int blocks = std::min(tiles, narrow(round_up(ceil_div(tiles, kMaxTiles), context.target.processors)));
  const Grid grid{blocks, kFourBitThreads, static_cast<size_t>(dynamic_bytes(context.build.capability))};
  const size_t row_bytes = kPartials * kTile * sizeof(float) + op.weights.tile_steps * kStagedRow * sizeof(Pairs);
  if (rows <= kMaxStagedRows && rows * row_bytes <= grid.shared_bytes)
    return launch(context, four_bit_gemv<Decoder, 0>, grid, op);
  prepare_inputs(context, pass, InputOrder::fragments);
  launch(context, rows <= kGroup ? four_bit_gemv<Decoder, 1> : four_bit_gemv<Decoder, kGemvRows / kGroup>, grid, op);
}

}  // namespace

void run_gemv(const Context& context, const FourBitPass& pass) {
  with_decoder(pass.op, [&]<class Decoder>() { launch_gemv<Decoder>(context, pass); });
}

}  // namespace onefit::cuda
