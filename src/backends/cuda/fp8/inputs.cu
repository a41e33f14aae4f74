// Rounding a GEMM's input to FP8. A warp has 8 rows of one group of columns, in the layout of `mma`'s B operand, so in
// decoding the same pass applies the norm's gain and multiplies by LoRA's A. The GEMM divides by the RMS, and sums what
// the blocks of a row have left.
#include "backends/cuda/fp8/stack.cuh"

namespace onefit::cuda {
namespace {

constexpr int kRows = 8, kRanks = 16;  // of a block
constexpr int kPieces = kFp8Block / 32;

template <class T>
struct Input {
  Matrix<uint8_t> codes;
  Matrix<float> scales;
  Matrix<T> in;
  int rows, cols;
};

/// A lane's part: eight numbers of each 32 columns.
struct Lane {
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int group = blockIdx.y * (blockDim.x / kWarp) + warp, row = blockIdx.x * kRows + g;

  __device__ int col(int piece) const { return group * kFp8Block + 32 * piece + 8 * t; }

  template <class T>
  __device__ __forceinline__ void read(Pairs (&to)[kPieces], const T* from, bool real, int cols) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      to[piece] = load_pairs_if(real && col(piece) < cols, from + col(piece));
  }

  template <class T>
  __device__ __forceinline__ void quantize(const Input<T>& op, const Floats<8> (&x)[kPieces]) const {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i) amax = fmaxf(amax, fabsf(x[i / 8][i % 8]));
    const float scale = e4m3_scale(warp_reduce<4>(amax, Max{})), factor = 1 / scale;
    if (row >= op.rows || group * kFp8Block >= op.cols) return;
    if (t == 0) op.scales[group][row] = scale;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      store_raw(reinterpret_cast<uint32_t*>(op.codes[row] + col(piece)), to_e4m3(x[piece], factor));
  }
};

template <class T>
__global__ void __launch_bounds__(kFp8BlockGroups* kWarp)
    quantize_groups(Input<T> op, const __grid_constant__ Fp8Stack factors) {
  if (!kIsCompiled<T>) return;
  const Lane lane;
  pdl_wait();
  Pairs raw[kPieces];
  lane.read(raw, op.in[lane.row], lane.row < op.rows, op.cols);
  Floats<8> x[kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    x[piece] = unpair<T>(raw[piece]);
    if (!factors.has_row_scales || lane.col(piece) >= op.cols) continue;
    const Floats<8> own = load<8>(factors.scales_of(factors.find(lane.col(piece))));
#pragma unroll
    for (int i = 0; i < 8; ++i) x[piece][i] *= own[i];
  }
  lane.quantize(op, x);
}

template <class T>
struct Decoding {
  Input<T> input;
  const T* gain;
  float gain_offset;
  Matrix<float> squares;
  Matrix<T> lora_a, partial_ranks;
  const int32_t* slots;
  int ranks, slot_ranks;
};

/// Sums the warps' ranks and squares, and stores the block's.
template <class T>
__device__ __forceinline__ void store_sums(const Decoding<T>& op, const Lane& lane, const Floats<4>& acc,
                                           float squares) {
  __shared__ float partials[kFp8BlockGroups][kRows][kRanks + 1];
  for (int j = 0; j < 4; ++j) partials[lane.warp][2 * lane.t + j % 2][lane.g + j / 2 * 8] = acc[j];
  squares = warp_reduce<4>(squares);
  if (lane.t == 0) partials[lane.warp][lane.g][kRanks] = squares;
  __syncthreads();
  for (int i = threadIdx.x; i < kRows * (kRanks + 1); i += blockDim.x) {
    const int own_row = i / (kRanks + 1), own = i % (kRanks + 1);
    const int row = blockIdx.x * kRows + own_row, rank = blockIdx.z * kRanks + own;
    if (row >= op.input.rows) break;
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) sum += partials[warp][own_row][own];
    if (own == kRanks) {
      if (op.gain != nullptr && blockIdx.z == 0) op.squares[row][blockIdx.y] = sum;
    } else if (rank < op.ranks) {
      const bool kept = op.slots == nullptr || op.slots[row] == rank / op.slot_ranks;
      op.partial_ranks[row][blockIdx.y * op.ranks + rank] = kept ? sum : 0;
    }
  }
}

/// Blocks along z take further ranks.
template <class T, bool kAdapts>
__global__ void __launch_bounds__(kFp8BlockGroups* kWarp) prepare_decoding(const __grid_constant__ Decoding<T> op) {
  if (!kIsCompiled<T>) return;
  const Input<T>& input = op.input;
  const Lane lane;
  // The GEMM may start at once and fetch its weights: it still waits for this kernel's end.
  pdl_launch_dependents();
  Pairs gains[kPieces], upper[kPieces], lower[kPieces], raw[kPieces];
  lane.read(gains, op.gain, op.gain != nullptr, input.cols);
  if constexpr (kAdapts) {
    const int rank = blockIdx.z * kRanks + lane.g;
    lane.read(upper, op.lora_a[rank], true, input.cols);
    lane.read(lower, op.lora_a[rank + 8], rank + 8 < op.ranks, input.cols);
  }
  pdl_wait();
  lane.read(raw, input.in[lane.row], lane.row < input.rows, input.cols);
  Floats<8> x[kPieces];
  Floats<4> acc{};
  float squares = 0;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    x[piece] = unpair<T>(raw[piece]);
    if (op.gain != nullptr) {
      const Floats<8> gain = unpair<T>(gains[piece]);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += x[piece][i] * x[piece][i], x[piece][i] *= gain[i] + op.gain_offset;
    }
    if constexpr (kAdapts) mma<T>(acc, upper[piece], lower[piece], paired<T>(x[piece]));
  }
  if (blockIdx.z == 0) lane.quantize(input, x);
  if (kAdapts || op.gain != nullptr) store_sums(op, lane, acc, squares);
}

template <class T>
Input<T> input_of(const Fp8Workspace& workspace, const Tensor& in) {
  return {workspace.codes, workspace.scales, in, narrow(in.rows), narrow(in.cols)};
}

Grid grid_of(const Fp8Workspace& workspace, int64_t ranks) {
  const int64_t groups = workspace.scales.rows;
  const unsigned splits = blocks_for(groups, kFp8BlockGroups);
  return {{blocks_for(workspace.codes.rows, kRows), splits, std::max(1U, blocks_for(ranks, kRanks))},
          blocks_for(groups, splits) * kWarp};
}

}  // namespace

void quantize_input(const Context& context, const Fp8Workspace& workspace, const Fp8MatMul& op) {
  with_16_bits(op.gemm.a.dtype, [&]<class T>() {
    launch(context, quantize_groups<T>, grid_of(workspace, 0), input_of<T>(workspace, op.gemm.a),
           op.gemm.form == Form::nn ? Fp8Stack(op.weights) : Fp8Stack());
  });
}

void quantize_input(const Context& context, const Fp8Workspace& workspace, const FusedLinear& op) {
  with_16_bits(op.in.dtype, [&]<class T>() {
    const Decoding<T> decoding{input_of<T>(workspace, op.in),
                               op.norm_weight.row<T>(),
                               op.gain_offset,
                               workspace.squares,
                               op.lora_a,
                               workspace.ranks,
                               op.adapters.slots.row<int32_t>(),
                               narrow(op.lora_a.rows),
                               narrow(op.adapters.width)};
    const auto kernel = op.lora_a ? prepare_decoding<T, true> : prepare_decoding<T, false>;
    // An SM whose L1 cache had more of its memory could start no block of the GEMM.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    launch(context, kernel, grid_of(workspace, op.lora_a.rows), decoding);
  });
}

}  // namespace onefit::cuda
