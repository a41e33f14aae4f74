// FP8 weights: quantising, dequantising, and transposing them for the backward pass.
#include "backends/cuda/fp8/stack.cuh"

namespace onefit::cuda {
namespace {

/// A thread block for each scale.
template <class T>
__global__ void quantize_blocks(Matrix<uint8_t> codes, Matrix<float> scales, Matrix<T> in, int2 shape, int2 block) {
  const auto for_own = [&](const auto& body) {
    for (int row = blockIdx.x * block.x; row < min(shape.x, (blockIdx.x + 1) * block.x); ++row) {
      const int end = min(shape.y, (blockIdx.y + 1) * block.y);
      for (int col = blockIdx.y * block.y + threadIdx.x; col < end; col += blockDim.x)
        body(static_cast<float>(in[row][col]), codes[row][col]);
    }
  };
  pdl_wait();
  float amax = 0;
  for_own([&amax](float value, uint8_t& /*code*/) { amax = fmaxf(amax, fabsf(value)); });
  const float scale = fp8_block_scale(block_reduce(amax, Max{})), factor = 1 / scale;
  if (threadIdx.x == 0) scales[blockIdx.x][blockIdx.y] = scale;
  for_own([factor](float value, uint8_t& code) { code = static_cast<uint8_t>(e4m3_pair(value * factor, 0)); });
}

template <class T, int N>
void dequantize(const Context& context, const Fp8Dequantize& op) {
  const Matrix<T> out(op.out);
  const Matrix<uint8_t> codes(op.in.codes);
  const Matrix<float> scales(op.in.scales);
  const int first = narrow(op.first_row), block_rows = narrow(op.in.block_rows), block_cols = narrow(op.in.block_cols);
  for_packs<N>(context, op.out, [=] __device__(int row, int col) {
    const Pack<uint8_t, N> own = load_raw<N>(codes[first + row] + col);
    const float scale = scales[(first + row) / block_rows][col / block_cols];
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = widen_e4m3(own[i]) * scale;
    store(out[row] + col, values);
  });
}

/// A warp transposes 64 x 64 codes, and each lane 16 rows of 8, so that both sides move whole sectors.
constexpr int kWarpSide = 64;
constexpr int kWarpsDown = 4, kWarpsAcross = 2;

__global__ void __launch_bounds__(kWarpsDown* kWarpsAcross* kWarp)
    transpose_codes(Matrix<uint8_t> out, Matrix<float> out_scales, const __grid_constant__ Fp8Stack in) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int row = (blockIdx.y * kWarpsDown + warp / kWarpsAcross) * kWarpSide + lane % 4 * 16;
  const int col = (blockIdx.x * kWarpsAcross + warp % kWarpsAcross) * kWarpSide + lane / 4 * 8;
  pdl_wait();
  if (row >= in.rows || col >= in.cols) return;
  const Fp8Stack::Place place = in.find(row);
  if (in.has_block_scales && row % kFp8Block == 0 && col % kFp8Block == 0)
    out_scales[col / kFp8Block][row / kFp8Block] = in.scales_of(place)[col / kFp8Block];
  Pack<uint32_t, 2> words[16];
#pragma unroll
  for (int i = 0; i < 16; ++i)
    words[i] = load_raw<2>(reinterpret_cast<const uint32_t*>(in.codes_of(place) + i * in.cols + col));
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int word = j / 4, picks = j % 4 * 0x11 + 0x40;  // that byte of both words
    Pairs column;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      column[i / 4] = __byte_perm(__byte_perm(words[i][word], words[i + 1][word], picks),
                                  __byte_perm(words[i + 2][word], words[i + 3][word], picks), 0x5410);
    }
    store_pairs(out[col + j] + row, column);
  }
}

}  // namespace

void run(const Context& context, const Fp8Quantize& op) {
  with_compute_dtype(op.in.dtype, [&]<class T>() {
    const Fp8Matrix& out = op.out;
    launch(context, quantize_blocks<T>, {{blocks_for(out.scales.rows, 1), blocks_for(out.scales.cols, 1)}, 256},
           out.codes, out.scales, op.in, int2{narrow(out.rows), narrow(out.cols)},
           int2{narrow(out.block_rows), narrow(out.block_cols)});
  });
}

void run(const Context& context, const Fp8Dequantize& op) {
  with_packs(op.out.dtype, in_packs(op.in.cols, op.out) && op.in.block_cols % 8 == 0,
             [&]<class T, int N>() { dequantize<T, N>(context, op); });
}

void transpose_weights(const Context& context, const Fp8Workspace& workspace, const Fp8MatMul& op) {
  const Fp8Stack stack(op.weights);
  const dim3 blocks{blocks_for(stack.cols, kWarpsAcross * kWarpSide), blocks_for(stack.rows, kWarpsDown * kWarpSide)};
  launch(context, transpose_codes, {blocks, kWarpsDown * kWarpsAcross * kWarp}, workspace.transposed.codes,
         workspace.transposed.scales, stack);
  if (!op.ranks) return;
  const Matrix<uint16_t> out(workspace.transposed_lora), in(op.lora);
  for_packs<1>(context, workspace.transposed_lora,
               [=] __device__(int64_t row, int64_t col) { out[row][col] = in[col][row]; });
}

}  // namespace onefit::cuda
