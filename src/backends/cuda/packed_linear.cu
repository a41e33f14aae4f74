// A linear module for decoding that reads its weights in four bits, as bitsandbytes lays them out.
//
// A block takes one or two tiles of 16 weight rows, and its warps share the depth. Each byte of codes becomes a pair of
// bf16 book entries by one look-up in shared memory. The tensor cores sum 64 such products, which share a scale, and
// that is then applied in fp32.
#include "backends/cuda/device.cuh"
#include "ops/codes.h"
#include "ops/workspace.h"

namespace onefit::cuda {
namespace {

constexpr int kTile = 16;
constexpr int kGroup = 8;  // input rows of one product
constexpr int kWarps = 8;
constexpr int kRun = 64;  // of the depth, with one scale
constexpr int kRuns = 4;  // in a warp's step: a cache line of each row

struct Linear {
  Matrix<Bf16> out, in, addend, up, rank_values;
  const Bf16* bias;
  int rows, cols, depth, ranks, tiles;
  bool gated;
  PackedView slices[FusedLinear::kMostSlices];
  int first_rows[FusedLinear::kMostSlices];

  /// A gated tile has 8 rows of the gate and the same 8 of up. Tiles past the end repeat the last one.
  __device__ int row_of(int tile, int i) const {
    tile = min(tile, tiles - 1);
    return gated ? tile * 8 + i % 8 + i / 8 * cols : tile * kTile + i;
  }
};

/// A lane's share of a step of one weight row. Of its four lanes, lane t has codes 16t to 16t + 15 of each run, and the
/// scale of run t.
struct Codes {
  uint2 runs[kRuns];
  float scale;
};

struct WeightRow {
  const PackedView* slice;
  int64_t first;

  __device__ __forceinline__ void find(const Linear& op, int row) {
    const int index = (row >= op.first_rows[1]) + (row >= op.first_rows[2]);
    slice = &op.slices[index];
    first = int64_t{row - op.first_rows[index]} * op.depth;
  }

  __device__ __forceinline__ void read_codes(Codes& codes, int k, int depth, int t) const {
    const auto* from = reinterpret_cast<const uint2*>(slice->codes + (first + k) / 2) + t;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) codes.runs[run] = k + run * kRun < depth ? __ldcs(from + 4 * run) : uint2{};
  }

  __device__ __forceinline__ float read_scale(int k, int depth) const {
    return k < depth ? slice->scale(first + k) : 0;
  }
};

/// Each lane has a column of its own, so look-ups never meet in a bank.
using Table = uint32_t[256][kWarp];

__device__ __forceinline__ void fill_table(Table& table, const float* book) {
  for (int byte = threadIdx.x / 8; byte < 256; byte += kWarps * kWarp / 8) {
    const auto pair = same_bits<uint32_t>(__floats2bfloat162_rn(book[byte / 16], book[byte % 16]));
    store_raw(&table[byte][threadIdx.x % 8 * 4], Pairs{pair, pair, pair, pair});
  }
  __syncthreads();
}

template <int kTiles, int kGroups>
class Product {
 public:
  /// Starts to read the weights, which needs no `await_inputs`.
  __device__ __forceinline__ explicit Product(const Linear& op) : op_(op) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) rows_[i].find(op, weight_row(i));
    fetch(warp_ * kRuns * kRun);
  }

  __device__ __forceinline__ void add_weights(const Table& table) {
    for (int k = warp_ * kRuns * kRun; k < op_.depth; k += kWarps * kRuns * kRun) {
      Codes codes[2 * kTiles];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) codes[i] = next_[i];
      fetch(k + kWarps * kRuns * kRun);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (k + run * kRun < op_.depth) add_run(table, codes, run, k + run * kRun + 16 * t_);
      }
    }
  }

  /// The adapter is a little more depth, which the last warps take, as they have the least of the rest.
  __device__ __forceinline__ void add_adapter() {
    for (int first = (kWarps - 1 - warp_) * 32; first < op_.ranks; first += kWarps * 32) {
      const int k = first + 8 * t_;
      const auto read = [&](const Bf16* row, bool real) {
        return real && k < op_.ranks ? load_pairs(row + k) : Pairs{};
      };
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Pairs upper = read(op_.up[weight_row(2 * tile)], true),
                    lower = read(op_.up[weight_row(2 * tile + 1)], true);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int row = input_row(group, g_);
          add(sums_[tile][group], upper, lower, read(op_.rank_values[row], row < op_.rows));
        }
      }
    }
  }

  /// Adds up the warps' sums, a group at a time. A thread then has one tile, input row and weight row.
  __device__ __forceinline__ void finish() {
    __shared__ float parts[kWarps][kTiles][kGroup][kTile];
    const int tile = threadIdx.x / (kGroup * kTile), i = threadIdx.x / kTile % kGroup, j = threadIdx.x % kTile;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group > 0) __syncthreads();
#pragma unroll
      for (int n = 0; n < 4 * kTiles; ++n) {
        parts[warp_][n / 4][2 * t_ + n % 2][g_ + n % 4 / 2 * 8] = sums_[n / 4][group][n % 4];
      }
      __syncthreads();
      const int row = input_row(group, i), col = op_.row_of(blockIdx.x * kTiles + tile, j);
      const bool real = tile < kTiles && blockIdx.x * kTiles + tile < op_.tiles && row < op_.rows;
      float value = 0;
      for (int warp = 0; warp < kWarps && real; ++warp) value += parts[warp][tile][i][j];
      if (real && op_.bias != nullptr) value += static_cast<float>(op_.bias[col]);
      if (real && op_.addend) value += static_cast<float>(op_.addend[row][col]);
      if (op_.gated) value *= sigmoid(value) * __shfl_down_sync(kAllLanes, value, kTile / 2);
      if (real && col < op_.cols) op_.out[row][col] = value;
    }
  }

 private:
  __device__ __forceinline__ int weight_row(int i) const {
    return op_.row_of(blockIdx.x * kTiles + i / 2, g_ + i % 2 * 8);
  }
  __device__ __forceinline__ int input_row(int group, int i) const {
    return (blockIdx.y * kGroups + group) * kGroup + i;
  }

  __device__ __forceinline__ static void add(Floats<4>& sums, const Pairs& upper, const Pairs& lower, const Pairs& x) {
    mma(sums, upper[0], lower[0], upper[1], lower[1], x[0], x[1]);
    mma(sums, upper[2], lower[2], upper[3], lower[3], x[2], x[3]);
  }

  /// The codes first: a scale takes two reads in a row, for which the warp waits.
  __device__ __forceinline__ void fetch(int k) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) rows_[i].read_codes(next_[i], k, op_.depth, t_);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) next_[i].scale = rows_[i].read_scale(k + t_ * kRun, op_.depth);
  }

  __device__ __forceinline__ void add_run(const Table& table, const Codes (&codes)[2 * kTiles], int run, int k) {
    Pairs entries[2 * kTiles][2];
    float scales[2 * kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      scales[i] = __shfl_sync(kAllLanes, codes[i].scale, 4 * g_ + run);
#pragma unroll
      for (int byte = 0; byte < 8; ++byte) {
        const uint32_t word = byte < 4 ? codes[i].runs[run].x : codes[i].runs[run].y;
        entries[i][byte / 4][byte % 4] = table[word >> byte % 4 * 8 & 255][threadIdx.x % kWarp];
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int row = input_row(group, g_);
      Pairs x[2];
      for (int half = 0; half < 2; ++half) x[half] = row < op_.rows ? load_pairs(op_.in[row] + k + 8 * half) : Pairs{};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        Floats<4> sums{};
        for (int half = 0; half < 2; ++half) add(sums, entries[2 * tile][half], entries[2 * tile + 1][half], x[half]);
        for (int n = 0; n < 4; ++n) sums_[tile][group][n] += scales[2 * tile + n / 2] * sums[n];
      }
    }
  }

  const Linear& op_;
  const int warp_ = threadIdx.x / kWarp, g_ = threadIdx.x % kWarp / 4, t_ = threadIdx.x % 4;
  WeightRow rows_[2 * kTiles];  // g and g + 8 of each tile
  Codes next_[2 * kTiles];
  Floats<4> sums_[kTiles][kGroups] = {};
};

template <int kTiles, int kGroups>
__global__ void __launch_bounds__(kWarps* kWarp) packed_linear(const __grid_constant__ Linear op) {
  __shared__ alignas(16) Table table;
  Product<kTiles, kGroups> product(op);
  fill_table(table, op.slices[0].book);
  await_inputs();
  product.add_weights(table);
  product.add_adapter();
  product.finish();
}

template <int kTiles, int kGroups>
void run_tiled(const Context& context, const Linear& linear) {
  launch(context, packed_linear<kTiles, kGroups>,
         {{blocks_for(linear.tiles, kTiles), blocks_for(linear.rows, kGroups * kGroup)}, kWarps * kWarp}, linear);
}

}  // namespace

void run_packed(const Context& context, const FusedLinear& op) {
  const int64_t rows = op.in.rows;
  const Tensor normed{context.workspace.data(), DType::bf16, rows, op.in.cols, op.in.cols};
  const Tensor ranks{normed.data + normed.bytes(), DType::bf16, rows, op.down.rows, op.down.rows};
  const Tensor& in = op.norm_weight ? normed : op.in;
  if (op.norm_weight) run(context, Norm{normed, op.in, op.norm_weight, {}, {}, op.epsilon});
  if (op.down) run_ranks(context, ranks, in, op.down, {});
  if (op.adapters.slots) run(context, KeepRanks{ranks, op.adapters});

  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  Linear linear{op.out,
                in,
                op.addend,
                op.up,
                ranks,
                op.bias.row<Bf16>(),
                narrow(rows),
                narrow(op.out.cols),
                narrow(in.cols),
                narrow(op.down.rows),
                narrow(op.weight.rows / kTile),
                op.gated()};
  for (int i = 0, first = 0; i < FusedLinear::kMostSlices; ++i) {
    linear.first_rows[i] = first;
    if (i >= std::ssize(op.packed)) continue;
    linear.slices[i] = PackedView(op.packed[i]);
    first += narrow(op.packed[i].rows);
  }
  // More rows read each tile's inputs more often, so they take two tiles at once.
  (rows <= 8    ? run_tiled<1, 1>
   : rows <= 16 ? run_tiled<2, 2>
   : rows <= 32 ? run_tiled<2, 4>
                : run_tiled<2, 8>)(context, linear);
}

}  // namespace onefit::cuda
